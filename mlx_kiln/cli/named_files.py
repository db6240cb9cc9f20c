"""The `[NAME=]FILE` that `--inputs` and `--outputs` take."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from mlx_kiln.cli.array_files import ARCHIVE_SUFFIXES, ARRAY_SUFFIXES
from mlx_kiln.cli.media.medium import MEDIA_SUFFIXES, has_suffix
from mlx_kiln.errors import InputError
from mlx_kiln.files import user_path


def named_file(text: str, names: Collection[str]) -> tuple[str | None, Path]:
    """What stands before a "=" is part of the path, unless it is one of these names."""
    name = max((name for name in names if text.startswith(f"{name}=")), key=len, default=None)
    path = user_path(text if name is None else text.removeprefix(f"{name}="))
    if not has_suffix(path, *(suffixes := (*ARRAY_SUFFIXES, *MEDIA_SUFFIXES))):
        raise InputError(f"{path} should end in one of {', '.join(suffixes)}")
    return name, path


def is_media(path: Path) -> bool:
    return has_suffix(path, *MEDIA_SUFFIXES)


def holds_several(path: Path) -> bool:
    return has_suffix(path, *ARCHIVE_SUFFIXES)
