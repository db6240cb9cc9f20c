"""Normalisations. Their statistics are float32 and centred, whatever the operand's type."""

from __future__ import annotations

import math

import mlx.core as mx

from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.table import Kind, op
from mlx_kiln.ir.types import TensorType, require


def _norm_type(x: TensorType, *affine: TensorType, eps: float, groups: int = 1) -> TensorType:
    require(x.dtype.is_float and x.shape, f"cannot normalise {x}")
    channels = x.shape[-1]
    require(groups > 0 and channels % groups == 0, f"{channels} channels in {groups} groups")
    for vector in affine:
        require(vector.shape == (channels,), f"{vector} does not cover {channels} channels")
    return x


def _standardised(x: mx.array, axes: tuple[int, ...], eps: float) -> mx.array:
    def mean(values: mx.array) -> mx.array:
        return values.mean(axes, keepdims=True)

    centred = x - mean(x)
    centred = centred - mean(centred)  # takes out the rounding error of a large first mean
    return centred * mx.rsqrt(mean(mx.square(centred)) + eps)


@op("group_norm", _norm_type, Kind.ANCHOR)
def group_norm(
    x: mx.array, scale: mx.array, shift: mx.array, *, groups: int, eps: float
) -> mx.array:
    """Channels-last, with any number of spatial axes."""
    by_group = (x.shape[0], math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    normal = _standardised(widened(x).reshape(by_group), (1, 3), eps).reshape(x.shape)
    return (normal * scale + shift).astype(x.dtype)


@op("layer_norm", _norm_type, Kind.ANCHOR)
def layer_norm(x: mx.array, scale: mx.array, shift: mx.array, *, eps: float) -> mx.array:
    """Over the last axis."""
    return (_standardised(widened(x), (-1,), eps) * scale + shift).astype(x.dtype)


@op("rms_norm", _norm_type, Kind.ANCHOR)
def rms_norm(x: mx.array, scale: mx.array, *, eps: float) -> mx.array:
    """Over the last axis."""
    wide = widened(x)
    return (wide * mx.rsqrt(mx.square(wide).mean(-1, keepdims=True) + eps) * scale).astype(x.dtype)


@op("l2_norm", _norm_type, Kind.ANCHOR)
def l2_norm(x: mx.array, scale: mx.array, *, eps: float) -> mx.array:
    """Divide by the length along the last axis, or by `eps` if that is larger."""
    wide = widened(x)
    length = mx.sqrt(mx.square(wide).sum(-1, keepdims=True))
    return (wide / mx.maximum(length, eps) * scale).astype(x.dtype)


@op("softmax", lambda x: _norm_type(x, eps=0), Kind.ANCHOR)
def softmax(x: mx.array) -> mx.array:
    """Over the last axis."""
    return mx.softmax(x, axis=-1, precise=True)
