"""`kiln run`."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import mlx.core as mx
import typer

from mlx_kiln import api
from mlx_kiln.cli.arrays import InputFiles, check_capacity, gather_inputs, write_outputs
from mlx_kiln.cli.check import check, warn_if_not_finite
from mlx_kiln.cli.options import (
    ModelPath,
    Shapes,
    parse_shapes,
    require_folder_of,
    with_compile_options,
)
from mlx_kiln.cli.progress import showing_progress
from mlx_kiln.errors import InputError
from mlx_kiln.ir import DType, TensorType


@with_compile_options
def run(
    path: ModelPath,
    options: dict[str, Any],
    files: InputFiles = None,
    destination: Annotated[
        Path | None, typer.Option("--outputs", help="A .npz, .npy or .safetensors file to write.")
    ] = None,
    shapes: Shapes = None,
    checked: Annotated[
        bool,
        typer.Option("--check", help="Compare with the unoptimised graph; exit 1 if it differs."),
    ] = False,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Share the work among the ranks of mlx.launch.")
    ] = False,
) -> None:
    """Compile a model and run it."""
    require_folder_of(destination)
    group = _launched_group() if distributed else None
    is_first = group is None or group.rank() == 0
    if not is_first:
        options["dump_dir"] = None
    model = api.compile(path, **options, group=group)
    if destination:
        check_capacity(destination, len(model._graph.outputs))
    inputs = gather_inputs(files, parse_shapes(shapes), model._types)
    with showing_progress() if is_first else nullcontext():
        outputs = model.run(inputs)
        mx.eval(outputs)
    if is_first:
        _report(outputs, destination)
        warn_if_not_finite(model, inputs, outputs)
    if checked and not check(model, inputs):
        raise typer.Exit(1)


def _report(outputs: dict[str, mx.array], destination: Path | None) -> None:
    if destination:
        write_outputs(destination, outputs)
    for name, array in outputs.items():
        print(f"{name!r}: {TensorType(DType.of(array), array.shape)}")


def _launched_group() -> mx.distributed.Group:
    try:
        return mx.distributed.init(strict=True)
    except RuntimeError as error:
        raise InputError(f"--distributed must be started by mlx.launch: {error}") from error
