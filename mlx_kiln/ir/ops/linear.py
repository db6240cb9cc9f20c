"""Matrix products and convolutions."""

from __future__ import annotations

import math

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.settings import Settings
from mlx_kiln.ir.table import Kind, op
from mlx_kiln.ir.types import DType, Shape, TensorType, require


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


@op("matmul", _matmul_type)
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


@op("conv", _conv_type, Kind.ANCHOR)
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


def multiplies(node: Node) -> int:
    """Those of a `conv` or a `matmul`, done directly."""
    x, weight = node.inputs[:2]
    return node.size * (math.prod(weight.shape[1:]) if node.op == "conv" else x.shape[-1])


def reaches_winograd(node: Node, settings: Settings) -> bool:
    """Whether MLX on Metal runs a `conv` by Winograd's F(6x6, 3x3); a 3-D one, by planes."""
    sizes = winograd_sizes(node, settings)
    return bool(sizes) and all(size >= settings.threshold(name) for name, size in sizes.items())


def winograd_sizes(node: Node, settings: Settings) -> dict[str, int]:
    """What must reach each threshold; nothing, if the `conv` has the wrong form at any size."""
    x, weight = node.inputs
    channels, outputs = x.shape[-1] * math.prod(weight.shape[1:-3]), weight.shape[0]
    has_form = (
        settings.machine.stock_conv == "winograd"
        and x.rank in (4, 5)
        and weight.shape[-3:-1] == (3, 3)
        and {*node.attrs["strides"], *node.attrs["dilations"], node.attrs["groups"]} == {1}
        and channels % 32 == outputs % 32 == 0
    )
    if not (has_form and channels):
        return {}
    return {
        "conv.winograd_channels": channels + outputs,
        "conv.winograd_positions": math.prod((*node.shape[:-3], *x.shape[-3:-1])),
    }
