"""Reads a user's safetensors file, also one with floats that MLX does not have."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.ir import DType

Contents = tuple[dict[str, Any], dict[str, str]]
"""The tensors by name, and the metadata."""
DAMAGED = (RuntimeError, ValueError, LookupError, TypeError)
"""What reading a damaged file raises."""
_NOT_IN_MLX = {
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
"""MLX refuses a file with one of these, or takes it for integers."""
_LENGTH_BYTES = 8


def read_safetensors(path: Path) -> Contents:
    """Floats of 8 bits become float32."""
    with path.open("rb") as file:
        if found := _read_by_numpy(path):
            return found
        loaded: Any = mx.load(file, "safetensors", return_metadata=True)
        tensors, metadata = loaded
        mx.eval(tensors)
    return tensors, metadata


def _read_by_numpy(path: Path) -> Contents | None:
    """None for a file that MLX can read."""
    contents = np.memmap(path, np.uint8, "r")
    start = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES].tobytes(), "little")
    if start > contents.size:
        return None
    header = dict(json.loads(contents[_LENGTH_BYTES:start].tobytes()))
    metadata = dict(header.pop("__metadata__", None) or {})
    if not any(entry["dtype"] in _NOT_IN_MLX for entry in header.values()):
        return None
    import ml_dtypes  # noqa: F401  # it teaches NumPy those names

    tensors = {}
    for name, entry in header.items():
        kind, (first, last) = entry["dtype"], entry["data_offsets"]
        dtype = _NOT_IN_MLX.get(kind) or DType[kind.lower()].numpy
        values = np.array(contents[start:][first:last]).view(dtype).reshape(entry["shape"])
        tensors[name] = values.astype(np.float32) if kind.startswith("F8") else values
    return tensors, metadata
