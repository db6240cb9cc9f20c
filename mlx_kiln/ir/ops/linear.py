"""Matrix products and convolutions."""

from __future__ import annotations

import math

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.rows import Part, Rows, aligned_rows, under_windows
from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import DType, Shape, TensorType, require, with_size


def window_counts(sizes: Shape, window: Shape, strides: Shape, dilations: Shape) -> Shape:
    """How many positions a sliding window takes along each axis."""
    ranks = {len(sizes), len(window), len(strides), len(dilations)}
    require(len(ranks) == 1, "the window, strides or dilations do not have the input's rank")
    require(all(n > 0 for n in (*window, *strides, *dilations)), "a window attribute is below 1")
    counts = tuple(
        (size - (taps - 1) * gap - 1) // stride + 1
        for size, taps, stride, gap in zip(sizes, window, strides, dilations, strict=True)
    )
    require(all(n > 0 for n in counts), f"a window of {list(window)} exceeds {list(sizes)}")
    return counts


def _matmul_type(x: TensorType, y: TensorType, bias: TensorType | None = None) -> TensorType:
    fits = min(len(x.shape), len(y.shape)) >= 2 and x.shape[-1] == y.shape[-2]
    require(fits and x.dtype is y.dtype, f"cannot multiply {x} by {y}")
    result = TensorType(
        x.dtype, (*broadcast_shape(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    )
    require(bias in (None, TensorType(x.dtype, y.shape[-1:])), f"{bias} is no bias for {result}")
    return result


def _matmul_part(node: Node, rows: Rows) -> Part:
    is_batch = rows.axis < node.rank - 2
    return Part(aligned_rows(node, rows, range(2 if is_batch else 1)))


@op(
    "matmul",
    _matmul_type,
    part=_matmul_part,
    costly=True,
    multiplies=lambda node: node.size * node.inputs[0].shape[-1],
)
def matmul(x: mx.array, y: mx.array, bias: mx.array | None = None) -> mx.array:
    if mx.issubdtype(x.dtype, mx.floating):
        return x @ y if bias is None else mx.addmm(bias, x, y)
    product = (x[..., None] * y[..., None, :, :]).sum(-2).astype(x.dtype)  # MLX's is float-only
    return product if bias is None else product + bias


@op("byte_matmul", lambda x, y: TensorType(DType.i32, _matmul_type(x, y).shape))
def byte_matmul(x: mx.array, y: mx.array) -> mx.array:
    """The exact product of integers that lie within 255 of zero."""
    x, y = x.astype(mx.float32), y.astype(mx.float32)
    run = 256  # float32 holds the sum of this many such products exactly
    parts = [
        (x[..., start : start + run] @ y[..., start : start + run, :]).astype(mx.int32)
        for start in range(0, max(x.shape[-1], 1), run)
    ]
    return sum(parts[1:], parts[0])


def _conv_type(
    x: TensorType,
    weight: TensorType,
    *,
    strides: Shape,
    dilations: Shape,
    low: Shape,
    high: Shape,
    groups: int,
    dtype: DType,
) -> TensorType:
    fits = (
        x.dtype.is_float
        and len(x.shape) == len(weight.shape) == len(low) + 2 == len(high) + 2
        and x.shape[-1] == weight.shape[-1] * groups
        and groups > 0
        and weight.shape[0] % groups == 0
    )
    require(fits, f"cannot convolve {x} with {weight} in {groups} group(s), both channels-last")
    require(all(n >= 0 for n in (*low, *high)), "the padding is negative")
    padded = tuple(map(sum, zip(x.shape[1:-1], low, high, strict=True)))
    counts = window_counts(padded, weight.shape[1:-1], strides, dilations)
    return TensorType(dtype, (x.shape[0], *counts, weight.shape[0]))


def _conv_part(node: Node, rows: Rows) -> Part | None:
    if rows.axis == 0:
        return Part({0: rows})
    (x, weight), axis = node.inputs, rows.axis - 1
    size, taps = x.shape[rows.axis], weight.shape[rows.axis]
    reach = (taps - 1) * node.attrs["dilations"][axis]
    if max(node.attrs["low"][axis], node.attrs["high"][axis]) > reach:
        return None  # some windows hold only padding
    start, stop = (row - node.attrs["low"][axis] for row in under_windows(node, rows, taps))
    pads = {"low": max(0, -start), "high": max(0, stop - size)}
    changes = {side: with_size(node.attrs[side], axis, width) for side, width in pads.items()}
    return Part({0: Rows(rows.axis, max(0, start), min(size, stop))}, changes)


@op(
    "conv",
    _conv_type,
    part=_conv_part,
    side_operands=True,
    costly=True,
    multiplies=lambda node: node.size * math.prod(node.inputs[1].shape[1:]),
)
def conv(
    x: mx.array,
    weight: mx.array,
    *,
    strides: Shape,
    dilations: Shape,
    low: Shape,
    high: Shape,
    groups: int,
    dtype: DType,
) -> mx.array:
    """Channels-last convolution over 0 to 3 spatial axes; with none, it is a linear layer.

    `dtype`, the type of the result, may be wider than the operands.
    """
    x, weight = x.astype(dtype.mlx), weight.astype(dtype.mlx)
    if x.ndim == 2:
        return x @ weight.T

    def convolve(x: mx.array, weight: mx.array, groups: int) -> mx.array:
        return mx.conv_general(x, weight, strides, (low, high), dilations, groups=groups)

    if groups == 1 or x.ndim < 5:
        return convolve(x, weight, groups)
    pairs = zip(mx.split(x, groups, -1), mx.split(weight, groups), strict=True)  # MLX has no 3-D
    return mx.concatenate([convolve(*pair, 1) for pair in pairs], -1)
