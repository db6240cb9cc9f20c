"""`kiln run`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Annotated, Any

import mlx.core as mx
import typer

from mlx_kiln.cli.arrays import InputFiles, gather_inputs
from mlx_kiln.cli.check import check, warn_if_not_finite
from mlx_kiln.cli.media.conversion import Converter
from mlx_kiln.cli.media.options import MediaOptions, with_media_options
from mlx_kiln.cli.models import compiled_file
from mlx_kiln.cli.options import ModelPath, Shapes, parse_shapes, with_compile_options
from mlx_kiln.cli.outputs import OutputFiles, destinations_of, write_outputs
from mlx_kiln.cli.progress import showing_progress
from mlx_kiln.errors import InputError
from mlx_kiln.ir import DType, TensorType


@with_compile_options
@with_media_options
def run(
    path: ModelPath,
    options: dict[str, Any],
    media: MediaOptions,
    files: InputFiles = None,
    output_files: OutputFiles = None,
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
    group = _launched_group() if distributed else None
    is_first = group is None or group.rank() == 0
    if not is_first:
        options["dump_dir"] = None
    runner = compiled_file(path, **options, group=group)
    types = runner.input_types()
    converter = Converter(media, types, runner.output_names)
    inputs = gather_inputs(files, parse_shapes(shapes, types), types, converter)
    destinations = destinations_of(output_files, runner.output_names, converter)
    with showing_progress() if is_first else nullcontext():
        outputs = runner.run(inputs)
        mx.eval(outputs)
    if is_first:
        for name, array in outputs.items():
            print(f"{name!r}: {TensorType(DType.of(array), array.shape)}")
        write_outputs(destinations, outputs, converter)
        warn_if_not_finite(runner, inputs, outputs)
    if checked and not check(runner, inputs):
        raise typer.Exit(1)


def _launched_group() -> mx.distributed.Group:
    try:
        return mx.distributed.init(strict=True)
    except RuntimeError as error:
        raise InputError(f"--distributed must be started by mlx.launch: {error}") from error
