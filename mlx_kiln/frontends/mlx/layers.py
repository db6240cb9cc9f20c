"""Products, convolutions, and the `mx.fast` primitives, which only a GPU's trace holds whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_kiln.frontends.building.basics import concat, flip, part, stack
from mlx_kiln.frontends.building.convolutions import convolve_transposed
from mlx_kiln.frontends.building.windows import Slide
from mlx_kiln.frontends.mlx.dialect import Primitive, converter
from mlx_kiln.frontends.mlx.gradients import (
    gradient_by_convolution,
    gradient_by_patches,
    is_weight_gradient,
)
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.bands import Band
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.ops.attention import SWAP_HEADS_AND_TOKENS
from mlx_kiln.ir.types import require

_MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")


@converter("Matmul")
def matmul(b: Builder, p: Primitive) -> Node:
    return gradient_by_patches(b, *p.operands) or b.emit("matmul", *p.operands)


@converter("AddMM")
def add_product(b: Builder, p: Primitive, alpha: float, beta: float) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        return x if factor == 1 else b.emit("mul", x, b.scalar(factor, x))

    x, y, added = p.operands
    product = scaled(b.emit("matmul", x, y), alpha)
    return b.emit("add", product, scaled(added, beta)) if beta else product


@converter("QuantizedMatmul")
def quantised_product(
    b: Builder, p: Primitive, group_size: int, bits: int, mode: int, transpose: bool
) -> Node:
    layout = {"bits": bits, "group_size": group_size, "mode": _MODES[mode]}
    return b.emit("quantised_matmul", *p.operands, **layout, transpose=transpose)


@converter("Quantize")
def dequantise(
    b: Builder, p: Primitive, group_size: int, bits: int, mode: int, expands: bool
) -> Node | None:
    layout = {"bits": bits, "group_size": group_size, "mode": _MODES[mode]}
    return b.emit("dequantise", *p.operands, **layout, dtype=p.dtype) if expands else None


@converter("Convolution")
def convolution(
    b: Builder,
    p: Primitive,
    strides: Shape,
    low: Shape,
    high: Shape,
    dilations: Shape,
    spacings: Shape,
    groups: int,
    flips: bool,
) -> Node | None:
    """With `spacings`, zeros lie between the input's elements, so it is a transposed one."""
    x, weight = p.operands
    is_transposed = max(spacings) > 1
    if not flips and is_weight_gradient(weight, p.shape):
        geometry = strides, low, dilations, spacings
        if gradient := gradient_by_convolution(b, x, weight, p.shape[1:-1], *geometry, groups):
            return gradient
    for axis in range(1, weight.rank - 1) if flips != is_transposed else ():
        weight = flip(b, weight, axis)
    if not is_transposed:
        window = {"strides": strides, "dilations": dilations, "low": low, "high": high}
        return b.emit("conv", x, weight, **window, groups=groups, dtype=p.dtype)
    reach = (np.array(weight.shape[1:-1]) - 1) * dilations
    before, after = reach - low, reach - high
    if max(strides) > 1 or before.min() < 0:
        return None
    split = b.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    by_input = b.move_axis(split, -1, 1)
    along = x.shape[1:-1], weight.shape[1:-1], spacings, dilations, before.tolist(), after.tolist()
    path = [Slide(*each) for each in zip(*along, strict=True)]
    sizes = [(s.size - 1) * s.stride + s.span - s.low - s.high for s in path]
    by_input = b.reshape(by_input, (x.shape[-1], *by_input.shape[2:]))
    return convolve_transposed(b, x, by_input, path, sizes, groups)


def _per_channel(b: Builder, x: Node, vector: Node) -> Node:
    """A norm without an affine is given scalars."""
    return vector if vector.rank else b.emit("broadcast", vector, shape=x.shape[-1:])


@converter("RMSNorm")
def rms_norm(b: Builder, p: Primitive, eps: float) -> Node:
    x, scale = p.operands
    return b.emit("rms_norm", x, _per_channel(b, x, scale), eps=eps)


@converter("LayerNorm")
def layer_norm(b: Builder, p: Primitive, eps: float) -> Node:
    x, *affine = p.operands
    return b.emit("layer_norm", x, *(_per_channel(b, x, vector) for vector in affine), eps=eps)


