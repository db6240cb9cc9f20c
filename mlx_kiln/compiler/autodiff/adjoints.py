"""The gradients of the ops that have kernels of their own in both directions.

Every other op's gradient is MLX's, of its meaning.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from mlx_kiln.frontends.building.basics import (
    along,
    apply,
    broadcast,
    combine,
    part,
    scaled,
    where,
    widen,
)
from mlx_kiln.frontends.building.convolutions import input_gradient
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.taps import resampled, taps_of

Adjoint = Callable[[Builder, Node, Node, int], "Node | None"]
"""Takes a node, its cotangent and the index of an operand. None leaves that gradient to MLX."""
_MOST_TAPS = 27
"""Of a pool whose gradient is written out, which takes some ops for each."""


def _convolution(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    (x, weight), attrs = node.inputs, node.attrs
    if node.rank < 3 or node.dtype is DType.f64:
        return None
    dy = build.cast(dy, x.dtype)
    geometry = {name: attrs[name] for name in ("strides", "dilations", "low", "groups")}
    if index == 0:
        return input_gradient(build, dy, weight, x.shape[1:-1], **geometry)
    window = weight.shape[1:-1]
    return build.emit("weight_gradient", x, dy, window=window, dtype=weight.dtype, **geometry)


def _norm(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    x, scale = node.inputs[:2]
    if node.dtype is DType.f64:
        return None
    attrs = {"groups": 1, **node.attrs, "wrt": ("x", "scale", "shift")[index]}
    return build.emit("norm_gradient", dy, x, scale, norm=node.op, **attrs)


def _resize(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    if (by_axis := taps_of(node)) is None:
        return None
    return resampled(build, dy, {axis: taps.transposed() for axis, taps in by_axis.items()})


def _upsample(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    """A sum over blocks, which a convolution before it takes in."""
    factors = node.attrs["factors"]
    channels = next((x for x in (node.rank - 1, 1) if node.rank > 2 and factors[x] == 1), None)
    if channels is None or factors[0] > 1:
        return _resize(build, node, dy, index)
    block = tuple(n for axis, n in enumerate(factors) if axis not in (0, channels))
    window = {"window": block, "strides": block, "dilations": (1,) * len(block)}
    pooled = build.emit("pool", build.move_axis(dy, channels, -1), how="sum", **window)
    return build.move_axis(pooled, -1, channels)


def _interleave(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    """Return the cotangent's phases, if they line up, as they do where a stride is its window."""
    (x,), shifts = node.inputs, node.attrs["shifts"]
    if any(map(any, shifts)) or x.size != node.size:
        return None
    return build.blocks_as_channels(dy, x.shape[1:-1], tuple(map(len, shifts)))


def _pool(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    """Each pixel gathers the cotangents of its windows; for a maximum, of those that it won."""
    (x,), window, strides = node.inputs, node.attrs["window"], node.attrs["strides"]
    how, count = node.attrs["how"], math.prod(window)
    if count > _MOST_TAPS or max(node.attrs["dilations"]) > 1 or node.dtype is DType.f64:
        return None
    winner, terms = _first_maxima(build, node) if how == "max" else None, []
    for lags in itertools.product(*map(range, itertools.repeat(0), window, strides)):
        spread = partial(_under_pixels, build, shape=x.shape, strides=strides, lags=lags)
        taps = _tap_numbers(build, node, lags)
        counts = (
            apply(build, "equal", taps, spread(winner))
            if winner
            else apply(build, "less", taps, count)
        )
        terms.append(widen(build, where(build, counts, spread(dy), 0)))
    return scaled(build, combine(build, "add", terms), 1 / count if how == "mean" else 1)


def _tap_numbers(build: Builder, pool: Node, lags: Shape) -> Node:
    """Return each pixel's tap in the window `lags` before its block. If it has none, too many."""
    (x,), window, parts = pool.inputs, pool.attrs["window"], []
    for axis, (lag, stride) in enumerate(zip(lags, pool.attrs["strides"], strict=True), 1):
        own = lag + np.arange(x.shape[axis]) % stride
        numbers = np.where(own < window[axis - 1], own * math.prod(window[axis:]), _MOST_TAPS)
        parts.append(along(build, build.constant(numbers, x.dtype), axis, x.rank))
    return combine(build, "add", parts)


def _first_maxima(build: Builder, pool: Node) -> Node:
    """Return the number of the tap at which each window has its maximum first, or its last NaN."""
    (x,), strides = pool.inputs, pool.attrs["strides"]
    for number, tap in enumerate(itertools.product(*map(range, pool.attrs["window"]))):
        values = x
        for axis, (start, stride) in enumerate(zip(tap, strides, strict=True), 1):
            values = part(build, values, axis, start, pool.shape[axis], stride)
        if not number:
            best, winner = values, build.scalar(0, x)
            continue
        wins = build.emit("or", build.emit("less", best, values), build.emit("is_nan", values))
        best, winner = where(build, wins, values, best), where(build, wins, number, winner)
    return broadcast(build, winner, pool.shape)


def _under_pixels(build: Builder, y: Node, shape: Shape, strides: Shape, lags: Shape) -> Node:
    """Return for each pixel the value of a window that starts `lags` before the pixel's block."""
    y = build.emit("upsample", y, factors=(1, *strides, 1)) if max(strides) > 1 else y
    low = (0, *lags, 0)
    y = build.pad(
        y, low, [max(0, n - m - lag) for n, m, lag in zip(shape, y.shape, low, strict=True)]
    )
    for axis, size in enumerate(shape):
        y = part(build, y, axis, 0, size)
    return y


ADJOINTS: dict[str, Adjoint] = {
    "conv": _convolution,
    "interleave": _interleave,
    "pool": _pool,
    "upsample": _upsample,
    **dict.fromkeys(("group_norm", "layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(("resample", "take"), _resize),
}
