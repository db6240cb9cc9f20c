"""Constants whose bytes stay in a file until they are needed."""

from __future__ import annotations

import os
import weakref
from functools import partial
from pathlib import Path

import numpy as np

from mlx_kiln.errors import ModelError
from mlx_kiln.ir import Array, Constant, TensorType
from mlx_kiln.ir.constant import VECTOR

_LONGEST_READ = 2**30
"""Systems cut a single read short at about 2 GiB."""


class OpenWeights:
    """A file that is kept open, so it may be renamed or deleted. A change to it is an error."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.size, _ = self._opened_as = self._state()

    def constant(self, offset: int, type_: TensorType, name: str) -> Constant:
        read = partial(self._array, offset, type_)
        return (
            Constant.of(read(), name)
            if type_.size <= VECTOR
            else Constant.read_by(read, type_, name)
        )

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def _array(self, offset: int, type_: TensorType) -> Array:
        data = np.empty(type_.nbytes, np.uint8)
        try:
            count = sum(
                os.preadv(self.descriptor, [data[at : at + _LONGEST_READ].data], offset + at)
                for at in range(0, data.size, _LONGEST_READ)
            )
        except OSError as error:
            raise ModelError(f"cannot read {self._path}: {error.strerror}") from error
        if count != data.size or self._state() != self._opened_as:
            raise ModelError(f"{self._path} has changed since the model was loaded: load it again")
        return data.view(type_.dtype.numpy).reshape(type_.shape)
