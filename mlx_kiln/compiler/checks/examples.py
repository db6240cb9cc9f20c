"""The small case that each variant gives of itself, compiled so that the variant runs it."""

from __future__ import annotations

from mlx_kiln.codegen.lower import lower
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.variant import Example, Variant, all_variants
from mlx_kiln.compiler.choice import CHOOSING
from mlx_kiln.compiler.machines import machine
from mlx_kiln.ir import DType, Graph, Settings
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.ir.settings import Kernels
from mlx_kiln.passes.pipeline import run_passes


def examples() -> list[tuple[Variant, Example, DType]]:
    """One that serves several variants comes once."""
    distinct = {x.name: (variant, x) for variant in all_variants() for x in variant.examples}
    return [(variant, x, dtype) for variant, x in distinct.values() for dtype in x.dtypes]


def compile_example(
    variant: Variant, example: Example, dtype: DType, target: str
) -> tuple[Graph, Program]:
    graph = parse_graph(example.text.replace("FLOAT", dtype.name))
    kernels: Kernels = "generated" if variant.is_generated else "auto"
    winners = dict.fromkeys(variant.ops, variant.name)
    settings = Settings(
        machine(target, example.thresholds), "source", kernels, example.numerics, winners=winners
    )
    return graph, lower(run_passes(CHOOSING, graph, settings), settings)
