"""Normalisations. Their statistics are float32 and centred, whatever the operand's type."""

from __future__ import annotations

import math
from typing import Any, Literal

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import length, widened
from mlx_kiln.ir.rows import Part, Rows, same_rows
from mlx_kiln.ir.table import op, temporaries
from mlx_kiln.ir.types import DType, TensorType, require, with_size


def _norm_type(x: TensorType, *affine: TensorType, eps: float, groups: int = 1) -> TensorType:
    require(x.dtype.is_float and x.shape, f"cannot normalise {x}")
    channels = x.shape[-1]
    require(groups > 0 and channels % groups == 0, f"{channels} channels in {groups} groups")
    for vector in affine:
        require(vector.shape == (channels,), f"{vector} does not cover {channels} channels")
    return x


def _norm_traits(count: int) -> dict[str, Any]:
    scratch = temporaries(count, widens=True)
    return {"side_operands": True, "scales_channels": True, "scratch": scratch}


def _standardised(x: mx.array, axes: tuple[int, ...], eps: float) -> mx.array:
    def mean(values: mx.array) -> mx.array:
        return values.mean(axes, keepdims=True)

    centred = x - mean(x)
    centred = centred - mean(centred)  # takes out the rounding error of a large first mean
    return centred * mx.rsqrt(mean(mx.square(centred)) + eps)


def _group_norm_part(node: Node, rows: Rows) -> Part | None:
    """Within an image only its second pass is local, and splitting gathers the statistics."""
    return Part({0: rows}) if node.dtype is not DType.f64 else None


@op("group_norm", _norm_type, part=_group_norm_part, **_norm_traits(5))
def group_norm(
    x: mx.array, scale: mx.array, shift: mx.array, *, groups: int, eps: float
) -> mx.array:
    """Channels-last, with any number of spatial axes."""
    by_group = (x.shape[0], math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    normal = _standardised(widened(x).reshape(by_group), (1, 3), eps).reshape(x.shape)
    return (normal * scale + shift).astype(x.dtype)


@op("layer_norm", _norm_type, part=same_rows, **_norm_traits(6))
def layer_norm(x: mx.array, scale: mx.array, shift: mx.array, *, eps: float) -> mx.array:
    """Over the last axis."""
    return (_standardised(widened(x), (-1,), eps) * scale + shift).astype(x.dtype)


@op("rms_norm", _norm_type, part=same_rows, **_norm_traits(3))
def rms_norm(x: mx.array, scale: mx.array, *, eps: float) -> mx.array:
    """Over the last axis."""
    wide = widened(x)
    return (wide * mx.rsqrt(mx.square(wide).mean(-1, keepdims=True) + eps) * scale).astype(x.dtype)


@op("l2_norm", _norm_type, part=same_rows, **_norm_traits(3))
def l2_norm(x: mx.array, scale: mx.array, *, eps: float) -> mx.array:
    """Divide by the length along the last axis, or by `eps` if that is larger."""
    wide = widened(x)
    span = length(mx.square(wide).sum(-1, keepdims=True))
    return (wide / mx.maximum(span, eps) * scale).astype(x.dtype)


def _row_factors_type(x: TensorType, *, norm: str, eps: float) -> TensorType:
    shape = _norm_type(x, eps=eps).shape
    return TensorType(DType.f32, with_size(shape, len(shape) - 1, 1 + (norm == "layer_norm")))


@op("row_factors", _row_factors_type, part=same_rows, scratch=temporaries(3, widens=True))
def row_factors(
    x: mx.array, *, norm: Literal["layer_norm", "rms_norm", "l2_norm"], eps: float
) -> mx.array:
    """What a norm over the last axis multiplies each row by; for a layer norm, then its mean."""
    wide = widened(x)
    if norm == "l2_norm":
        return 1 / mx.maximum(length(mx.square(wide).sum(-1, keepdims=True)), eps)
    means = [wide.mean(-1, keepdims=True)] * (norm == "layer_norm")
    squares = mx.square(wide - means[0] if means else wide)
    return mx.concatenate([mx.rsqrt(squares.mean(-1, keepdims=True) + eps), *means], -1)


@op("softmax", lambda x: _norm_type(x, eps=0), part=same_rows, scratch=temporaries(0))
def softmax(x: mx.array) -> mx.array:
    """Over the last axis."""
    return mx.softmax(x, axis=-1, precise=True)
