"""Normalisations. Each also gives the statistics that PyTorch's backward pass reads."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import along, apply, plus, scaled, widen
from mlx_kiln.frontends.building.norms import (
    inverse_root,
    moments_of,
    norm_by_groups,
    trailing_norm,
)
from mlx_kiln.frontends.pytorch.dialect import Result, converter
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.types import require


def _statistics(b: Builder, x: Node, axes: list[int], eps: float) -> list[Node]:
    mean, variance = moments_of(b, x, axes)
    return [mean, inverse_root(b, variance, eps)]


@converter("native_group_norm")
def group_norm(
    b: Builder,
    out: Result,
    x: Node,
    scale: Node | None,
    shift: Node | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> list[Node]:
    scale, shift = (
        scale or b.full((channels,), 1, x.dtype),
        shift or b.full((channels,), 0, x.dtype),
    )
    by_group = b.reshape(x, (batch * groups, channels // groups * area))
    return [norm_by_groups(b, x, scale, shift, groups, eps), *_statistics(b, by_group, [1], eps)]


@converter("native_layer_norm")
def layer_norm(
    b: Builder,
    out: Result,
    x: Node,
    inner: Shape,
    scale: Node | None,
    shift: Node | None,
    eps: float,
) -> list[Node]:
    axis, affine = x.rank - len(inner), [scale or b.scalar(1, x), shift or b.scalar(0, x)]
    y = trailing_norm(b, "layer_norm", x, affine, axis, eps)
    return [y, *_statistics(b, x, list(range(axis, x.rank)), eps)]


@converter("rms_norm")
def rms_norm(
    b: Builder, out: Result, x: Node, inner: Shape, scale: Node | None, eps: float | None
) -> Node:
    if eps is None:
        eps = 2.0**-52 if x.dtype is DType.f64 else 2.0**-23  # that of the type it computes in
    return trailing_norm(b, "rms_norm", x, [scale or b.scalar(1, x)], x.rank - len(inner), eps)


def _standardised(
    b: Builder, x: Node, scale: Node | None, shift: Node | None, mean: Node, inverse: Node
) -> Node:
    """As one product and one sum for each channel, which fold into a convolution before them."""
    factor = b.emit("mul", b.cast(scale, inverse.dtype), inverse) if scale else inverse
    offset = plus(
        b, b.emit("neg", b.emit("mul", mean, factor)), shift and b.cast(shift, mean.dtype)
    )
    factor, offset = (along(b, vector, 1, x.rank) for vector in (factor, offset))
    return b.emit("add", b.emit("mul", widen(b, x), factor), offset)


@converter("_native_batch_norm_legit_no_training")
def batch_norm(
    b: Builder,
    out: Result,
    x: Node,
    scale: Node | None,
    shift: Node | None,
    mean: Node,
    variance: Node,
    momentum: float,
    eps: float,
) -> list[Node]:
    inverse = inverse_root(b, widen(b, variance), eps)
    unused = b.full((0,), 0, x.dtype)
    return [_standardised(b, x, scale, shift, widen(b, mean), inverse), unused, unused]


@converter("_native_batch_norm_legit.no_stats")
def batch_norm_by_batch(
    b: Builder,
    out: Result,
    x: Node,
    scale: Node | None,
    shift: Node | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Node]:
    """A group norm of the whole batch as one image, with a group for each channel."""
    last, channels = b.channels_last(x), x.shape[1:2]
    image = b.reshape(last, (1, math.prod(last.shape[:-1][:2]), *last.shape[:-1][2:], *channels))
    affine = scale or b.full(channels, 1, x.dtype), shift or b.full(channels, 0, x.dtype)
    y = b.emit("group_norm", image, *affine, groups=x.shape[1], eps=eps)
    if x.dtype is DType.f64:
        statistics = _statistics(b, x, [0, *range(2, x.rank)], eps)
    else:
        ones = b.full(channels, 1, DType.f32)
        factors = b.emit("norm_factors", image, ones, groups=x.shape[1], eps=eps)
        statistics = [b.reshape(b.slice(factors, 0, row, 1), channels) for row in (0, 1)]
    return [b.channels_first(b.reshape(y, last.shape)), *statistics]


@converter("_native_batch_norm_legit_functional")
def batch_norm_in_training(
    b: Builder,
    out: Result,
    x: Node,
    scale: Node | None,
    shift: Node | None,
    old_mean: Node,
    old_variance: Node,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Node]:
    """The new running mean and variance come last."""
    require(training, "it is not in training")
    count = x.size // x.shape[1]
    y, mean, inverse = batch_norm_by_batch(b, out, x, scale, shift, training, momentum, eps)
    variance = apply(b, "sub", apply(b, "div", 1, b.emit("mul", inverse, inverse)), eps)
    unbiased = scaled(b, apply(b, "maximum", variance, 0), count / (count - 1))
    running = (
        b.emit(
            "add",
            scaled(b, widen(b, old), 1 - momentum),
            scaled(b, b.reshape(new, old.shape), momentum),
        )
        for old, new in ((old_mean, mean), (old_variance, unbiased))
    )
    return [y, mean, inverse, *running]
