"""Reads the tensors that a user gives for weights."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import mlx.core as mx

from mlx_kiln.errors import InputError, ModelError
from mlx_kiln.files import user_path
from mlx_kiln.frontends.safetensors_file import DAMAGED, Contents, read_safetensors

Tensors: TypeAlias = "Mapping[str, Any] | str | os.PathLike[str]"
_FORMATS = ("safetensors", "npz")


def read_tensors(source: Tensors) -> Contents:
    """By name, and a file's metadata. A nested mapping's names are joined with dots."""
    if isinstance(source, Mapping):
        return _flattened(source), {}
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"weights come in a mapping by name, or in a file; not {type(source)}")
    return _read(user_path(source))


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, list) and _is_branch(value):
            value = dict(enumerate(value))
        name = f"{prefix}{key}"
        flat |= _flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _is_branch(value: Any) -> bool:
    """As against nested lists of numbers."""
    if isinstance(value, list):
        return all(map(_is_branch, value))
    return isinstance(value, Mapping | mx.array)


def _read(path: Path) -> Contents:
    form = path.suffix.lower().removeprefix(".")
    if form not in _FORMATS:
        raise InputError(
            f"weights are read from .safetensors and .npz files, and {path} is neither"
        )
    try:
        if form == "safetensors":
            return read_safetensors(path)
        path.open("rb").close()
        tensors: Any = mx.load(str(path), form)
        mx.eval(tensors)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (*DAMAGED, zipfile.BadZipFile, zlib.error) as error:
        raise ModelError(f"{path} is truncated, damaged or no .{form} file: {error}") from error
    return tensors, {}
