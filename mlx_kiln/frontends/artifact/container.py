"""A safetensors file that opens with its format version and with a checksum of all its bytes."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mlx_kiln.errors import ModelError
from mlx_kiln.files import replacing
from mlx_kiln.frontends.weight_file import OpenWeights
from mlx_kiln.ir import Constant, DType, TensorType
from mlx_kiln.ir.types import require

VERSION = 2
"""The one that is written. Every earlier one is read too."""

_LENGTH_BYTES = 8
_OPENING = re.compile(
    rb'.{8}\{"__metadata__":\{"format":"mlx-kiln","version":"(?P<version>[1-9]\d{0,8})"'
    rb'(,"sha256":"(?P<digest>[0-9a-f]{64})")?',
    re.DOTALL,
)
"""Every version opens like this, up to its number."""
_OPENING_BYTES = 256
_BLANK_DIGEST = "0" * 64
_DAMAGED = "it was cut short or altered after it was saved"


def write(path: Path, metadata: Mapping[str, str], tensors: Mapping[str, Constant]) -> None:
    opening = {"format": "mlx-kiln", "version": str(VERSION), "sha256": _BLANK_DIGEST}
    digest = hashlib.sha256()
    with replacing(path) as file:
        for part in _parts({**opening, **metadata}, tensors):
            digest.update(part)
            file.write(part)
        file.seek(_LENGTH_BYTES + _compact({"__metadata__": opening}).index(_BLANK_DIGEST))
        file.write(digest.hexdigest().encode())


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _parts(metadata: Mapping[str, str], tensors: Mapping[str, Constant]) -> Iterator[memoryview]:
    # The format allows no gaps, so putting the widest elements first is what aligns each tensor.
    order = sorted(tensors, key=lambda key: -tensors[key].type.dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key in order:
        type_ = tensors[key].type
        start, end = end, end + type_.nbytes
        dtype = type_.dtype.name.upper()
        header[key] = {"dtype": dtype, "shape": type_.shape, "data_offsets": (start, end)}
    text = _compact(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    yield memoryview(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for key in order:
        yield tensors[key].numpy().ravel().view(np.uint8).data


def read(path: Path) -> tuple[dict[str, str], dict[str, Constant]]:
    """The metadata and the tensors, which are read when needed. The whole file is checked first."""
    try:
        weights = OpenWeights(path)
        with open(weights.descriptor, "rb", closefd=False) as file:
            _check(file)
            file.seek(0)
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(min(length, weights.size)))
    except OSError as error:
        raise ModelError(f"it cannot be read: {error.strerror}") from error
    data = _LENGTH_BYTES + length
    metadata = header.pop("__metadata__")
    return metadata, {key: _tensor(weights, data, key, **entry) for key, entry in header.items()}


def _check(file: BinaryIO) -> None:
    opening = _OPENING.match(file.read(_OPENING_BYTES))
    if opening is None:
        raise ModelError(f"it is not a .kiln file, or {_DAMAGED}")
    if (version := int(opening["version"])) > VERSION:
        raise ModelError(
            f"its format version is {version}, and this mlx-kiln reads up to {VERSION}: "
            "upgrade mlx-kiln"
        )
    if opening["digest"] is None:
        raise ModelError(f"it has no checksum: {_DAMAGED}")
    start, end = opening.span("digest")
    digest = hashlib.sha256(opening.string[:start] + _BLANK_DIGEST.encode())
    file.seek(end)
    while chunk := file.read(2**20):
        digest.update(chunk)
    if digest.hexdigest().encode() != opening["digest"]:
        raise ModelError(f"its checksum is wrong: {_DAMAGED}")


def _tensor(
    file: OpenWeights, data: int, key: str, *, dtype: str, shape: list[int], data_offsets: list[int]
) -> Constant:
    type_ = TensorType(DType[dtype.lower()], tuple(shape))
    start, end = data_offsets
    fits = min([start, *shape]) >= 0 and end - start == type_.nbytes and data + end <= file.size
    require(fits, f"the tensor {key!r} does not fit its place")
    return file.constant(data + start, type_, key.partition(".")[2])
