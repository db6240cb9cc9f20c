"""The small case that each variant gives of itself, compiled so that the variant runs it."""

from __future__ import annotations

import hashlib

from mlx_kiln.codegen.devices import DEVICES
from mlx_kiln.codegen.devices.chip import Chip
from mlx_kiln.codegen.emit.writer import emit
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.scheduling import scheduled
from mlx_kiln.codegen.variant import Example, Variant, all_variants
from mlx_kiln.compiler.checks.first_use import measured_error
from mlx_kiln.compiler.checks.reference import tolerance
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.excerpts import seeded_inputs
from mlx_kiln.errors import KernelError
from mlx_kiln.ir import DType, Graph
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.ir.types import to_numpy
from mlx_kiln.runtime.executor import Executor


def examples() -> list[tuple[Variant, Example, DType]]:
    """Return every example in each of its types. One that serves several variants comes once."""
    distinct = {x.name: (variant, x) for variant in all_variants() for x in variant.examples}
    return [(variant, x, dtype) for variant, x in distinct.values() for dtype in x.dtypes]


def scheduled_example(
    variant: Variant, example: Example, dtype: DType, target: str, chip: Chip | None = None
) -> tuple[Graph, Program]:
    """Return an example's graph, and its schedules with the variant taken wherever it can run."""
    graph = parse_graph(example.text.replace("FLOAT", dtype.name))
    kernels = "generated" if variant.is_generated else "auto"
    device = DEVICES[target].under(
        example.thresholds, chip, kernels=kernels, numerics=example.numerics
    )
    chooser = Chooser(device, pinned=dict.fromkeys(variant.ops, variant.name))
    return graph, scheduled(chooser.steps(graph), device)


def compile_example(
    variant: Variant, example: Example, dtype: DType, target: str, chip: Chip | None = None
) -> tuple[Graph, Program]:
    graph, program = scheduled_example(variant, example, dtype, target, chip)
    return graph, emit(program)


def examine(
    variant: Variant, example: Example, dtype: DType, target: str, chip: Chip | None = None
) -> tuple[bool, str]:
    """Whether a variant gets its example right on this device, and how near it comes."""
    graph, program = compile_example(variant, example, dtype, target, chip)
    try:
        if example.digest:
            results = Executor(program, target)(seeded_inputs(graph))
            digest = hashlib.sha256(b"".join(to_numpy(x).tobytes() for x in results)).hexdigest()
            is_same = digest.startswith(example.digest)
            return is_same, "the same bits" if is_same else f"other bits, {digest[:12]}"
        allowed = tolerance(graph.inputs)
        error_size = measured_error(graph, program, target, allowed)
    except (KernelError, RuntimeError, ValueError) as error:
        return False, " ".join(str(error).split())[:500]
    return error_size <= allowed, f"off by {error_size:.1e}"
