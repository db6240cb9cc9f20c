"""NumPy's and safetensors' files. Nothing is unpickled."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import InputError
from mlx_kiln.files import replacing
from mlx_kiln.frontends.safetensors_file import DAMAGED, read_safetensors
from mlx_kiln.ir import Array
from mlx_kiln.ir.types import to_numpy

ARCHIVE_SUFFIXES = (".npz", ".safetensors")
"""These hold any number of arrays, by name."""
ARRAY_SUFFIXES = (".npy", *ARCHIVE_SUFFIXES)


def read_arrays(path: Path) -> Any:
    """One array, or a dict of them."""
    try:
        if path.suffix.lower() == ".safetensors":
            return read_safetensors(path)[0]
        with path.open("rb") as file:
            arrays = np.load(file)
            return arrays if isinstance(arrays, np.ndarray) else dict(arrays)
    except (*DAMAGED, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or holds something other than arrays") from error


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
