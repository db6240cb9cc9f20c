"""Recognises normalisations that exporters spell out."""

from __future__ import annotations

import math

from mlx_kiln.ir import DType, Graph, Node, Shape
from mlx_kiln.ir.graph import beneath_reshapes
from mlx_kiln.ir.ops.movement import inverse
from mlx_kiln.passes.matching.patterns import ANY, Either, Op, Pattern, Scalar, Value, maybe_cast
from mlx_kiln.passes.matching.rewriter import Context, Declined, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.chunks import join_chunks
from mlx_kiln.passes.normalising.simplify import TIDYING, uniform_value

X = Value("x")
_EPS = Scalar(name="eps")


def _reduced_square(operand: Pattern) -> Op:
    return Op("reduce", Op("mul", operand, operand), name="total")


# The dynamo exporter drops an epsilon of 1e-8 or less.
_MEAN_SQUARE = Either(
    Op("add", _reduced_square(X), _EPS),
    Op("cast", Op("add", Op("cast", _reduced_square(X), name="wide"), _EPS)),  # PyTorch, in half
    _reduced_square(X),
)
_ROOT_MEAN_SQUARE = Either(Op("sqrt", _MEAN_SQUARE), Op("pow", _MEAN_SQUARE, Scalar(0.5)))
_RECIPROCAL = Either(Op("div", Scalar(1), _ROOT_MEAN_SQUARE), Op("pow", _MEAN_SQUARE, Scalar(-0.5)))
_LENGTH = Op("maximum", maybe_cast(Op("sqrt", maybe_cast(_reduced_square(Value("y"))))), _EPS)
INSTANCE_NORM = Op("transpose", Op("group_norm", name="norm"), name="back")


