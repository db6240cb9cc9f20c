"""Which of a model's outputs go into which files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import mlx.core as mx
import typer

from mlx_kiln.cli.array_files import plain, write_arrays
from mlx_kiln.cli.media.conversion import Converter
from mlx_kiln.cli.named_files import holds_several, is_media, named_file
from mlx_kiln.cli.options import require_folder_of
from mlx_kiln.errors import InputError

OutputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--outputs",
        metavar="[NAME=]FILE",
        help="A .npz or .safetensors file; or for one output a .npy file, a picture, a sound "
        "or a volume.",
    ),
]
Destinations = dict[Path, list[str]]


def destinations_of(
    texts: Sequence[str] | None, names: Sequence[str], converter: Converter
) -> Destinations:
    """Each file with the names of its outputs, checked before a long run rather than after."""
    destinations: Destinations = {}
    for text in texts or ():
        name, path = named_file(text, names)
        held = destinations.setdefault(path, [])
        held += names if name is None else [name]
        require_folder_of(path)
        if len(held) != 1 and not holds_several(path):
            raise InputError(
                f"{path} cannot hold {len(held)} outputs: use .npz, or choose one of "
                f"{', '.join(map(repr, names))} with --outputs NAME=FILE"
            )
        if is_media(path):
            converter.check_writable(path)
    return destinations


def write_outputs(
    destinations: Destinations, outputs: Mapping[str, mx.array], converter: Converter
) -> None:
    # Arrays come first, since they take any shape and a picture may yet be refused.
    for path in sorted(destinations, key=is_media):
        names = destinations[path]
        if is_media(path):
            converter.write(path, names[0], plain(outputs[names[0]]))
        else:
            write_arrays(path, {name: outputs[name] for name in names})
