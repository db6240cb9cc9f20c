"""Constants whose bytes stay in a mapped file until a plan runs."""

from __future__ import annotations

import mmap

import mlx.core as mx
import numpy as np

from mlx_kiln.ir import Constant, TensorType
from mlx_kiln.ir.constant import SMALL
from mlx_kiln.ir.types import to_mlx


def mapped_constant(file: mmap.mmap, offset: int, type_: TensorType, name: str) -> Constant:
    view = np.frombuffer(file, type_.dtype.numpy, type_.size, offset).reshape(type_.shape)
    if type_.size <= SMALL:
        return Constant.of(view.copy(), name)

    def make() -> mx.array:
        array = to_mlx(view)
        # MLX has its own copy now, so the file's pages need not count against this process.
        start = offset - offset % mmap.PAGESIZE
        file.madvise(mmap.MADV_DONTNEED, start, offset + type_.nbytes - start)
        return array

    return Constant(type_, make, name, view)
