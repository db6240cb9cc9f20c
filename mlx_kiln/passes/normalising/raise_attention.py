"""Recognises attention: a product, a softmax and a product, with scales and masks between."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_kiln.ir import Builder, Constant, DType, Node, Shape
from mlx_kiln.ir.bands import Band
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.graph import beneath_reshapes
from mlx_kiln.ir.ops.attention import SWAP_HEADS_AND_TOKENS
from mlx_kiln.passes.matching.patterns import Either, Op, Scalar, Value, maybe_cast
from mlx_kiln.passes.matching.rewriter import Declined, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.attention_bands import HIDING, band_in
from mlx_kiln.passes.normalising.simplify import TIDYING, uniform_value
from mlx_kiln.settings import Settings

_SOFTMAX = Op("softmax", name="softmax")
_GUARDED = Op("where", Op("is_nan", _SOFTMAX), Scalar(0), _SOFTMAX, name="guard")
_WEIGHTS = maybe_cast(Either(_GUARDED, _SOFTMAX))
_SCALED = Op(("mul", "div"), Value("x"), Scalar(name="factor"))
_LONGEST_PATH = 10
_HIGHEST_FILL = -9984
"""-1e4, as bfloat16 has it. A higher fill is not taken for a mask."""


def _scaling(node: Node) -> tuple[Node, float] | None:
    """The node as a value and a positive factor."""
    for bound in _SCALED.matches(node, {}):
        x, factor = bound["x"], bound["factor"].scalar
        if x.type == node.type and factor and 0 < factor < math.inf:
            return x, factor if node.op == "mul" else 1 / factor
    return None


def _unscaled(build: Rewriter, node: Node) -> tuple[Node, float]:
    scale = 1.0
    while scaling := _scaling(node):
        build.absorb(node)
        node, scale = scaling[0], scale * scaling[1]
    return node, scale


def _fill(where: Node) -> float:
    return min(arm.scalar or 0 for arm in where.inputs[1:])


def _possible_scores(node: Node) -> list[Node]:
    """The operands of which the node may be a scaled, masked, cast or rebatched copy."""
    if scaling := _scaling(node):
        return [scaling[0]]
    if node.op in ("cast", "reshape"):
        return [x for x in node.inputs if x.dtype.is_float and x.shape[-2:] == node.shape[-2:]]
    if node.op == "add" or (node.op == "where" and _fill(node) <= _HIGHEST_FILL):
        return [x for x in node.inputs if x.type == node.type]
    return []


def _by_head(node: Node) -> tuple[Node, Node] | None:
    """The node as a product and a factor for each head, if that is cheaper on the queries."""
    for product, factor in (node.inputs, node.inputs[::-1]) if node.op == "mul" else ():
        is_by_head = factor.is_constant and factor.size > 1 and factor.shape[-2:] == (1, 1)
        if is_by_head and product.op == "matmul" and product.type == node.type:
            q, _, *bias = product.inputs
            return None if bias or q.size > product.size else (product, factor)
    return None


def _ceiling(factors: Constant) -> float | None:
    """Return the next power of two above some factors, if float16 holds it."""
    largest = float(np.abs(factors.numpy()).max())
    return 2.0 ** max(0, math.frexp(largest)[1]) if largest < 2**15 else None


def _path_to(node: Node, depth: int = _LONGEST_PATH) -> list[Node] | None:
    """The nodes from a matrix product, or from its scaling by head, up to this one."""
    if _by_head(node):
        return [node]
    if node.op == "matmul":
        return [node] if len(node.inputs) == 2 else None
    paths = (_path_to(x, depth - 1) for x in _possible_scores(node) if depth)
    return next(([*path, node] for path in paths if path), None)


def _fills_hide(path: list[Node]) -> bool:
    """Whether each fill on the path lies below every score, whatever the operands are."""
    scale, is_last = 1.0, True
    for node in reversed(path):
        if scaling := _scaling(node):
            scale *= scaling[1]
        if node.op == "where" and _fill(node) * scale > HIDING:
            is_lowest = _fill(node) == mx.finfo(node.dtype.mlx).min
            if not (is_lowest and is_last):
                return False
        is_last = is_last and node.op in ("cast", "reshape")
    return True


def _batch_and_heads(*scores: Node) -> Shape:
    """Return a batch and heads that the model itself uses somewhere, so that reshapes cancel."""
    leading = max((x.shape[:-2] for x in scores), key=len)
    if len(leading) < 2:
        return (math.prod(leading), 1)
    return (math.prod(leading[:-1]), leading[-1])


def _framed(build: Builder, x: Node, user: Node, frame: Shape) -> Node:
    """An operand of `user`, with axes that broadcast to that batch and those heads."""
    x, leading = build.with_rank(x, max(user.rank, 2)), user.shape[:-2]
    if leading == frame:
        return x
    if math.prod(x.shape[:-2]) == 1:
        return build.reshape(x, (1, 1, *x.shape[-2:]))
    whole = build.emit("broadcast", x, shape=(*leading, *x.shape[-2:]))
    return build.reshape(whole, (*frame, *x.shape[-2:]))


def _scale_and_mask(build: Builder, path: list[Node], frame: Shape) -> tuple[float, Node]:
    """What the path multiplies its product by, and what it then adds or has in its place."""
    highest = HIDING if _fills_hide(path) else 0
    scale, mask = 1.0, build.constant(0, DType.f32)
    for scores, node in itertools.pairwise(path):
        if scaling := _scaling(node):
            scale *= scaling[1]
            mask = build.emit("mul", mask, build.scalar(scaling[1], mask))
        elif node.op == "add":
            added = _framed(build, node.inputs[node.inputs[0] is scores], node, frame)
            if mask.scalar != 0:
                added = build.emit("add", *(build.cast(x, DType.f32) for x in (mask, added)))
            mask = added
        elif node.op == "where":
            fill = build.constant(min(_fill(node), highest), DType.f32)
            arms = (build.cast(mask, DType.f32) if x is scores else fill for x in node.inputs[1:])
            mask = build.emit("where", _framed(build, node.inputs[0], node, frame), *arms)
    return scale, build.with_rank(mask, 4)


def _visible(build: Builder, path: list[Node], frame: Shape) -> Node | None:
    """Where no `where` on the path replaces the score; None if there is no `where`."""
    visible = None
    for scores, node in itertools.pairwise(path):
        if node.op == "where":
            kept = build.with_rank(_framed(build, node.inputs[0], node, frame), 4)
            kept = kept if node.inputs[1] is scores else build.emit("not", kept)
            visible = build.emit("and", visible, kept) if visible else kept
    return visible


def _hiding_keys(
    build: Builder, attend: Callable[..., Node], operands: Sequence[Node], mask: Node, visible: Node
) -> Node:
    """Attention in which a hidden key has no effect, though adding a mask leaves a NaN a NaN.

    Keys that no query sees become zero, so their score is the fill itself. So does one that is not
    finite, and then the queries that see it get their NaN afterwards.
    """
    q, k, v = operands
    zero = build.scalar(0, k)
    sees = build.cast(visible, DType.f32)
    seen = build.emit("reduce", sees, how="max", axes=(2,))
    kept = build.cast(build.transpose(seen, (0, 3, 1, 2)), DType.bool)
    if visible.shape[2] == 1:
        return attend(q, build.emit("where", kept, k, zero), v, mask)
    # Times zero, only a NaN or an infinity is not zero.
    spoilt = build.emit(
        "is_nan", build.emit("reduce", build.emit("mul", k, zero), how="max", axes=(3,))
    )
    kept = build.emit("and", kept, build.emit("not", spoilt))
    out = attend(q, build.emit("where", kept, k, zero), v, mask)
    by_key = build.cast(build.transpose(spoilt, SWAP_HEADS_AND_TOKENS), DType.f32)
    sees = build.emit("broadcast", sees, shape=(*sees.shape[:3], k.shape[1]))
    count = build.transpose(build.emit("matmul", sees, by_key), SWAP_HEADS_AND_TOKENS)
    return build.emit("where", build.cast(count, DType.bool), build.scalar(math.nan, out), out)


def _with_keys_of_zeros(
    build: Builder, attend: Callable[..., Node], visible: Node, *operands: Node
) -> Node:
    """Attention in which a hidden score is exactly the mask's entry, at twice the work.

    Each key has a twin of zeros with the same value, and each query sees one of the two.
    """
    q, k, v, mask = operands
    mask, never = build.cast(mask, DType.f32), build.constant(-math.inf, DType.f32)
    halves = (build.emit("where", visible, *arms) for arms in ((mask, never), (never, mask)))
    by_key = (build.emit("broadcast", x, shape=(*x.shape[:3], k.shape[1])) for x in halves)
    twinned = build.pad(k, (0, 0, 0, 0), (0, k.shape[1], 0, 0))
    values = build.emit("concat", v, v, axis=1)
    return attend(q, twinned, values, build.emit("concat", *by_key, axis=3))


def _band_in(build: Rewriter, mask: Node, q: Node, k: Node) -> Band | None:
    return None if build.settings.is_exact else band_in(mask, q.shape[1], k.shape[1])


def _warn_of_promotion(half: DType, settings: Settings) -> None:
    """Warn that the older exporter made a mask float32, and promoted all that depends on it."""
    if settings.precision == "source" and not settings.is_exact:
        name = "float16" if half is DType.f16 else "bfloat16"
        warnings.warn(
            f"this {name} model turns to float32 at an attention's mask, as PyTorch's older "
            f'exporter writes it. That is slow: pass precision="{name}", or export it with '
            "dynamo=True.",
            stacklevel=2,
        )


def _attended(
    build: Rewriter, node: Node, weights: Node, v: Node, softmax: Node, guard: Node | None = None
) -> Node | Declined | None:
    """`weights` times `v`, with the batch axes of `node`."""
    path = _path_to(softmax.inputs[0])
    if path is None or weights.shape[-2:] != softmax.shape[-2:]:
        return None
    product, by_head = _by_head(path[0]) or (path[0], None)
    ceiling = ask(_ceiling, by_head.constant) if by_head else 1.0
    if ceiling is None or (by_head and build.settings.is_exact):
        return None
    if build.is_shared(softmax, 2 if guard else 1) or any(map(build.is_shared, (product, path[0]))):
        return Declined("the scores are also needed elsewhere")
    if weights.shape[:-2] != node.shape[:-2]:
        return Declined("one set of weights is applied to a batch of values")
    if any(x.dtype is DType.f64 or not x.size for x in (v, *product.inputs, *path)):
        return Declined("it is empty, or in float64")
    if guard and product.dtype.is_half and node.dtype is DType.f32:
        _warn_of_promotion(product.dtype, build.settings)
    build.absorb(product, *path, softmax, weights)
    (q, q_scale), (k, k_scale) = (_unscaled(build, x) for x in product.inputs)
    unmerged = beneath_reshapes(q)
    has_heads = unmerged.shape[-2:] == q.shape[-2:] and q.shape[:-2] == product.shape[:-2]
    frame = _batch_and_heads(*path, *[unmerged] * has_heads)
    dtype = v.dtype if q.dtype is v.dtype else DType.f32
    if by_head:  # the queries take factors of at most 1, and so cannot overflow
        q = build.emit("mul", q, build.emit("div", by_head, build.scalar(ceiling, by_head)))
        q_scale *= ceiling

    def operand(x: Node, user: Node, perm: Shape = SWAP_HEADS_AND_TOKENS) -> Node:
        x = _framed(build, build.cast(x, dtype), user, frame)
        return build.transpose(build.emit("broadcast", x, shape=(*frame, *x.shape[2:])), perm)

    operands = operand(q, product), operand(k, product, (0, 3, 1, 2)), operand(v, node)
    scale, mask = _scale_and_mask(build, path, frame)
    attrs = {"scores": dtype, "masked_rows": "zero" if guard else "nan"}
    attend: Callable[..., Node] = partial(
        build.emit, "attention", scale=scale * q_scale * k_scale, **attrs
    )
    visible = _visible(build, path, frame)
    only_hides = _fills_hide(path) and all(x.op != "add" for x in path)
    if visible and only_hides and (band := _band_in(build, visible, *operands[:2])):
        out = attend(*operands, **band.attrs)
    elif visible:
        if visible.shape[2] > 1 and not _fills_hide(path):
            attend = partial(_with_keys_of_zeros, build, attend, visible)
        out = _hiding_keys(build, attend, operands, mask, visible)
    else:
        out = attend(*operands, mask)
    out = build.transpose(out, SWAP_HEADS_AND_TOKENS)
    return build.cast(build.reshape(out, (*weights.shape[:-1], v.shape[-1])), node.dtype)


@rule(Op("matmul", Either(_WEIGHTS, Op("reshape", _WEIGHTS)), Value("v")))
def attention(build: Rewriter, node: Node, **bound: Node) -> Node | Declined | None:
    return _attended(build, node, node.inputs[0], **bound)


@rule(Op("matmul", Value("v"), Op("transpose", _WEIGHTS, name="swap")))
def transposed_attention(
    build: Rewriter, node: Node, v: Node, swap: Node, **bound: Node
) -> Node | Declined | None:
    """Convolutional networks keep channels first, and so compute the result's transpose."""
    if swap.attrs["perm"] != (*range(swap.rank - 2), swap.rank - 1, swap.rank - 2):
        return None
    out = _attended(build, node, swap.inputs[0], build.move_axis(v, -1, -2), **bound)
    return build.move_axis(out, -1, -2) if isinstance(out, Node) else out


@rule(Op("attention", Value("q"), Value("k"), Value("v"), Value("mask")))
def drop_empty_mask(
    build: Rewriter, node: Node, q: Node, k: Node, v: Node, mask: Node
) -> Node | None:
    return build.rebuild(node, (q, k, v)) if uniform_value(mask) == 0 else None


@rule(Op("attention", Value("q"), Value("k"), Value("v"), Value("mask")))
def mask_as_band(build: Rewriter, node: Node, q: Node, k: Node, v: Node, mask: Node) -> Node | None:
    """A causal or sliding-window mask becomes attributes, so that hidden keys cost nothing."""
    band = _band_in(build, mask, q, k)
    return band and build.rebuild(node, (q, k, v), **band.attrs)


raise_attention = rewriting(
    *TIDYING, attention, transposed_attention, drop_empty_mask, mask_as_band
)
