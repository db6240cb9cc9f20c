"""Rules that move repetition down to the convolution or the attention that can do without it."""

from __future__ import annotations

import math
from operator import mul
from typing import NamedTuple

from mlx_kiln.ir import Builder, Node, Shape
from mlx_kiln.ir.ops.movement import permuted, regroupings
from mlx_kiln.ir.types import ceil_div, with_size
from mlx_kiln.passes.matching.patterns import Either, Op, Value
from mlx_kiln.passes.matching.rewriter import Rewriter, rule
from mlx_kiln.passes.normalising.simplify import ELEMENTWISE

X = Value("x")
_HEADS = 2


@rule(Op("reshape", Op("upsample", X, name="upsample")))
def sink_upsample(build: Rewriter, node: Node, upsample: Node, x: Node) -> Node | None:
    """Brings an upsample nearer to the convolution that can absorb it."""
    factors = [1] * node.rank
    for source, result in regroupings(upsample.shape, node.shape) if node.size else ():
        *outer, inner = permuted(upsample.attrs["factors"], source)
        if math.prod(outer) > 1 or node.shape[result[-1]] % inner:
            return None
        factors[result[-1]] = inner
    if not node.size:
        return None
    small = [size // factor for size, factor in zip(node.shape, factors, strict=True)]
    return build.rebuild(upsample, [build.reshape(x, small)], factors=tuple(factors))


@rule(Op("transpose", Op("upsample", X, name="upsample")))
def sink_upsample_below_shuffle(
    build: Rewriter, node: Node, upsample: Node, x: Node
) -> Node | None:
    """A shuffle of frames may lie between an upsample and the layer that can absorb it."""
    if [each.op for each in build.consumers] != ["conv"]:
        return None
    factors = permuted(upsample.attrs["factors"], node.attrs["perm"])
    return build.rebuild(upsample, [build.rebuild(node, [x])], factors=factors)


@rule(Op("concat"))
def sink_upsample_below_concat(build: Rewriter, node: Node) -> Node | None:
    if any(part.op != "upsample" for part in node.inputs):
        return None
    by_part = [part.attrs["factors"] for part in node.inputs]
    common = tuple(math.gcd(*factors) for factors in zip(*by_part, strict=True))
    if max(common) == 1:
        return None
    build.absorb(*node.inputs)
    parts = [
        build.rebuild(part, factors=tuple(a // b for a, b in zip(own, common, strict=True)))
        for part, own in zip(node.inputs, by_part, strict=True)
    ]
    return build.emit("upsample", build.rebuild(node, parts), factors=common)


@rule(Op(ELEMENTWISE))
def sink_upsample_below_elementwise(build: Rewriter, node: Node) -> Node | None:
    """Sink an upsample below an op whose other operands do not vary along the upsampled axes."""
    upsample = next((x for x in node.inputs if x.op == "upsample" and x.shape == node.shape), None)
    if upsample is None:
        return None
    operands = []
    for x in node.inputs:
        along = zip(reversed(x.shape), reversed(upsample.attrs["factors"]), strict=False)
        if x.op == "upsample" and x.attrs == upsample.attrs and x.shape == node.shape:
            operands.append(x.inputs[0])
        elif all(1 in pair for pair in along):
            operands.append(x)
        else:
            return None
    return build.rebuild(upsample, [build.rebuild(node, operands)])


class _Repeats(NamedTuple):
    """A value as `upsample(small, factors)`, less some of the copies of its first elements."""

    small: Node
    factors: Shape
    starts: Shape


@rule(Op("conv", Op("pad", name="padded"), Op("constant")))
def sink_upsample_below_edges(build: Rewriter, node: Node, padded: Node) -> Node | None:
    """Repeating the edge of an upsampled image is one more repeat of the small image's."""
    if padded.attrs["mode"] != "edge" or not padded.size:
        return None
    small, factors, starts = _as_repeats(build, padded.inputs[0])
    if max(factors) == 1:
        return None
    gaps = [low - start for low, start in zip(padded.attrs["low"], starts, strict=True)]
    low, high = (tuple(map(ceil_div, ends, factors)) for ends in (gaps, padded.attrs["high"]))
    x = build.emit("upsample", build.rebuild(padded, [small], low=low, high=high), factors=factors)
    for axis, size in enumerate(padded.shape):
        x = build.slice(x, axis, low[axis] * factors[axis] - gaps[axis], size)
    return build.rebuild(node, [x, node.inputs[1]])


def _as_repeats(build: Builder, x: Node) -> _Repeats:
    ones, zeros = (1,) * x.rank, (0,) * x.rank
    if x.op == "upsample":
        small, *inner = _as_repeats(build, x.inputs[0])
        return _Repeats(small, *(tuple(map(mul, each, x.attrs["factors"])) for each in inner))
    if x.op == "slice" and x.attrs["step"] == 1:
        (small, factors, starts), axis = _as_repeats(build, x.inputs[0]), x.attrs["axis"]
        start = starts[axis] + x.attrs["start"]
        if start < factors[axis] and start + x.shape[axis] == small.shape[axis] * factors[axis]:
            return _Repeats(small, factors, with_size(starts, axis, start))
    if x.op == "concat" and len(x.inputs) == 2 and x.inputs[1].op == "upsample":
        # A causal decoder repeats every frame but the first.
        (first, rest), axis = x.inputs, x.attrs["axis"]
        factors = rest.attrs["factors"]
        if first.shape[axis] == 1 and with_size(factors, axis, 1) == ones:
            small = build.rebuild(x, [first, rest.inputs[0]])
            return _Repeats(small, factors, with_size(zeros, axis, factors[axis] - 1))
    return _Repeats(x, ones, zeros)


_LAYER = Op("conv", Op("upsample", X, name="upsample"), Op("constant"), name="conv")
_BIASED = Op("add", _LAYER, Op("constant", name="bias"), name="biased")


@rule(Op(("add", "mul"), Value("other"), Either(_LAYER, _BIASED)))
def sink_upsample_below_one_tap(
    build: Rewriter, node: Node, other: Node, conv: Node, upsample: Node, x: Node, **rest: Node
) -> Node | None:
    """A layer that reads one position gives the same result for each of its copies.

    It pays where they meet a tensor of full size, whose kernel can gather them.
    """
    weight, layer = conv.inputs[1], rest.get("biased", conv)
    geometry = (*weight.shape[1:-1], *conv.attrs["strides"], upsample.attrs["factors"][-1])
    if max(geometry) > 1 or any((*conv.attrs["low"], *conv.attrs["high"])):
        return None
    is_shared = build.is_shared(conv) or build.is_shared(layer)
    if other.is_constant or other.shape != conv.shape or is_shared or build.settings.is_exact:
        return None
    copies = build.rebuild(upsample, [build.rebuild(conv, [x, weight])])
    return build.rebuild(
        node, [other, build.rebuild(layer, [copies, rest["bias"]]) if rest else copies]
    )


def _distinct_heads(build: Builder, x: Node) -> Node:
    if x.op == "transpose":
        copies, perm = x.inputs[0], x.attrs["perm"]
    else:
        copies, perm = x, tuple(range(x.rank))
    if copies.op not in ("upsample", "broadcast"):
        return x
    few = build.transpose(build.with_rank(copies.inputs[0], x.rank), perm)
    return few if with_size(few.shape, _HEADS, x.shape[_HEADS]) == x.shape else x


@rule(Op("attention"))
def share_heads(build: Rewriter, node: Node) -> Node | None:
    """Keys and values need not be repeated for each query head of a group."""
    q, k, v, *mask = node.inputs
    few_k, few_v = (_distinct_heads(build, x) for x in (k, v))
    if not few_k.shape[_HEADS] == few_v.shape[_HEADS] < k.shape[_HEADS]:
        return None
    build.absorb(k, v)
    return build.emit("attention", q, few_k, few_v, *mask, **node.attrs)


SINKING_UPSAMPLES = (
    sink_upsample,
    sink_upsample_below_shuffle,
    sink_upsample_below_concat,
    sink_upsample_below_edges,
    sink_upsample_below_elementwise,
    sink_upsample_below_one_tap,
    share_heads,
)
