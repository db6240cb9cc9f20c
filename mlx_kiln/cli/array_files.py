"""NumPy's and safetensors' files. Nothing is unpickled."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import ml_dtypes
import mlx.core as mx
import numpy as np

from mlx_kiln.errors import InputError
from mlx_kiln.files import replacing
from mlx_kiln.ir import Array
from mlx_kiln.ir.types import to_numpy

ARCHIVE_SUFFIXES = (".npz", ".safetensors")
"""These hold any number of arrays, by name."""
ARRAY_SUFFIXES = (".npy", *ARCHIVE_SUFFIXES)
_FLOAT8S = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def read_arrays(path: Path) -> Any:
    """One array, or a dict of them."""
    is_safetensors = path.suffix.lower() == ".safetensors"
    try:
        with path.open("rb") as file:
            arrays: Any = mx.load(file, "safetensors") if is_safetensors else np.load(file)
            if is_safetensors:
                mx.eval(arrays)
                arrays |= _float8s(file, arrays)
            return arrays if isinstance(arrays, np.ndarray) else dict(arrays)
    except (ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or holds something other than arrays") from error


def _float8s(file: BinaryIO, arrays: Mapping[str, mx.array]) -> dict[str, Array]:
    """The 8-bit floats of a safetensors file, which MLX has read as bytes."""
    file.seek(0)
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {
        name: to_numpy(x).view(_FLOAT8S[header[name]["dtype"]]).astype(np.float32)
        for name, x in arrays.items()
        if header[name]["dtype"] in _FLOAT8S
    }


def plain(array: mx.array) -> Array:
    """NumPy has no bfloat16, so that becomes float32."""
    return to_numpy(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)


def write_arrays(path: Path, outputs: Mapping[str, mx.array]) -> None:
    kind, arrays = path.suffix.lower(), map(plain, outputs.values())
    with replacing(path) as file:
        if kind == ".safetensors":
            mx.save_safetensors(file, dict(outputs))
        elif kind == ".npy":
            # Given a real file, NumPy writes past Python's buffer, and misses a full disk.
            stream: Any = SimpleNamespace(write=file.write)
            np.save(stream, next(arrays))
        else:
            with zipfile.ZipFile(file, "w") as archive:  # np.savez reserves some names
                for name, array in zip(outputs, arrays, strict=True):
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
