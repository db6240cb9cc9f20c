"""Folds constant scales and shifts into the weights before them: a norm's affine, a batch norm
after a convolution, a linear layer's bias, attention's scale."""

from __future__ import annotations

import numpy as np

from mlx_kiln.ir import Constant, DType, Graph, Kind, Node, kind_of
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.ops.elementwise import widens
from mlx_kiln.ir.table import ops_that
from mlx_kiln.passes.matching.patterns import ANY, Op, Value
from mlx_kiln.passes.matching.rewriter import Context, Declined, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.simplify import TIDYING
from mlx_kiln.settings import Settings

X, VECTOR = Value("x"), Op("constant", name="vector")
_MILD = 64
LARGEST_WEIGHT = 2**12
"""It leaves float16 room for taps that are added together, as by phases."""
_NORMS = ops_that(lambda op: op.scales_channels)


def _per_channel(build: Rewriter, vector: Node, x: Node) -> Node | None:
    """A finite constant that varies along the last axis of `x` at most, as a float32 vector."""
    if not (vector.is_constant and x.rank and x.dtype.is_float and x.dtype is not DType.f64):
        return None
    if vector.size != 1 and not vector.size == vector.shape[-1] == x.shape[-1]:
        return None
    if not ask(_is_finite, vector.constant):
        return None
    return build.cast(build.reshape(vector, (vector.size,)), DType.f32)


def _is_finite(vector: Constant) -> bool:
    return bool(np.isfinite(vector.numpy()).all())


def _combined(build: Rewriter, op: str, constant: Node, vector: Node) -> Node:
    return build.cast(build.emit(op, build.cast(constant, DType.f32), vector), constant.dtype)


def _constant_addend(build: Rewriter, node: Node) -> tuple[Node, Node] | None:
    for x, bias in (node.inputs, node.inputs[::-1]) if node.op == "add" else ():
        if x.type == node.type and _per_channel(build, bias, x):
            return x, bias
    return None


def _keeps_range(build: Rewriter, node: Node, factor: Node) -> bool:
    """Whether a layer's weights can take a factor. In float16, 1e-5 would erase them."""
    if node.dtype is not DType.f16 and build.settings.precision not in ("mixed", "float16"):
        return True
    return ask(_is_mild, factor.constant, *(x.constant for x in node.inputs[1:]))


def _is_mild(factor: Constant, *weights: Constant) -> bool:
    sizes = np.abs(factor.numpy())
    most = float(sizes.max())
    overflows = most > 1 and any(weight.bound * most > LARGEST_WEIGHT for weight in weights)
    return not overflows and bool(np.all((sizes == 0) | ((sizes >= 1 / _MILD) & (sizes <= _MILD))))


def would_copy_a_shared_weight(layer: Node, settings: Settings) -> bool:
    """Whether rewriting a layer's weight would double memory that it shares with a module."""
    return bool(layer.inputs[1].constant.shared) and settings.precision == "source"


def _scaled(build: Rewriter, node: Node, factor: Node) -> Node | None:
    """The node times `factor`, if its own constants can take the factor in."""
    if build.is_shared(node) or not node.inputs:
        return None
    x, *constants = node.inputs
    if node.op == "reshape" and (factor.size == 1 or x.shape[-1:] == node.shape[-1:]):
        inner = _scaled(build, x, factor)
        return inner and build.rebuild(node, [inner])
    if biased := _constant_addend(build, node):
        inner = _scaled(build, biased[0], factor)
        return inner and build.rebuild(node, [inner, _combined(build, "mul", biased[1], factor)])
    if node.op not in (*_NORMS, "conv", "matmul") or not all(c.is_constant for c in constants):
        return None
    if node.op not in _NORMS and (
        would_copy_a_shared_weight(node, build.settings) or not _keeps_range(build, node, factor)
    ):
        return None
    if node.op == "conv":
        factor = build.reshape(factor, (factor.size,) + (1,) * (x.rank - 1))
    elif node.op in _NORMS:
        constants = [build.cast(constant, DType.f32) for constant in constants]
    build.absorb(node)
    scaled = (_combined(build, "mul", constant, factor) for constant in constants)
    return build.emit(node.op, x, *scaled, **node.attrs)


@rule(Op("cast", Op(_NORMS, name="norm")))
def norm_in_half(build: Rewriter, node: Node, norm: Node) -> Node | None:
    """Drop the casts around a norm, which works in float32 anyway. Its affine can then fold."""
    wide, *affine = norm.inputs
    is_undone = widens(wide) and wide.inputs[0].dtype is node.dtype
    if not is_undone or build.is_shared(norm) or build.settings.is_exact:
        return None
    build.absorb(wide, norm)
    return build.emit(norm.op, wide.inputs[0], *affine, **norm.attrs)


@rule(Op("mul", X, VECTOR))
def fold_scale(build: Rewriter, node: Node, x: Node, vector: Node) -> Node | Declined | None:
    factor = _per_channel(build, vector, x)
    if factor and x.op in (*_NORMS, "conv", "matmul") and build.is_shared(x):
        return Declined(f"not folded: the {x.op} is also needed without this scale")
    return factor and _scaled(build, x, factor)


@rule(Op("add", X, VECTOR))
def fold_shift(build: Rewriter, node: Node, x: Node, vector: Node) -> Node | None:
    if x.op not in ("group_norm", "layer_norm", "add") or build.is_shared(x):
        return None
    if not (shift := _per_channel(build, vector, x)):
        return None
    build.absorb(x)
    if x.op in ("group_norm", "layer_norm") and x.inputs[2].is_constant:
        total = _combined(build, "add", build.cast(x.inputs[2], DType.f32), shift)
        return build.emit(x.op, *x.inputs[:2], total, **x.attrs)
    biased = _constant_addend(build, x)
    if biased and biased[0].op in ("conv", "matmul"):
        return build.emit("add", biased[0], _combined(build, "add", biased[1], shift))
    return None


@rule(Op("attention"))
def fold_attention_scale(build: Rewriter, node: Node) -> Node | None:
    if node.attrs["scale"] == 1 or node.dtype is DType.f64:
        return None
    with build.standing_for(()):
        q = _scaled(build, node.inputs[0], build.constant([node.attrs["scale"]], DType.f32))
    return q and build.rebuild(node, [q, *node.inputs[1:]], scale=1.0)


@rule(Op("add", Op("matmul", ANY, ANY, name="product"), VECTOR))
def fold_bias(build: Rewriter, node: Node, product: Node, vector: Node) -> Node | None:
    """Give a product its bias, unless a generated kernel follows that would add it anyway."""
    followed = build.consumers and all(kind_of(u) is Kind.ELEMENTWISE for u in build.consumers)
    if followed or build.is_shared(product) or not _per_channel(build, vector, product):
        return None
    build.absorb(product)
    bias = build.emit("broadcast", build.reshape(vector, (vector.size,)), shape=product.shape[-1:])
    return build.emit("matmul", *product.inputs, bias)


_fold = rewriting(*TIDYING, norm_in_half, fold_scale, fold_shift, fold_attention_scale)
_fold_biases = rewriting(*TIDYING, fold_bias)


def fold_affine(graph: Graph, context: Context) -> Graph:
    return _fold_biases(_fold(graph, context), context)
