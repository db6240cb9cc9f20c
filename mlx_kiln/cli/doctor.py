"""`kiln doctor`."""

from __future__ import annotations

import platform
from typing import Annotated, Any

import mlx.core as mx
import typer

from mlx_kiln import __version__, api
from mlx_kiln.cli.doctor_cases import CASES, Case
from mlx_kiln.errors import KernelError
from mlx_kiln.ir import DType
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.checks.reference import tolerance
from mlx_kiln.runtime.checks.safety import deviation
from mlx_kiln.runtime.excerpts import seeded_inputs
from mlx_kiln.runtime.executor import Executor
from mlx_kiln.runtime.options import Options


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
    for case in CASES:
        for dtype in case.dtypes:
            passed, detail = _examine(case, dtype, name)
            failures += not passed
            print(
                f"| {case.name} | {dtype} | {'ok' if passed else 'FAILED'}: {detail} |", flush=True
            )
    print(f"\n{failures} failed." if failures else "\nEvery kernel agrees with MLX's own ops.")
    if failures:
        raise typer.Exit(1)


def _examine(case: Case, dtype: DType, target: Any) -> tuple[bool, str]:
    graph = parse_graph(case.text.replace("FLOAT", dtype.name))
    with targets.running_on(target):
        inputs = seeded_inputs(graph)
        model = api.compile(graph, target, kernels="generated", **case.options)
        _, compiled, _ = next(model._stages(dict(zip(graph.input_types, inputs, strict=True))))
        try:
            results = Executor(compiled.program, target)(inputs)  # never the fallback
            mx.eval(results)
        except (KernelError, RuntimeError, ValueError) as error:
            return False, " ".join(str(error).split()).replace("|", "/")[:500]
        error_size = deviation(graph, inputs, results)
    return error_size <= tolerance(graph.inputs), f"off by {error_size:.1e}"
