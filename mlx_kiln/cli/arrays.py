"""The arrays that a model is given: from files, or seeded ones for when there are none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from mlx_kiln.cli.array_files import read_arrays
from mlx_kiln.cli.media.conversion import Converter
from mlx_kiln.cli.media.options import media_options
from mlx_kiln.cli.named_files import holds_several, is_media, named_file
from mlx_kiln.cli.options import require_shapes
from mlx_kiln.errors import InputError
from mlx_kiln.ir import Shape, TensorType
from mlx_kiln.runtime.inputs import static_types

InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--inputs",
        metavar="[NAME=]FILE",
        help="A .npz or .safetensors file; or for one input a .npy file, a picture, a sound "
        "or a volume. Default: seeded noise.",
    ),
]


def gather_inputs(
    files: Sequence[str] | None,
    shapes: Mapping[str, Shape],
    expected: Mapping[str, TensorType],
    converter: Converter | None = None,
) -> dict[str, Any]:
    converter = converter or Converter(media_options())
    if not files:
        converter.require_scaling_used()
        require_shapes(shapes, expected)
        return _seeded(static_types(shapes, expected))
    if shapes:
        raise InputError("--shape is for seeded inputs; those of --inputs have their own shapes")
    inputs: dict[str, Any] = {}
    for text in files:
        name, path = named_file(text, expected)
        if name is None and "=" in text and not path.exists():
            raise InputError(
                f"cannot read {path}: it is no file, and it names none of the model's inputs, "
                f"which are {', '.join(map(repr, expected))}"
            )
        try:
            inputs |= _read(path, name, expected, converter)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    converter.require_scaling_used()
    return inputs


def _read(
    path: Path, name: str | None, expected: Mapping[str, TensorType], converter: Converter
) -> dict[str, Any]:
    if name is None and not holds_several(path):
        if len(expected) != 1:
            raise InputError(f"say which input {path} is for: --inputs NAME={path}")
        (name,) = expected
    if name is not None and is_media(path):
        return {name: converter.read(path, name, expected[name])}
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):
        return {name or next(iter(expected), ""): arrays}
    if name is None:
        return arrays
    if name not in arrays and len(arrays) != 1:
        raise InputError(f"{path} holds no array named {name!r}")
    return {name: arrays.get(name, next(iter(arrays.values())))}


def _seeded(types: Mapping[str, TensorType]) -> dict[str, Any]:
    """Integers are 0 or 1, which are valid as indices and as masks."""
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(type_.shape, np.float32)
        if type_.dtype.is_float
        else random.integers(0, 2, type_.shape)
        for name, type_ in types.items()
    }
