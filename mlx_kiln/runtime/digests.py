"""Digests of arrays' contents. Nothing else shows a write that goes through a NumPy view."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import compress, groupby
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.codegen.digests import ARRAYS, digest_launch
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.runtime import targets

_KERNELS_TYPES = (mx.float32, mx.float16, mx.bfloat16, mx.uint32, mx.int32, mx.uint8)
_MOST_BYTES = 2**31 - 1


Digester = Callable[[], list[int]]
"""Returns a number for each of some evaluated arrays, from their contents at that moment."""


def digester(arrays: Sequence[mx.array]) -> Digester:
    """Work that is queued does not hold it up."""
    target = targets.available()[0]
    is_on_gpu = [target != "host" and _suits_a_kernel(x) for x in arrays]
    on_gpu = list(compress(arrays, is_on_gpu))
    by_gpu = by_kernels(on_gpu, target) if on_gpu else None

    def digests() -> list[int]:
        with mx.stream(_own_stream()) if by_gpu else nullcontext():
            found = iter(by_gpu() if by_gpu else ())
        return [next(found) if y else _by_cpu(x) for x, y in zip(arrays, is_on_gpu, strict=True)]

    return digests


def _suits_a_kernel(array: mx.array) -> bool:
    return array.dtype != mx.float64 and array.nbytes <= _MOST_BYTES


@cache
def _own_stream() -> Any:
    return mx.new_thread_local_stream(mx.gpu)


def _by_cpu(array: mx.array) -> int:
    with mx.stream(mx.cpu):
        return zlib.crc32(np.ascontiguousarray(array.flatten().view(mx.uint8)).data)


def by_kernels(arrays: Sequence[mx.array], target: str) -> Digester:
    """Hash on the GPU, since reading an array on CUDA moves it off the device."""
    types = [TensorType(DType.of(x), x.shape) for x in map(_as_an_operand, arrays)]
    batches = _batches(types)
    launches = targets.launchers(target, [digest_launch([types[i] for i in x]) for x in batches])
    places = {i: ARRAYS * n + k for n, batch in enumerate(batches) for k, i in enumerate(batch)}

    def sums() -> mx.array:
        operands = ([_as_an_operand(arrays[i]) for i in batch] for batch in batches)
        filled = (x + x[-1:] * (ARRAYS - len(x)) for x in operands)
        return mx.concatenate([f(*x)[0].sum(1) for f, x in zip(launches, filled, strict=True)])

    def digests() -> list[int]:
        found: Any = replayed().tolist()
        return [found[places[position]] for position in range(len(arrays))]

    replayed = mx.compile(sums) if targets.replays(target) else sums
    return digests


def _as_an_operand(array: mx.array) -> mx.array:
    if array.dtype not in _KERNELS_TYPES:
        array = array.flatten().view(mx.uint8)
    return array if array.size >= MIN_ELEMENTS else mx.pad(array.flatten(), (0, MIN_ELEMENTS))


def _batches(types: Sequence[TensorType]) -> list[list[int]]:
    """Return the positions of each launch's arrays, which are of one type and of like sizes."""
    order = sorted(range(len(types)), key=lambda i: (types[i].dtype.name, types[i].size))
    alike = (list(positions) for _, positions in groupby(order, lambda i: types[i].dtype))
    return [x[start : start + ARRAYS] for x in alike for start in range(0, len(x), ARRAYS)]
