"""`kiln compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from mlx_kiln.cli.arrays import gather_inputs
from mlx_kiln.cli.media.conversion import Converter
from mlx_kiln.cli.media.options import MediaOptions, with_media_options
from mlx_kiln.cli.models import compiled_file
from mlx_kiln.cli.options import ModelPath, Shapes, parse_shapes, with_compile_options
from mlx_kiln.files import user_path
from mlx_kiln.frontends.artifact import check_destination
from mlx_kiln.model.base import Model
from mlx_kiln.report.text import in_units


@with_compile_options
@with_media_options
def compile(
    path: ModelPath,
    options: dict[str, Any],
    media: MediaOptions,
    destination: Annotated[Path, typer.Option("--output", "-o", help="The .kiln file to write.")],
    shapes: Shapes = None,
    samples: Annotated[
        list[str] | None,
        typer.Option(
            "--calibrate", metavar="FILE", help="Sample inputs. Keep in float32 what needs it."
        ),
    ] = None,
) -> None:
    """Save a model with its options, as one file that runs on every target."""
    check_destination(destination)
    runner = compiled_file(path, **options)
    model, types = Model(runner), runner.input_types()
    if samples:
        converter = Converter(media, types, runner.output_names)
        inputs = (gather_inputs([x], {}, types, converter) for x in samples)
        calibration = model.calibrate(*inputs)
        print(calibration)
        model = calibration.model
    # Planning finds what cannot be compiled now, rather than on the machine that it is shipped to.
    if shapes or runner.is_static:
        print(model.plan(parse_shapes(shapes, types)).summary())
    else:
        print("The inputs are dynamic, so nothing was planned. --shape plans for one size.")
    model.save(destination)
    print(f"saved {destination} ({in_units(user_path(destination).stat().st_size)})")
