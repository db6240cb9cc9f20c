"""Reads a binary model so that each large weight is copied once, from the file to its array.

Protobuf's parser would copy it three times, which takes longer than planning from the cache.
"""

from __future__ import annotations

import os
from typing import BinaryIO

import numpy as np
import onnx

from mlx_kiln.ir import Array

_PATH = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
"""The fields that lead to a weight's bytes."""
_VARINT, _SIZED = 0, 2
"""Protobuf's wire types."""
_LARGE_BYTES = 2**16


def parse_apart(file: BinaryIO) -> tuple[onnx.ModelProto, dict[int, Array]]:
    """Return a model without its large initializers' `raw_data`, and those bytes by index."""
    reader, end = _Reader(file), file.seek(0, os.SEEK_END)
    file.seek(0)
    return onnx.load_model_from_string(reader.message(end, 0)), reader.contents


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._initializers = file, 0
        self.contents: dict[int, Array] = {}

    def message(self, end: int, depth: int) -> bytes:
        """Return the bytes up to `end`, less the weights. The parser judges all that is odd."""
        file, parts = self._file, []
        kept = file.tell()  # the first byte that is not yet among the parts
        while (start := file.tell()) < end:
            tag, length = self._varint(), self._varint()
            if tag & 7 == _VARINT:
                continue
            stop = (body := file.tell()) + length
            if tag & 7 != _SIZED or stop > end:
                break
            is_wanted = tag >> 3 == _PATH[depth]
            self._initializers += is_wanted and depth == 1
            if is_wanted and (depth != 1 or length >= _LARGE_BYTES):
                parts.append(self._between(kept, start))
                file.seek(body)
                if depth == 2:
                    content = np.frombuffer(file.read(length), np.uint8)
                    self.contents[self._initializers - 1] = content
                else:
                    inner = self.message(stop, depth + 1)
                    parts += [_encoded(tag), _encoded(len(inner)), inner]
                kept = stop
            file.seek(stop)
        return b"".join([*parts, self._between(kept, end)])

    def _between(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self._file.read(1) or b"\0"
            value |= (byte & 127) << shift
            if byte < 128:
                break
        return value


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encoded(value >> 7)
