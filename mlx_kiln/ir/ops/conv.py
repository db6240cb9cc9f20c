"""The convolution. Its meaning is the one place that calls MLX's, and keeps that off bad routes."""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

import mlx.core as mx

from mlx_kiln.ir.constant import copied
from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.rows import Part, Rows, under_windows
from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import DType, Shape, TensorType, ceil_div, require, with_size

WINOGRAD_CHANNELS, WINOGRAD_POSITIONS = 256, 4096
"""From here, in input and output channels together and in input positions, Metal takes Winograd."""

WINDOW_ATTRS = ("strides", "dilations", "low", "high")
"""A convolution's attributes that have a number for each spatial axis."""
CUDNN_BYTES = 3 * 2**29
"""Of a float32 convolution's operand and result together, which cuDNN copies to channels-first."""
_CUDNN_ALIGNMENT = 16
FFT_CHANNELS = 32
"""With fewer in a group, cuDNN was not seen to choose an FFT."""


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


def is_dense(conv: Node) -> bool:
    """Whether it has no stride, no dilation and one group."""
    return {*conv.attrs["strides"], *conv.attrs["dilations"], conv.attrs["groups"]} == {1}


def is_one_tap(conv: Node) -> bool:
    """Whether each result reads one position, which is never padding."""
    padding = (*conv.attrs["low"], *conv.attrs["high"])
    return max(conv.inputs[1].shape[1:-1], default=1) == 1 and not any(padding)


def is_pointwise(weight: Shape, strides: Shape, padding: Shape, groups: int) -> bool:
    """Whether a convolution is a linear layer at each position."""
    return {*weight[1:-1], *strides, groups} == {1} and not any(padding)


def has_winograd_form(weight: Shape, steps: Shape, groups: int) -> bool:
    """Whether Metal takes Winograd's route for large planes. `steps` are strides and dilations."""
    is_3x3 = len(weight) in (4, 5) and weight[-3:-1] == (3, 3)
    is_aligned = weight[0] % 32 == weight[-1] % 32 == 0 < weight[-1]
    return is_3x3 and is_aligned and {*steps, groups} == {1}


def reaches_winograd(x: Shape, weight: Shape, steps: Shape, low: Shape, groups: int) -> bool:
    """Whether Metal takes that route for a convolution, or for its gradient."""
    is_planar = len(x) == 4 or (len(x) == 5 and low[0] in (0, weight[1] - 1))
    is_large = (
        weight[0] + weight[-1] >= WINOGRAD_CHANNELS and math.prod(x[:-1]) >= WINOGRAD_POSITIONS
    )
    return is_planar and is_large and has_winograd_form(weight, steps, groups)


def gpu_in_use() -> str | None:
    """Whose routes a stock op would take now: "metal", "cuda", or None on the CPU."""
    if mx.default_device() != mx.gpu:
        return None
    return "metal" if mx.metal.is_available() else "cuda"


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
    if is_pointwise(weight.shape, strides, (*low, *high), groups):
        return x @ weight.reshape(weight.shape[0], weight.shape[-1]).T
    padding = tuple(map(min, low, high))
    if low != high:  # Metal's routes are told only the low padding
        rest = [
            (before - n, after - n) for before, after, n in zip(low, high, padding, strict=True)
        ]
        x = mx.pad(x, [(0, 0), *rest, (0, 0)])
    window = _Window(strides, dilations, padding)
    gpu = gpu_in_use()
    if gpu == "cuda" and dtype is DType.f32:
        return _in_float32_on_cuda(x, weight, window, groups)
    if gpu == "metal" and reaches_winograd(
        x.shape, weight.shape, strides + dilations, padding, groups
    ):
        x, weight = widened(x), widened(weight)  # in half, it overflows and is off by up to 14%
    return _in_mlx(x, weight, window, groups).astype(dtype.mlx)


def may_be_misaligned(shape: Shape, itemsize: int) -> bool:
    """Whether a slice of this shape may be a view that starts at an address which cuDNN refuses."""
    outermost = next((axis for axis, size in enumerate(shape) if size > 1), 0)
    return bool(itemsize * math.prod(shape[outermost + 1 :]) % _CUDNN_ALIGNMENT)


class _Window(NamedTuple):
    strides: Shape
    dilations: Shape
    padding: Shape


def _in_mlx(x: mx.array, weight: mx.array, window: _Window, groups: int) -> mx.array:
    def run(x: mx.array, weight: mx.array, groups: int) -> mx.array:
        strides, dilations, padding = window
        if gpu_in_use() == "cuda":
            x, weight = (
                copied(y) if may_be_misaligned(y.shape, y.itemsize) else y for y in (x, weight)
            )
        return mx.conv_general(x, weight, strides, padding, dilations, groups=groups)

    if groups == 1 or x.ndim < 5:
        return run(x, weight, groups)
    pairs = zip(mx.split(x, groups, -1), mx.split(weight, groups), strict=True)  # MLX has no 3-D
    return mx.concatenate([run(*pair, 1) for pair in pairs], -1)


def _in_float32_on_cuda(x: mx.array, weight: mx.array, window: _Window, groups: int) -> mx.array:
    """Keeps cuDNN's workspace small. MLX holds its size in an int, and crashes past 2 GiB.

    An FFT's is far larger. cuDNN has none for a stride of 2, which is free on an axis of length 1.
    """
    if x.ndim == 5:
        return _by_depth_taps(x, weight, window, groups)
    if max(window.strides) > 1 or (groups > 1 and weight.shape[-1] < FFT_CHANNELS):
        y = _in_mlx(x, weight, window, groups)
    else:
        longer = _Window((2, *window.strides), (1, *window.dilations), (0, *window.padding))
        y = _in_mlx(x[:, None], weight[:, None], longer, groups).squeeze(1)
    if x.nbytes + y.nbytes <= CUDNN_BYTES or y.shape[:2] == (1, 1):
        return y
    if x.shape[0] > 1:  # `y` is lazy, and gave only its size
        axis, halves = 0, [x[: x.shape[0] // 2], x[x.shape[0] // 2 :]]
    else:
        (stride, gap, padding), half = (along[0] for along in window), y.shape[1] // 2
        x = mx.pad(x, [(0, 0), (padding, padding), *[(0, 0)] * (x.ndim - 2)])
        first = x[:, : (half - 1) * stride + (weight.shape[1] - 1) * gap + 1]
        axis, halves = 1, [first, x[:, half * stride :]]
        window = window._replace(padding=(0, *window.padding[1:]))
    return mx.concatenate(
        [_in_float32_on_cuda(part, weight, window, groups) for part in halves], axis
    )


def _by_depth_taps(x: mx.array, weight: mx.array, window: _Window, groups: int) -> mx.array:
    stride, gap, padding = (along[0] for along in window)
    planar = _Window(*(along[1:] for along in window))
    x = mx.pad(x, [(0, 0), (padding, padding), *[(0, 0)] * 3]) if padding else x
    span = x.shape[1] - (weight.shape[1] - 1) * gap
    planes = (x[:, tap * gap : tap * gap + span : stride] for tap in range(weight.shape[1]))
    sums = (
        _in_float32_on_cuda(p.flatten(0, 1), weight[:, tap], planar, groups)
        for tap, p in enumerate(planes)
    )
    return mx.unflatten(reduce(mx.add, sums), 0, (x.shape[0], ceil_div(span, stride)))
