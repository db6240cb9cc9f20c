"""`kiln doctor`."""

from __future__ import annotations

import platform
from typing import Annotated, Any

import mlx.core as mx
import typer

from mlx_kiln import __version__
from mlx_kiln.codegen.program import Program
from mlx_kiln.compiler.checks.examples import compile_example, examples
from mlx_kiln.compiler.checks.first_use import deviation
from mlx_kiln.compiler.checks.reference import tolerance
from mlx_kiln.compiler.excerpts import seeded_inputs
from mlx_kiln.compiler.options import Options
from mlx_kiln.errors import KernelError
from mlx_kiln.ir import Graph
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.executor import Executor


def doctor(
    target: Annotated[str, typer.Option(help="auto, metal, cuda or host.")] = "auto",
) -> None:
    """Check every family of kernels on this device, and print a report for a bug tracker."""
    chosen: Any = target
    name = Options(chosen).settings.machine.name
    device = targets.device_identity(name)
    print(f"mlx-kiln {__version__}, Python {platform.python_version()}")
    print(f"{device}\n\n| Kernel | Type | Verdict |\n| --- | --- | --- |")
    failures = 0
    for variant, example, dtype in examples():
        passed, detail = _examine(*compile_example(variant, example, dtype, name), name)
        failures += not passed
        print(
            f"| {example.name} | {dtype} | {'ok' if passed else 'FAILED'}: {detail} |", flush=True
        )
    print(f"\n{failures} failed." if failures else "\nEvery kernel agrees with MLX's own ops.")
    if failures:
        raise typer.Exit(1)


def _examine(graph: Graph, program: Program, target: str) -> tuple[bool, str]:
    with targets.running_on(target):
        inputs = seeded_inputs(graph)
        try:
            results = Executor(program, target)(inputs)  # never the fallback
            mx.eval(results)
        except (KernelError, RuntimeError, ValueError) as error:
            return False, " ".join(str(error).split()).replace("|", "/")[:500]
        error_size = deviation(graph, inputs, results)
    return error_size <= tolerance(graph.inputs), f"off by {error_size:.1e}"
