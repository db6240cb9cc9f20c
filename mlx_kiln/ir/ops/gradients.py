"""The ops that only a backward pass has."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import mlx.core as mx

from mlx_kiln.ir.graph import Graph, Node, ancestors
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.table import OPS, multiplies, op, temporaries, traits
from mlx_kiln.ir.types import DType, Shape, TensorType, ceil_div, require

COTANGENT = "cotangent of "
"""Starts the name of an input that holds the gradient of the loss with respect to a result."""
GRADIENT = "gradient of "
"""Starts the name of an output that holds the gradient of the loss with respect to an input."""
GRADIENT_OPS = ("weight_gradient", "norm_gradient", "norm_sums", "pullback")
_SCORE_COPIES = 6


def is_cotangent(node: Node) -> bool:
    return node.op == "input" and node.attrs["name"].startswith(COTANGENT)


def backward_nodes(graph: Graph) -> set[Node]:
    """Return the cotangents, the gradient ops, and all that depends on them.

    A whole training step takes no cotangent. Its own are what no layer's operand is made from.
    """
    gradients = [x for x in graph.nodes if x.op in GRADIENT_OPS]
    if not (seeds := list(filter(is_cotangent, graph.inputs))):
        forward = set(ancestors(x for node in gradients for x in _forward_operands(node)))
        seeds = [x for x in ancestors(gradients) if x.inputs and x not in forward]
    return set(ancestors([*seeds, *gradients], operands_of=lambda x: graph.users[x]))


def _forward_operands(gradient: Node) -> tuple[Node, ...]:
    if gradient.op == "pullback":
        return gradient.inputs[: len(gradient.attrs["body"].inputs)]
    if gradient.op != "weight_gradient":
        return gradient.inputs[1:]
    x, dy = gradient.inputs  # which trade places for a transposed convolution
    return (dy,) if max(gradient.attrs["strides"]) > 1 and dy in ancestors([x]) else (x,)


def _weight_gradient_type(
    x: TensorType,
    dy: TensorType,
    *,
    window: Shape,
    strides: Shape,
    dilations: Shape,
    low: Shape,
    groups: int,
    dtype: DType,
) -> TensorType:
    ranks = {len(x.shape) - 2, len(dy.shape) - 2, *map(len, (window, strides, dilations, low))}
    fits = len(ranks) == 1 and x.shape[0] == dy.shape[0] and x.size and dy.size
    fits = fits and min(low, default=0) >= 0 and not (x.shape[-1] % groups or dy.shape[-1] % groups)
    require(fits, f"{dy} is not the cotangent of a convolution of {x} in {groups} group(s)")
    return TensorType(dtype, (dy.shape[-1], *window, x.shape[-1] // groups))


def _weight_gradient_scratch(node: Node) -> int:
    """Padded copies of both operands, and one more of `x` if it has phases."""
    x, dy = node.inputs
    lengths = _phase_lengths(dy.shape, *(node.attrs[x] for x in ("window", "strides", "dilations")))
    phases = math.prod(node.attrs["strides"])
    channels = dy.shape[-1] + x.shape[-1] * phases * min(2, phases)
    widening = sum(y.size for y in node.inputs if y.dtype is not node.dtype)
    return node.dtype.itemsize * (x.shape[0] * math.prod(lengths) * channels + widening + node.size)


def _phase_lengths(dy: Shape, window: Shape, strides: Shape, dilations: Shape) -> list[int]:
    along = zip(dy[1:-1], window, strides, dilations, strict=True)
    return [count + ceil_div((taps - 1) * gap + 1, step) - 1 for count, taps, step, gap in along]


@op(
    "weight_gradient",
    _weight_gradient_type,
    costly=True,
    multiplies=lambda node: node.size * math.prod(node.inputs[1].shape[:-1]),
    scratch=_weight_gradient_scratch,
)
def weight_gradient(
    x: mx.array,
    dy: mx.array,
    *,
    window: Shape,
    strides: Shape,
    dilations: Shape,
    low: Shape,
    groups: int,
    dtype: DType,
) -> mx.array:
    """The gradient of a `conv` of `x` for its weight, given its result's cotangent.

    Both are padded to one grid, and flattened. Then each tap reads one phase of `x` from some row
    on, which is a view, so no patch is copied.
    """
    lengths, rank = _phase_lengths(dy.shape, window, strides, dilations), len(window)
    x, dy = x.astype(dtype.mlx), dy.astype(dtype.mlx)
    x = _fitted(x, low, [n * step for n, step in zip(lengths, strides, strict=True)])
    x = x.reshape(x.shape[0], *itertools.chain(*zip(lengths, strides, strict=True)), x.shape[-1])
    x = x.transpose(*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), 2 * rank + 1)
    phases = x.reshape(*strides, -1, groups, x.shape[-1] // groups).swapaxes(-2, -3)
    dy = _fitted(dy, (0,) * rank, lengths).reshape(-1, groups, dy.shape[-1] // groups)
    sums = []
    for tap in itertools.product(*map(range, window)):
        places = [divmod(k * gap, n) for k, gap, n in zip(tap, dilations, strides, strict=True)]
        first = sum(row * math.prod(lengths[axis + 1 :]) for axis, (row, _) in enumerate(places))
        rows = phases[(*(phase for _, phase in places), slice(None), slice(first, None))]
        sums.append(dy[: rows.shape[1]].transpose(1, 2, 0) @ rows)
    return mx.stack(sums, 2).reshape(-1, *window, sums[0].shape[-1])


def _fitted(image: mx.array, low: Shape, sizes: list[int]) -> mx.array:
    """Pad an image with zeros before, and pad or cut it after, to these sizes."""
    along = zip(low, image.shape[1:-1], sizes, strict=True)
    widths = [(before, max(0, size - before - own)) for before, own, size in along]
    padded = mx.pad(image, [(0, 0), *widths, (0, 0)]) if any(map(any, widths)) else image
    return padded[(slice(None), *map(slice, sizes))]


def _norm_gradient_type(
    dy: TensorType, x: TensorType, scale: TensorType, *, wrt: str, **_: object
) -> TensorType:
    fits = dy.shape == x.shape and scale.shape == x.shape[-1:]
    require(fits, f"{dy} is not the cotangent of a norm of {x} with a scale of {scale}")
    return dy if wrt == "x" else TensorType(DType.f32, scale.shape)


@op("norm_gradient", _norm_gradient_type, side_operands=True, scratch=temporaries(12, widens=True))
def norm_gradient(
    dy: mx.array,
    x: mx.array,
    scale: mx.array,
    *,
    norm: Literal["group_norm", "layer_norm", "rms_norm"],
    wrt: Literal["x", "scale", "shift"],
    eps: float,
    groups: int,
) -> mx.array:
    """The gradient of a norm for one of its operands. A pass spells it out for the kernels."""

    def normalised(x: mx.array, scale: mx.array, shift: mx.array) -> mx.array:
        affine = (scale,) if norm == "rms_norm" else (scale, shift)
        sizes = {"groups": groups} if norm == "group_norm" else {}
        result: mx.array = OPS[norm].meaning(x, *affine, eps=eps, **sizes)
        return result

    operands = [widened(x), widened(scale), mx.zeros(scale.shape)]
    _, (dx, dscale, dshift) = mx.vjp(normalised, operands, [widened(dy)])
    return {"x": dx.astype(dy.dtype), "scale": dscale, "shift": dshift}[wrt]


def _norm_sums_type(
    dy: TensorType, x: TensorType, factors: TensorType, scale: TensorType, *, groups: int
) -> TensorType:
    fits = dy.shape == x.shape and factors.shape == (2, x.shape[0], x.shape[-1])
    require(fits and scale.dtype is DType.f32, f"{factors} are not the factors of {x} and {dy}")
    return TensorType(DType.f32, (4, *factors.shape[1:]))


@op(
    "norm_sums",
    _norm_sums_type,
    side_operands=True,
    costly=True,
    scratch=temporaries(2, widens=True),
)
def norm_sums(
    dy: mx.array, x: mx.array, factors: mx.array, scale: mx.array, *, groups: int
) -> mx.array:
    """The first pass of a `group_norm`'s gradient, given its `norm_factors` for a scale of 1.

    For each image and channel: the shift's gradient and the scale's, and then the offset and the
    slope in `dx = dy * gain + (x - centre) * slope + offset`.
    """
    (images, *_, channels), (centre, inverse) = x.shape, factors
    dy, x = (widened(y).reshape(images, -1, channels) for y in (dy, x))
    sums = mx.stack([dy.sum(1), (dy * (x - centre[:, None])).sum(1) * inverse])
    means = (sums * scale).reshape(2, images, groups, -1).mean(-1) / x.shape[1]
    offset, slope = -mx.repeat(means, channels // groups, -1) * inverse
    return mx.concatenate([sums, mx.stack([offset, slope * inverse])])


def _pullback_types(*operands: TensorType, body: Graph, wanted: Shape) -> tuple[TensorType, ...]:
    shapes = [x.shape for x in (*body.inputs, *body.outputs)]
    require([x.shape for x in operands] == shapes, "the operands do not fit the body")
    return tuple(body.inputs[index].type for index in wanted)


def _pullback_scratch(node: Node) -> int:
    """Each value of the body is stored, with its cotangent and some terms of that."""

    def stored_bytes(x: Node) -> int:
        has_scores = x.op == "attention"
        scores = math.prod(x.shape[:3]) * x.inputs[1].shape[1] if has_scores else 0
        return 4 * _SCORE_COPIES * scores + 3 * (x.type.nbytes + traits(x).scratch(x))

    body = node.attrs["body"]
    operands = sum(x.type.wide_bytes for x in body.inputs)
    return int(2 * operands + sum(stored_bytes(x) for x in body.nodes if x.inputs))


@op(
    "pullback",
    _pullback_types,
    side_operands=True,
    costly=True,
    strided=True,
    multiplies=lambda node: 3 * sum(map(multiplies, node.attrs["body"].nodes)),
    scratch=_pullback_scratch,
)
def pullback(*operands: mx.array, body: Graph, wanted: Shape) -> list[mx.array]:
    """The gradients of a graph for its `wanted` inputs, given all inputs and its cotangents."""
    ends = (*body.inputs, *body.outputs)
    arrays = [x.astype(end.dtype.mlx) for x, end in zip(operands, ends, strict=True)]
    inputs, cotangents = arrays[: len(body.inputs)], arrays[len(body.inputs) :]

    def outputs(*varying: mx.array) -> list[mx.array]:
        changed = dict(zip(wanted, varying, strict=True))
        return evaluate(body, [changed.get(index, x) for index, x in enumerate(inputs)])

    return mx.vjp(outputs, [inputs[index] for index in wanted], cotangents)[1]
