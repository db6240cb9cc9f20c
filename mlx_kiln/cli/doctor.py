"""`kiln doctor`."""

from __future__ import annotations

import platform
from typing import Annotated, Any

import typer

from mlx_kiln import __version__
from mlx_kiln.cli.survey import survey
from mlx_kiln.compiler.checks.examples import examine, examples
from mlx_kiln.compiler.options import Options
from mlx_kiln.errors import InputError
from mlx_kiln.runtime import targets


def doctor(
    target: Annotated[str, typer.Option(help="auto, metal, cuda or host.")] = "auto",
    chip: Annotated[
        str | None, typer.Option(metavar="NAME", help='Check the kernels of another, such as "M5".')
    ] = None,
    bench: Annotated[
        bool, typer.Option("--bench", help="Time this device and a few models instead.")
    ] = False,
) -> None:
    """Check every family of kernels on this device, and print a report for a bug tracker."""
    chosen: Any = target
    if bench and chip:
        raise InputError("--bench times this device, and so takes no --chip")
    device = Options(chosen, chip=chip).device
    identity = targets.device_identity(device.name)
    print(f"mlx-kiln {__version__}, Python {platform.python_version()}\n{identity}\n")
    if bench:
        survey(device)
        return
    print("| Kernel | Type | Verdict |\n| --- | --- | --- |")
    failures = 0
    for variant, example, dtype in examples():
        passed, detail = examine(variant, example, dtype, device.name, device.chip)
        failures += not passed
        verdict = f"{'ok' if passed else 'FAILED'}: {detail.replace('|', '/')}"
        print(f"| {example.name} | {dtype} | {verdict} |", flush=True)
    print(f"\n{failures} failed." if failures else "\nEvery kernel agrees with the reference.")
    if failures:
        raise typer.Exit(1)
