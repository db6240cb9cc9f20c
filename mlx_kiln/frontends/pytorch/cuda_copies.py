"""Copies between MLX's arrays and PyTorch's memory on an NVIDIA GPU, where MLX has no DLPack.

One launch serves many tensors, and changes their layout on the way. It starts once PyTorch's
stream is idle, and that stream then waits for it, so that the host need not.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import mlx.core as mx
import torch

from mlx_kiln import nvrtc
from mlx_kiln.errors import KernelError
from mlx_kiln.ir import DType, Shape, TensorType
from mlx_kiln.ir.ops.movement import inverse, permuted
from mlx_kiln.ir.tracing import submit
from mlx_kiln.ir.types import ceil_div

_THREADS, _TILE_BYTES, _TILE_COLUMNS = 256, 16384, 64
_AT_ONCE = 48
"""A kernel's arguments may take 4 KiB."""
_LEAST_MATRIX = 512
"""In elements. Each matrix takes a threadgroup, so MLX transposes smaller ones faster."""
_ADDRESS, _SIZE = ("address_low", "address_high"), ("bytes_low", "bytes_high")
_FIELDS = ("first", *_ADDRESS, *_SIZE, "width", "rows", "columns", "shift")
"""Of a job in the kernel: its first block, its address, and then its route's."""
_WHOLE, _HALVES = struct.Struct("<Q"), struct.Struct("<2i")


class Route(NamedTuple):
    """How one kind of tensor is copied."""

    dtype: mx.Dtype
    stored: Shape
    """The shape of the array that is read or written, whose axes are the tensor's in `order`."""
    order: Shape
    fields: Shape
    tiles: int


Job = tuple[int, Route]
"""With the address of a tensor that is not empty, and has no gaps."""


def route(type_: TensorType, order: Shape, array_order: Shape, *, into_array: bool) -> Route:
    """The orders list axes from the outermost. That for the array is a hint: any is right."""
    orders = (order, array_order) if into_array else (array_order, order)
    rows, columns = swapped_sides(type_.shape, *orders)
    width = type_.dtype.itemsize
    if width in (2, 4) and rows * columns >= _LEAST_MATRIX and max(rows, columns) < 2**31:
        area = _TILE_BYTES // width
        widest = max(_TILE_COLUMNS, area >> (rows - 1).bit_length())
        shift = (min(columns, widest) - 1).bit_length()
        tiles = ceil_div(columns, 1 << shift) * ceil_div(rows, area >> shift)
        order, tiles = array_order, tiles * type_.size // (rows * columns)
    else:
        rows, columns, shift, tiles = 1, 1, 0, ceil_div(type_.nbytes, _TILE_BYTES)
    fields = (*_halves(type_.nbytes), width, rows, columns, shift)
    return Route(type_.dtype.mlx, permuted(type_.shape, order), order, fields, tiles)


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


def read(jobs: Sequence[Job]) -> list[mx.array]:
    """Return a copy of each tensor."""
    launches = [_launch(jobs[part], []) for part in _parts(jobs)]
    _run_between_pytorchs_work(launches)
    arrays = (x for results in launches for x in results[:-1])
    return [x.transpose(inverse(own.order)) for x, (_, own) in zip(arrays, jobs, strict=True)]


def write(jobs: Sequence[Job], arrays: Sequence[mx.array]) -> None:
    """Fill each tensor from its array."""
    stored = [x.transpose(own.order) for x, (_, own) in zip(arrays, jobs, strict=True)]
    _run_between_pytorchs_work([_launch(jobs[part], stored[part]) for part in _parts(jobs)])


def _parts(jobs: Sequence[Job]) -> list[slice]:
    return [slice(start, start + _AT_ONCE) for start in range(0, len(jobs), _AT_ONCE)]


def _run_between_pytorchs_work(launches: list[list[mx.array]]) -> None:
    """MLX does not reveal its stream, so a last copy sets a flag, for which PyTorch's waits."""
    if not launches:
        return
    from cuda.bindings import driver

    stream, flag = torch.cuda.current_stream(0), torch.zeros(4, dtype=torch.int32, device="cuda:0")
    ones, flag_route = _signal()
    raising = _launch([(flag.data_ptr(), flag_route)], [ones])
    stream.synchronize()
    if not submit(launches):  # under `mx.grad`
        mx.eval(launches)
        return
    submit(raising)
    (failed,) = driver.cuStreamWaitValue32(stream.cuda_stream, flag.data_ptr(), 1, 0)
    if failed:
        raise KernelError(f"PyTorch's CUDA stream cannot wait for MLX: {failed.name}")


@cache
def _signal() -> tuple[mx.array, Route]:
    mx.eval(ones := mx.contiguous(mx.ones(4, mx.int32)))
    return ones, route(TensorType(DType.i32, (4,)), (0,), (0,), into_array=False)


def _halves(number: int) -> Shape:
    """MLX passes only 32-bit numbers to a kernel."""
    return _HALVES.unpack(_WHOLE.pack(number))


def _launch(jobs: Sequence[Job], sources: Sequence[mx.array]) -> list[mx.array]:
    """Without `sources`, it makes the jobs' arrays. Its last result serves only to run it."""
    scalars, blocks = [int(not sources)], 0
    for address, own in jobs:
        scalars += (blocks, *_halves(address), *own.fields)
        blocks += own.tiles
    made = [] if sources else [own for _, own in jobs]
    return mx.fast.precompiled_cuda_kernel(
        name="kiln_copies",
        compiled_source=_kernel(len(jobs)),
        inputs=list(sources),
        output_shapes=[*(x.stored for x in made), (16,)],
        output_dtypes=[*(x.dtype for x in made), mx.uint8],
        scalars=scalars,
        grid=(blocks * _THREADS, 1, 1),
        threadgroup=(_THREADS, 1, 1),
        ensure_row_contiguous=True,
    )


@cache
def _kernel(jobs: int) -> bytes:
    return nvrtc.cubin(kernel_source(jobs), nvrtc.gpu_architecture())


def kernel_source(jobs: int) -> str:
    def choice(start: int, stop: int) -> str:
        """Find a block's job by halving. The `asm` keeps each test a branch."""
        if (middle := (start + stop) // 2) > start:
            before, after = choice(start, middle), choice(middle, stop)
            return f"if (blockIdx.x < first{middle}) {{\n{before}}} else {{\n{after}}}\n"
        fields = ", ".join(f"{name}{start}" for name in ("array", *_FIELDS))
        return f'asm volatile(""); job = Job{{{fields}}};\n'

    parameters = [*(f"char* array{j}" for j in range(jobs)), "char*", "int into_array"]
    parameters += [f"int {name}{j}" for j in range(jobs) for name in _FIELDS]
    return (
        f"constexpr int THREADS = {_THREADS}, TILE_BYTES = {_TILE_BYTES};\n"
        f"struct Job {{ char* array; int {', '.join(_FIELDS)}; }};\n"
        + files(__package__).joinpath("cuda_copies.h").read_text(encoding="utf-8")
        + 'extern "C" __global__ void __launch_bounds__(THREADS, 5)\n'
        + f"kiln_copies({', '.join(parameters)}) {{\n"
        + f"Job job;\n{choice(0, jobs)}copy(job, into_array);\n}}\n"
    )
