"""What a medium is, and which files hold which."""

from __future__ import annotations

import importlib
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from mlx_kiln.cli.media.options import MediaOptions, Range
from mlx_kiln.errors import InputError
from mlx_kiln.ir import Array, DType, TensorType

_MODULES = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp"), "pictures"),
    **dict.fromkeys((".wav", ".flac"), "sounds"),
    **dict.fromkeys((".nii", ".nii.gz"), "volumes"),
}
MEDIA_SUFFIXES = tuple(_MODULES)

Header = TypeVar("Header")


@dataclass(frozen=True)
class Content(Generic[Header]):
    """What a file holds."""

    values: Array
    """Channels first, with no batch axis."""
    scale: Range
    """The values that stand for black and white, or for a sound's extremes."""
    header: Header
    """What an output of the same medium inherits."""
    notes: tuple[str, ...] = ()
    """What reading changed, in words for the user."""


class Medium(ABC, Generic[Header]):
    """One kind of file, read and written by its usual library."""

    name: str
    rank: int
    """Without the batch and the channels."""
    channels: Container[int]
    """The numbers of channels that a file can have."""
    channels_can_be_batch = True
    """Whether a model of one channel may take a file's several as a batch."""
    holds_batches = False
    """Whether a file can hold a batch and channels both."""

    def __init__(self, options: MediaOptions) -> None:
        self.options = options

    @abstractmethod
    def read(self, path: Path, wanted: TensorType, like: Content[Header] | None) -> Content[Header]:
        """The content, converted where it can be towards the model's channels and sizes.

        `like` is the first input of this medium, if this is not it.
        """

    @abstractmethod
    def write(
        self, path: Path, values: Array, scale: Range | None, like: Content[Header] | None
    ) -> list[str]:
        """Write values, with any batch and the channels first, and return notes for the user."""

    @abstractmethod
    def usual_range(self, dtype: DType, channels: int) -> Range | None:
        """What models of this element type take the full scale to be. `None` scales nothing."""

    def check_writable(self, path: Path, like: Content[Header] | None) -> None:
        """Raise now what `write` would only raise after a long run."""


def has_suffix(path: Path, *suffixes: str) -> bool:
    return path.name.lower().endswith(suffixes)


def medium_of(path: Path, options: MediaOptions) -> Medium[Any]:
    name = next(name for suffix, name in _MODULES.items() if has_suffix(path, suffix))
    medium: Medium[Any] = getattr(module_for(path, name), name.title())(options)
    return medium


def module_for(path: Path, name: str) -> ModuleType:
    """One of this package's modules, each of which needs a library of the `media` extra."""
    try:
        return importlib.import_module(f"mlx_kiln.cli.media.{name}")
    except ImportError as error:
        raise InputError(
            f"{path} needs the package {error.name}. "
            'Install mlx-kiln with the [media] extra: pip install ".[media]"'
        ) from error


def damaged(path: Path, kind: str, cause: object) -> InputError:
    detail = " ".join(str(cause).split())
    return InputError(f"{path} is damaged, or is no {kind} file" + (detail and f": {detail}"))