@rule(Op("reshape", maybe_cast(INSTANCE_NORM)))
def group_norm(build: Rewriter, node: Node, back: Node, norm: Node) -> Node | Declined | None:
    """An instance norm over [batch, groups, ...] is a group norm of the shape that it is given."""
    x, scale, shift = norm.inputs
    groups = norm.attrs["groups"]
    if back.attrs["perm"] != (0, x.rank - 1, *range(1, x.rank - 1)) or groups != norm.shape[-1]:
        return None
    flat = build.channels_first(x)
    if (flat.inputs[0] if flat.op == "cast" else flat).op != "reshape":
        return None
    if node.rank < 2 or node.shape[0] != x.shape[0] or node.shape[1] % groups:
        return Declined(f"{list(node.shape)} does not divide into {groups} groups of channels")
    build.absorb(flat, norm, node.inputs[0])
    per_channel = (
        build.emit("upsample", vector, factors=(node.shape[1] // groups,))
        for vector in (scale, shift)
    )
    whole = build.channels_last(build.reshape(flat, node.shape))
    raised = build.emit("group_norm", whole, *per_channel, **norm.attrs)
    return build.cast(build.channels_first(raised), node.dtype)


def _maybe_reshaped(pattern: Pattern) -> Pattern:
    return Either(Op("reshape", pattern), pattern)


_ROWS = maybe_cast(_maybe_reshaped(Op("transpose", X, name="gathering")))


@rule(Op("transpose", _maybe_reshaped(maybe_cast(Op("layer_norm", _ROWS, ANY, ANY, name="norm")))))
def group_norm_by_rows(
    build: Rewriter, node: Node, norm: Node, gathering: Node, x: Node
) -> Node | None:
    """MLX's norms move each group of an image into a row, normalise it, and move it back."""
    _, scale, shift = norm.inputs
    is_undone = node.attrs["perm"] == inverse(gathering.attrs["perm"]) and node.shape == x.shape
    if not is_undone or (uniform_value(scale), uniform_value(shift)) != (1, 0):
        return None
    if not (image := _image_of_rows(build, norm.inputs[0], gathering, x)):
        return None
    build.absorb_between(node, x)
    normal = _plain_group_norm(build, image, norm.shape[1], norm.attrs["eps"])
    return build.reshape(build.cast(normal, node.dtype), node.shape)


@rule(Op("norm_gradient", Value("dy"), _ROWS, Value("scale")))
def group_norm_gradient_by_rows(
    build: Rewriter, node: Node, dy: Node, scale: Node, gathering: Node, x: Node
) -> Node | None:
    """The gradient of such a norm moves its cotangent into rows too."""
    if (node.attrs["norm"], node.attrs["wrt"]) != ("layer_norm", "x") or uniform_value(scale) != 1:
        return None
    if not (image := _image_of_rows(build, node.inputs[1], gathering, x)):
        return None
    perm = gathering.attrs["perm"]
    dy = build.transpose(build.reshape(dy, gathering.shape), inverse(perm))
    operands = [build.reshape(dy, image.shape), image, build.full(image.shape[-1:], 1, DType.f32)]
    dx = build.rebuild(node, operands, norm="group_norm", groups=node.shape[1])
    return build.reshape(build.transpose(build.reshape(dx, x.shape), perm), node.shape)


def _image_of_rows(build: Rewriter, rows: Node, gathering: Node, x: Node) -> Node | None:
    """Return the channels-last image, if `gathering` has made a row of each of its groups."""
    perm = gathering.attrs["perm"]
    is_by_group = perm == (0, 2, 1, 3)
    if x.rank < 4 or not (is_by_group or perm == (0, x.rank - 1, *range(1, x.rank - 1))):
        return None
    if rows.shape[:-1] != gathering.shape[:2] or rows.dtype is DType.f64:
        return None
    channels = math.prod(x.shape[2:]) if is_by_group else x.shape[-1]
    image = beneath_reshapes(x)
    if image.rank < 3 or (image.shape[0], image.shape[-1]) != (x.shape[0], channels):
        image = build.reshape(x, (x.shape[0], x.size // x.shape[0] // channels, channels))
    return build.cast(image, rows.dtype)


def _plain_group_norm(build: Rewriter, image: Node, groups: int, eps: float | None) -> Node:
    affine = [build.full(image.shape[-1:], fill, DType.f32) for fill in (1, 0)]
    return build.emit("group_norm", image, *affine, groups=groups, eps=eps)


def _has_channels_last(x: Node, axes: Shape) -> bool:
    """Whether these are the spatial axes of an image, or of one that `nn.GroupNorm` has folded."""
    if axes != tuple(range(1, x.rank - 1)):
        return False
    image = beneath_reshapes(x.inputs[0] if x.op == "cast" else x)
    is_folded = image.shape[:2] != x.shape[:2] and image.shape[-1] % x.shape[-1] == 0
    return len(axes) > 1 or (image.rank > 2 and image.shape[0] == x.shape[0] and is_folded)


def _along(build: Rewriter, op: str, x: Node, total: Node, eps: Node | None) -> Node | Declined:
    """The norm `op` with an affine that does nothing, over the axes that `total` reduced."""
    axes = tuple(sorted(total.attrs["axes"]))
    if x.dtype is DType.f64 or not x.size:
        return Declined("the norm kernels take non-empty tensors of 32 bits or fewer")
    if not axes or axes != tuple(range(axes[0], axes[-1] + 1)):
        return Declined("the axes that it reduces are not neighbours")
    width, epsilon = x.size // total.size, eps.scalar if eps else 0.0
    if op == "layer_norm" and x.rank > 3 and axes == tuple(range(2, x.rank)):
        # An instance norm, which then runs in the layout of the convolutions around it.
        image = build.channels_last(x)
        return build.channels_first(_plain_group_norm(build, image, x.shape[1], epsilon))
    if op == "layer_norm" and _has_channels_last(x, axes):
        return _plain_group_norm(build, x, x.shape[-1], epsilon)
    rows = build.reshape(x, (*x.shape[: axes[0]], width, *x.shape[axes[-1] + 1 :]))
    affine = [build.full((width,), fill, DType.f32) for fill in (1, 0)[: 1 + (op == "layer_norm")]]
    normal = build.emit(op, build.move_axis(rows, axes[0], -1), *affine, eps=epsilon)
    return build.reshape(build.move_axis(normal, -1, axes[0]), x.shape)


def _standardised(
    build: Rewriter,
    node: Node,
    x: Node,
    total: Node,
    eps: Node | None = None,
    wide: Node | None = None,
) -> Node | Declined | None:
    if total.attrs["how"] != "mean" or (wide and wide.dtype is not DType.f32):
        return None
    centring = Op("sub", X, Op("reduce", X, name="mean"))
    centred = next(iter(centring.matches(x, {})), None)
    op = "rms_norm"
    if centred and centred["mean"].attrs == total.attrs:
        op, x = "layer_norm", centred["x"]
    build.absorb_between(node, x)
    return _along(build, op, x, total, eps)


@rule(Op("div", X, _ROOT_MEAN_SQUARE))
def norm_by_division(build: Rewriter, node: Node, **bound: Node) -> Node | Declined | None:
    return _standardised(build, node, **bound)


@rule(Op("mul", X, _RECIPROCAL))
def norm_by_reciprocal(build: Rewriter, node: Node, **bound: Node) -> Node | Declined | None:
    return _standardised(build, node, **bound)


@rule(Op("div", X, Either(_LENGTH, Op("cast", _LENGTH))))
def l2_norm(
    build: Rewriter, node: Node, x: Node, y: Node, total: Node, eps: Node
) -> Node | Declined | None:
    widened = y.op == "cast" and y.inputs[0] is x and y.dtype is DType.f32
    if total.attrs["how"] != "sum" or not (y is x or widened):
        return None
    build.absorb_between(node, x)
    return _along(build, "l2_norm", x, total, eps)


_FLOORED = Op("maximum", _reduced_square(X), _EPS)


def _by_floored_squares(
    build: Rewriter, node: Node, x: Node, total: Node, eps: Node
) -> Node | Declined | None:
    """An L2 norm whose floor is on the sum of squares, and not on the length."""
    floor = eps.scalar or 0
    if total.attrs["how"] != "sum" or not floor > 0:
        return None
    build.absorb_between(node, x)
    return _along(build, "l2_norm", x, total, build.constant(floor**0.5, DType.f32))


@rule(Op("div", X, Op("sqrt", _FLOORED)))
def l2_norm_by_division(build: Rewriter, node: Node, **bound: Node) -> Node | Declined | None:
    return _by_floored_squares(build, node, **bound)


@rule(
    Op(
        "mul",
        X,
        Either(Op("div", Scalar(1), Op("sqrt", _FLOORED)), Op("pow", _FLOORED, Scalar(-0.5))),
    )
)
def l2_norm_by_reciprocal(build: Rewriter, node: Node, **bound: Node) -> Node | Declined | None:
    return _by_floored_squares(build, node, **bound)


_raise = rewriting(
    *TIDYING,
    group_norm,
    group_norm_by_rows,
    group_norm_gradient_by_rows,
    norm_by_division,
    norm_by_reciprocal,
    l2_norm,
    l2_norm_by_division,
    l2_norm_by_reciprocal,
)
_join = rewriting(*TIDYING, join_chunks, group_norm)


def raise_norms(graph: Graph, context: Context) -> Graph:
    """Raise each norm, and then join those that a loop applies to one group at a time."""
    raised = _raise(graph, context)
    return graph if raised is graph else _join(raised, context)