def _norm_gradients(b: Builder, norm: str, operands: Sequence[Node], eps: float) -> list[Node]:
    """For the operand and each part of the affine. MLX gives zeros for a part that is a scalar."""
    x, *affine, dy = operands
    gradient = partial(b.emit, "norm_gradient", dy, x, _per_channel(b, x, affine[0]))
    attrs = {"norm": norm, "eps": eps, "groups": 1}
    return [gradient(wrt="x", **attrs)] + [
        b.cast(gradient(wrt=wrt, **attrs), vector.dtype) if vector.rank else b.scalar(0, vector)
        for wrt, vector in zip(("scale", "shift"), affine, strict=False)
    ]


@converter("RMSNormVJP")
def rms_norm_gradients(b: Builder, p: Primitive, eps: float) -> list[Node]:
    return _norm_gradients(b, "rms_norm", p.operands, eps)


@converter("LayerNormVJP")
def layer_norm_gradients(b: Builder, p: Primitive, eps: float) -> list[Node]:
    return _norm_gradients(b, "layer_norm", p.operands, eps)


@converter("RoPE")
def rotary(
    b: Builder, p: Primitive, width: int, in_pairs: bool, base: float, scale: float, forward: bool
) -> Node:
    """Of [batch, ..., tokens, size]. The offset is one number, or one for each of the batch."""
    x, offset, *periods = p.operands
    half, last = width // 2, x.rank - 1
    check_table(offset.size, x.shape[-2], half)
    rates = b.constant(np.exp(-np.arange(half) * math.log(base or 1) / half), DType.f32)
    if periods:
        rates = b.emit("div", b.scalar(1, rates), b.cast(periods[0], DType.f32))
    first = b.reshape(b.cast(offset, DType.f32), (offset.size, *(1,) * last))
    places = b.emit("add", first, b.constant(np.arange(x.shape[-2])[:, None], DType.f32))
    places = b.emit("mul", places, b.scalar(scale if forward else -scale, places))
    cos, sin = (b.emit(op, b.emit("mul", places, rates)) for op in ("cos", "sin"))
    starts, step = ((0, 1), 2) if in_pairs else ((0, half), 1)
    re, im = (b.cast(part(b, x, last, start, half, step), DType.f32) for start in starts)
    turned = [
        b.cast(b.emit("sub", b.emit("mul", re, cos), b.emit("mul", im, sin)), p.dtype),
        b.cast(b.emit("add", b.emit("mul", re, sin), b.emit("mul", im, cos)), p.dtype),
    ]
    if in_pairs:
        turned = [b.reshape(stack(b, turned, x.rank), (*x.shape[:-1], width))]
    return concat(b, [*turned, part(b, x, last, width, x.shape[-1] - width)], last)


@converter("ScaledDotProductAttention")
def attention(
    b: Builder, p: Primitive, scale: float, is_causal: bool, has_sinks: bool, *later: int
) -> list[Node] | None:
    """`later` is the window, in an MLX that has one, and then flags. A sink is not supported."""
    if has_sinks:
        return None
    q, k, v = (b.transpose(x, SWAP_HEADS_AND_TOKENS) for x in p.operands[:3])
    masks = [b.with_rank(mask, 4) for mask in p.operands[3:]]
    require(len(masks) < 2, "it has too many operands")
    window = max(0, later[0]) if len(later) > 1 else 0
    band = Band(q.shape[1], k.shape[1], bool(is_causal), window)
    attrs = {"scale": scale, "scores": q.dtype, "masked_rows": "nan"}
    if not masks and band.queries <= band.keys:
        attrs |= band.attrs
    elif is_causal or window:
        check_table(band.queries, band.keys)
        masks.append(b.constant(band.seen()[None, None], DType.bool))
    added = [mask for mask in masks if mask.dtype is not DType.bool]
    for seen_keys in (mask for mask in masks if mask.dtype is DType.bool):
        kept = added[0] if added else b.scalar(0, q)
        added = [b.emit("where", seen_keys, kept, b.scalar(mx.finfo(kept.dtype.mlx).min, kept))]
    out = b.emit("attention", q, k, v, *added, **attrs)
    # Inside a gradient it also gives a log-sum-exp, which no primitive that we import reads.
    unread = [b.full((), 0, DType.f32)] if len(later) > 2 and later[1] else []
    return [b.transpose(out, SWAP_HEADS_AND_TOKENS), *unread]
