"""Digests of arrays' contents. Nothing else shows a write that goes through a NumPy view."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.codegen.digests import ARRAYS, digest_launch
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.targets.metal import Launcher

_KERNELS_TYPES = (mx.float32, mx.float16, mx.bfloat16, mx.uint32, mx.int32, mx.uint8)
_MOST_BYTES = 2**31 - 1


def digests(arrays: Sequence[mx.array]) -> list[int]:
    """Return a number for each evaluated array. Work that is queued does not hold this up."""
    target = targets.available()[0]
    is_on_gpu = [target != "host" and _suits_a_kernel(x) for x in arrays]
    found: Iterator[int] = iter(())
    if on_gpu := [x for x, is_there in zip(arrays, is_on_gpu, strict=True) if is_there]:
        with mx.stream(_own_stream()):
            found = iter(by_kernels(on_gpu, target))
    return [next(found) if y else _by_cpu(x) for x, y in zip(arrays, is_on_gpu, strict=True)]


def _suits_a_kernel(array: mx.array) -> bool:
    return array.dtype != mx.float64 and array.nbytes <= _MOST_BYTES


@cache
def _own_stream() -> Any:
    return mx.new_thread_local_stream(mx.gpu)


def _by_cpu(array: mx.array) -> int:
    return zlib.crc32(np.ascontiguousarray(array.view(mx.uint8, stream=mx.cpu)).data)


def by_kernels(arrays: Sequence[mx.array], target: str) -> list[int]:
    """Return the digests from the GPU, since reading an array on CUDA moves it off the device."""
    operands = list(map(_as_an_operand, arrays))
    batches = _batches(target, tuple((x.dtype, x.shape) for x in operands))
    sums = []
    for launch, positions in batches:
        given = [operands[position] for position in positions]
        sums.append(launch(*given, *given[-1:] * (ARRAYS - len(given)))[0].sum(1))
    rows: Any = mx.stack(sums).tolist()
    found = {
        position: digest
        for (_, positions), row in zip(batches, rows, strict=True)
        for position, digest in zip(positions, row, strict=False)
    }
    return [found[position] for position in range(len(arrays))]


def _as_an_operand(array: mx.array) -> mx.array:
    if array.dtype not in _KERNELS_TYPES:
        array = array.view(mx.uint8)
    return array if array.size >= MIN_ELEMENTS else mx.pad(array.flatten(), (0, MIN_ELEMENTS))


@lru_cache(256)
def _batches(
    target: str, operands: tuple[tuple[mx.Dtype, tuple[int, ...]], ...]
) -> list[tuple[Launcher, list[int]]]:
    """Return each launch with its arrays' positions. Those of one launch are of like sizes."""
    types = [TensorType(DType.of(mx.array(0, dtype)), shape) for dtype, shape in operands]
    order = sorted(range(len(types)), key=lambda i: (types[i].dtype.name, types[i].size))
    alike = (list(positions) for _, positions in groupby(order, lambda i: types[i].dtype))
    batches = [x[start : start + ARRAYS] for x in alike for start in range(0, len(x), ARRAYS)]
    launches = [digest_launch([types[i] for i in batch]) for batch in batches]
    return list(zip(targets.launchers(target, launches), batches, strict=True))
