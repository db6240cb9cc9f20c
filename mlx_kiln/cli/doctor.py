"""`kiln doctor`."""

from __future__ import annotations

import platform
from typing import Annotated, Any

import typer

from mlx_kiln import __version__
from mlx_kiln.compiler.checks.examples import examine, examples
from mlx_kiln.compiler.options import Options
from mlx_kiln.runtime import targets


def doctor(
    target: Annotated[str, typer.Option(help="auto, metal, cuda or host.")] = "auto",
) -> None:
    """Check every family of kernels on this device, and print a report for a bug tracker."""
    chosen: Any = target
    name = Options(chosen).device.name
    device = targets.device_identity(name)
    print(f"mlx-kiln {__version__}, Python {platform.python_version()}")
    print(f"{device}\n\n| Kernel | Type | Verdict |\n| --- | --- | --- |")
    failures = 0
    for variant, example, dtype in examples():
        passed, detail = examine(variant, example, dtype, name)
        failures += not passed
        verdict = f"{'ok' if passed else 'FAILED'}: {detail.replace('|', '/')}"
        print(f"| {example.name} | {dtype} | {verdict} |", flush=True)
    print(f"\n{failures} failed." if failures else "\nEvery kernel agrees with the reference.")
    if failures:
        raise typer.Exit(1)
