"""Arrays in files, and seeded ones for when there are none. Nothing is unpickled."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, BinaryIO

import ml_dtypes
import mlx.core as mx
import numpy as np
import typer

from mlx_kiln.cli.options import require_shapes
from mlx_kiln.errors import InputError
from mlx_kiln.files import replacing, user_path
from mlx_kiln.ir import Array, Shape, TensorType
from mlx_kiln.ir.types import to_numpy
from mlx_kiln.runtime.inputs import static_types

InputFiles = Annotated[
    list[str] | None,
    typer.Option(
        "--inputs",
        metavar="[NAME=]FILE",
        help="A .npz or .safetensors file, or a .npy file for one input. Default: seeded noise.",
    ),
]
_FORMATS = (".npz", ".npy", ".safetensors")
_FLOAT8S = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def check_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path} should end in one of {', '.join(_FORMATS)}")
    return path.suffix.lower()


def _read(path: Path) -> Any:
    is_safetensors = check_format(path) == ".safetensors"
    try:
        with path.open("rb") as file:
            arrays: Any = mx.load(file, "safetensors") if is_safetensors else np.load(file)
            if is_safetensors:
                mx.eval(arrays)
                arrays |= _float8s(file, arrays)
            return arrays if isinstance(arrays, np.ndarray) else dict(arrays)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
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


def gather_inputs(
    files: Sequence[str] | None, shapes: Mapping[str, Shape], expected: Mapping[str, TensorType]
) -> dict[str, Any]:
    if not files:
        require_shapes(shapes, expected)
        return _seeded(static_types(shapes, expected))
    if shapes:
        raise InputError("--shape is for seeded inputs; those of --inputs have their own shapes")
    inputs: dict[str, Any] = {}
    for text in files:
        name = next((name for name in expected if text.startswith(f"{name}=")), None)
        path = user_path(text.removeprefix(f"{name}=") if name else text)
        arrays = _read(path)
        if isinstance(arrays, dict):
            if name and name not in arrays and len(arrays) != 1:
                raise InputError(f"{path} holds no array named {name!r}")
            inputs |= {name: arrays.get(name, *list(arrays.values())[:1])} if name else arrays
        elif name or len(expected) == 1:
            inputs[name or next(iter(expected))] = arrays
        else:
            raise InputError(f"say which input {path} is for: --inputs NAME={path}")
    return inputs


def _seeded(types: Mapping[str, TensorType]) -> dict[str, Any]:
    """Integers are 0 or 1, which are valid as indices and as masks."""
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(type_.shape, np.float32)
        if type_.dtype.is_float
        else random.integers(0, 2, type_.shape)
        for name, type_ in types.items()
    }


def check_capacity(path: Path, outputs: int) -> None:
    if check_format(path) == ".npy" and outputs != 1:
        raise InputError(f"a .npy file cannot hold {outputs} outputs; use .npz")


def write_outputs(path: Path, outputs: Mapping[str, mx.array]) -> None:
    """NumPy's formats have no bfloat16, so there it is written as float32."""
    kind = check_format(path)
    plain = (
        to_numpy(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x) for x in outputs.values()
    )
    with replacing(path) as file:
        if kind == ".safetensors":
            mx.save_safetensors(file, dict(outputs))
        elif kind == ".npy":
            # Given a real file, NumPy writes past Python's buffer, and misses a full disk.
            stream: Any = SimpleNamespace(write=file.write)
            np.save(stream, next(plain))
        else:
            with zipfile.ZipFile(file, "w") as archive:  # np.savez reserves some names
                for name, array in zip(outputs, plain, strict=True):
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
