"""Copies between MLX's arrays and other memory on an NVIDIA GPU, for which MLX has no DLPack.

One launch serves many arrays, and changes their layout on the way. Each function waits for it.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

import mlx.core as mx

from mlx_kiln import nvrtc
from mlx_kiln.ir import Shape, TensorType
from mlx_kiln.ir.ops.movement import inverse, permuted
from mlx_kiln.ir.types import ceil_div

_THREADS, _TILE_BYTES, _TILE_COLUMNS = 256, 8192, 64
_JOBS_AT_ONCE = 48
"""A kernel's arguments may take 4 KiB."""
_LEAST_MATRIX = 256
"""In elements. Each matrix takes a threadgroup, so MLX transposes smaller ones faster."""
_JOB = struct.Struct("<QQ4i"), struct.Struct("<8i")
"""A job's fields, and the same bytes as MLX passes them."""


class Place(NamedTuple):
    """A tensor that is not empty, and fills the memory from its address on."""

    address: int
    type: TensorType
    order: Shape
    """Its axes, from that of the longest stride."""
    array_order: Shape
    """The order that suits MLX's side. It is a hint: any gives the same values."""


class _Job(NamedTuple):
    """A copy that transposes matrices of this size. With one row, it is a plain copy."""

    place: Place
    array_order: Shape
    rows: int
    columns: int

    def tiling(self) -> tuple[int, int]:
        """Return the logarithm of a tile's columns, and the number of tiles."""
        size, area = self.place.type.size, _TILE_BYTES // self.place.type.dtype.itemsize
        if self.rows == 1:
            return 0, ceil_div(size, area)
        widest = max(_TILE_COLUMNS, area >> (self.rows - 1).bit_length())
        shift = (min(self.columns, widest) - 1).bit_length()
        tiles = ceil_div(self.columns, 1 << shift) * ceil_div(self.rows, area >> shift)
        return shift, size // (self.rows * self.columns) * tiles


def read(places: Sequence[Place]) -> list[mx.array]:
    """Return a copy of each tensor."""
    jobs, arrays = [_job(x, into_array=True) for x in places], list[mx.array]()
    for start in range(0, len(jobs), _JOBS_AT_ONCE):
        arrays += _launch(jobs[start : start + _JOBS_AT_ONCE], [])[:-1]
    mx.eval(arrays)
    return [x.transpose(inverse(job.array_order)) for x, job in zip(arrays, jobs, strict=True)]


def write(places: Sequence[Place], arrays: Sequence[mx.array]) -> None:
    """Fill each tensor from its array."""
    jobs = [_job(x, into_array=False) for x in places]
    stored = [x.transpose(job.array_order) for x, job in zip(arrays, jobs, strict=True)]
    parts = (slice(i, i + _JOBS_AT_ONCE) for i in range(0, len(jobs), _JOBS_AT_ONCE))
    mx.eval([_launch(jobs[part], stored[part]) for part in parts])


def _job(place: Place, into_array: bool) -> _Job:
    orders = (place.order, place.array_order) if into_array else (place.array_order, place.order)
    rows, columns = swapped_sides(place.type.shape, *orders)
    if rows * columns >= _LEAST_MATRIX and max(rows, columns) < 2**31:
        return _Job(place, place.array_order, rows, columns)
    return _Job(place, place.order, 1, 1)


@lru_cache(4096)
def swapped_sides(shape: Shape, before: Shape, after: Shape) -> tuple[int, int]:
    """Return the size of the matrices whose transposing turns one order of axes into another.

    It is 1 by 1 if the orders store the same, or if they differ in some other way.
    """
    old, new = ([axis for axis in order if shape[axis] > 1] for order in (before, after))
    while old and old[0] == new[0]:
        old, new = old[1:], new[1:]
    cut = old.index(new[0]) if old else 0
    if old[cut:] + old[:cut] != new:
        return 1, 1
    return math.prod(shape[x] for x in old[:cut]), math.prod(shape[x] for x in old[cut:])


def _launch(jobs: Sequence[_Job], sources: Sequence[mx.array]) -> list[mx.array]:
    """Without `sources`, it makes the jobs' arrays. Its last result serves only to wait for it."""
    scalars, blocks = [int(not sources)], 0
    for job in jobs:
        (address, type_, *_), (shift, tiles) = job.place, job.tiling()
        fields = address, type_.size, type_.dtype.itemsize, job.rows, job.columns, shift
        scalars += (blocks, *_JOB[1].unpack(_JOB[0].pack(*fields)))
        blocks += tiles
    made = [] if sources else jobs
    return mx.fast.precompiled_cuda_kernel(
        name="kiln_copies",
        compiled_source=_kernel(len(jobs)),
        inputs=list(sources),
        output_shapes=[*(permuted(x.place.type.shape, x.array_order) for x in made), (16,)],
        output_dtypes=[*(x.place.type.dtype.mlx for x in made), mx.uint8],
        scalars=scalars,
        grid=(blocks * _THREADS, 1, 1),
        threadgroup=(_THREADS, 1, 1),
        ensure_row_contiguous=True,
    )


@cache
def _kernel(jobs: int) -> bytes:
    return nvrtc.cubin(kernel_source(jobs), nvrtc.gpu_architecture())


def kernel_source(jobs: int) -> str:
    kinds = ("unsigned",) * 4 + ("int",) * 4
    parameters = [*(f"char* array{j}" for j in range(jobs)), "char*", "int into_array"]
    choices = []
    for j in range(jobs):
        names = [f"field{j}_{i}" for i in range(len(kinds))]
        parameters += [f"int first{j}", *map(" ".join, zip(kinds, names, strict=True))]
        choice = f"first = first{j}, job = Job{{array{j}, {', '.join(names)}}}"
        choices.append(f"  if (blockIdx.x >= first{j}) {choice};\n")
    return (
        f"constexpr int THREADS = {_THREADS}, TILE_BYTES = {_TILE_BYTES};\n"
        + files(__package__).joinpath("cuda_copies.h").read_text(encoding="utf-8")
        + f'extern "C" __global__ void kiln_copies({", ".join(parameters)}) {{\n'
        + f"  Job job;\n  int first;\n{''.join(choices)}"
        + "  copy(job, blockIdx.x - first, into_array);\n}\n"
    )
