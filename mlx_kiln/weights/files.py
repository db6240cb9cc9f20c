"""Reads the tensors that a user gives for weights."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import mlx.core as mx
import numpy as np

from mlx_kiln.errors import InputError, ModelError
from mlx_kiln.files import user_path
from mlx_kiln.ir import DType

Tensors: TypeAlias = "Mapping[str, Any] | str | os.PathLike[str]"
_FORMATS = ("safetensors", "npz")
_NOT_IN_MLX = {
    "F64": np.float64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}
"""MLX refuses a file with one of these, or takes it for integers."""
_LENGTH_BYTES = 8
_DAMAGED = (RuntimeError, ValueError, LookupError, TypeError, zipfile.BadZipFile, zlib.error)


def read_tensors(source: Tensors) -> tuple[dict[str, Any], dict[str, str]]:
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


def _read(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    form = path.suffix.lower().removeprefix(".")
    if form not in _FORMATS:
        raise InputError(
            f"weights are read from .safetensors and .npz files, and {path} is neither"
        )
    try:
        path.open("rb").close()
        if form == "safetensors" and (found := _read_by_numpy(path)):
            return found
        loaded: Any = mx.load(str(path), form, return_metadata=form == "safetensors")
        tensors, metadata = loaded if isinstance(loaded, tuple) else (loaded, {})
        mx.eval(tensors)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except _DAMAGED as error:
        raise ModelError(f"{path} is truncated, damaged or no .{form} file: {error}") from error
    return tensors, metadata


def _read_by_numpy(path: Path) -> tuple[dict[str, Any], dict[str, str]] | None:
    """None for a file that MLX can read. Floats of 8 bits become float32."""
    contents = np.memmap(path, np.uint8, "r")
    start = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES].tobytes(), "little")
    if start > contents.size:
        return None
    header = dict(json.loads(contents[_LENGTH_BYTES:start].tobytes()))
    metadata = dict(header.pop("__metadata__", None) or {})
    if not any(entry["dtype"] in _NOT_IN_MLX for entry in header.values()):
        return None
    tensors = {}
    for name, entry in header.items():
        kind, (first, last) = entry["dtype"], entry["data_offsets"]
        dtype = _NOT_IN_MLX.get(kind) or DType[kind.lower()].numpy
        values = np.array(contents[start:][first:last]).view(dtype).reshape(entry["shape"])
        tensors[name] = values.astype(np.float32) if kind.startswith("F8") else values
    return tensors, metadata
