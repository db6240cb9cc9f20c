"""Removes what does nothing, and reduces equal spellings to one."""

from __future__ import annotations

import math

import numpy as np

from mlx_kiln.ir import Constant, Kind, Node
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.ops.movement import permuted, regroupings
from mlx_kiln.ir.table import ops_that
from mlx_kiln.ir.types import with_size
from mlx_kiln.passes.matching.patterns import Op, Scalar, Value
from mlx_kiln.passes.matching.rewriter import Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.flags import FLAGS
from mlx_kiln.passes.normalising.framing import gather_as_frames, scatter_as_overlap_add
from mlx_kiln.passes.normalising.index_grids import INDEX_GRIDS
from mlx_kiln.passes.normalising.pixel_shuffles import stack_as_transpose

ELEMENTWISE = ops_that(lambda op: op.kind is Kind.ELEMENTWISE)
X = Value("x")
_MOST_TILES = 4


def uniform_value(node: Node) -> float | None:
    """The one value that fills a constant."""
    while node.op in ("broadcast", "reshape", "transpose", "upsample", "cast"):
        if node.op == "cast" and not node.dtype.is_float:
            return None
        node = node.inputs[0]
    return ask(_filling, node.constant) if node.is_constant and node.size else None


def _filling(constant: Constant) -> float | None:
    values = constant.numpy()
    return float(values.flat[0]) if np.all(values == values.flat[0]) else None


@rule(Op(("reshape", "broadcast", "cast", "pad", "upsample", "concat", "slice"), X))
def drop_identity(build: Rewriter, node: Node, x: Node) -> Node | None:
    reverses = node.op == "slice" and node.attrs["step"] != 1
    return x if x.type == node.type and not reverses else None


@rule(Op("add", X, Scalar(0)))
def drop_adding_zero(build: Rewriter, node: Node, x: Node) -> Node:
    return x


@rule(Op(("mul", "div", "pow"), X, Scalar(1)))
def drop_factor_of_one(build: Rewriter, node: Node, x: Node) -> Node:
    return x


@rule(Op("pow", X, Scalar(name="power")))
def multiply_out_power(build: Rewriter, node: Node, x: Node, power: Node) -> Node | None:
    if power.scalar not in (2, 3):
        return None
    square = build.emit("mul", x, x)
    return square if power.scalar == 2 else build.emit("mul", x, square)


@rule(Op("where"))
def drop_settled_choice(build: Rewriter, node: Node) -> Node | None:
    condition, yes, no = node.inputs
    always = uniform_value(condition)
    return None if always is None else yes if always else no


@rule(Op(ELEMENTWISE))
def broadcast_implicitly(build: Rewriter, node: Node) -> Node | None:
    """An operand need not be expanded to the shape that the op gives anyway."""
    operands = [
        build.reshape(x, ()) if x.is_constant and x.size == 1 else x
        for x in (y.inputs[0] if y.op == "broadcast" else y for y in node.inputs)
    ]
    if tuple(operands) == node.inputs:
        return None
    if broadcast_shape(*(x.shape for x in operands)) == node.shape:
        return build.rebuild(node, operands)
    return build.emit("broadcast", build.rebuild(node, operands), shape=node.shape)


@rule(Op("reshape", Op("reshape", X, name="inner")))
def merge_reshapes(build: Rewriter, node: Node, inner: Node, x: Node) -> Node:
    build.absorb(inner)
    return build.reshape(x, node.shape)


@rule(Op("reshape", Op("cast", Op("reshape", X), name="cast")))
def merge_reshapes_around_cast(build: Rewriter, node: Node, cast: Node, x: Node) -> Node:
    return build.rebuild(cast, [build.reshape(x, node.shape)])


@rule(Op("transpose", Op("transpose", X, name="inner")))
def merge_transposes(build: Rewriter, node: Node, inner: Node, x: Node) -> Node:
    return build.transpose(x, permuted(inner.attrs["perm"], node.attrs["perm"]))


@rule(Op("transpose", X))
def drop_identity_transpose(build: Rewriter, node: Node, x: Node) -> Node | None:
    return x if node.attrs["perm"] == tuple(range(x.rank)) else None


@rule(Op("cast", Op("cast", X, name="inner")))
def merge_casts(build: Rewriter, node: Node, inner: Node, x: Node) -> Node | None:
    """Widening loses nothing, so the second cast may as well start from the first's operand."""
    widens = x.dtype.is_float and inner.dtype.is_float and inner.dtype.itemsize > x.dtype.itemsize
    return build.cast(x, node.dtype) if widens else None


@rule(Op("concat"))
def drop_empty_parts(build: Rewriter, node: Node) -> Node | None:
    parts = [part for part in node.inputs if part.size]
    return build.rebuild(node, parts) if 0 < len(parts) < len(node.inputs) else None


@rule(Op("concat"))
def rejoin_slices(build: Rewriter, node: Node) -> Node | None:
    """Cutting a tensor and joining the parts again, in order, gives that tensor."""
    start, whole = 0, node.inputs[0].inputs[:1]
    for part in node.inputs:
        count = part.shape[node.attrs["axis"]]
        cut = {"axis": node.attrs["axis"], "start": start, "count": count, "step": 1}
        if (part.op, part.inputs, part.attrs) != ("slice", whole, cut):
            return None
        start += count
    return build.slice(whole[0], node.attrs["axis"], 0, start)


@rule(Op("concat"))
def merge_concats(build: Rewriter, node: Node) -> Node | None:
    """Flatten nested concats, so that results which a loop joins one by one are copied once."""

    def parts_of(x: Node) -> tuple[Node, ...]:
        is_inner = x.op == "concat" and x.attrs == node.attrs and not build.is_shared(x)
        return x.inputs if is_inner else (x,)

    parts = [part for x in node.inputs for part in parts_of(x)]
    return build.rebuild(node, parts) if len(parts) > len(node.inputs) else None


@rule(Op("upsample", Op("upsample", X, name="inner")))
def merge_upsamples(build: Rewriter, node: Node, inner: Node, x: Node) -> Node:
    build.absorb(inner)
    pairs = zip(node.attrs["factors"], inner.attrs["factors"], strict=True)
    return build.emit("upsample", x, factors=tuple(a * b for a, b in pairs))


@rule(Op("reshape", Op("broadcast", X, name="copies")))
def repeat_as_upsample(build: Rewriter, node: Node, copies: Node, x: Node) -> Node | None:
    """`repeat_interleave` expands a new axis, and merges it with the one before."""
    sizes, factors, merges = (1,) * (copies.rank - x.rank) + x.shape, [1] * node.rank, False
    for source, result in regroupings(copies.shape, node.shape) if node.size else ():
        *outer, inner = (copies.shape[axis] // sizes[axis] for axis in source)
        if math.prod(outer) > 1 or (inner > 1 and len(result) > 1):
            return None
        factors[result[-1]] = inner
        merges |= inner > 1 and bool(outer)
    if not merges:
        return None
    build.absorb(copies)
    small = [size // factor for size, factor in zip(node.shape, factors, strict=True)]
    return build.emit("upsample", build.reshape(x, small), factors=tuple(factors))


@rule(Op("reshape", Op("broadcast", X, name="copies")))
def tile_as_concat(build: Rewriter, node: Node, copies: Node, x: Node) -> Node | None:
    """`tile` expands a new axis, and merges it with the one after. A concat takes any layout."""
    sizes = (1,) * (copies.rank - x.rank) + x.shape
    grown = [axis for axis, size in enumerate(sizes) if size != copies.shape[axis]]
    if len(grown) != 1 or (count := copies.shape[grown[0]]) > _MOST_TILES or not node.size:
        return None
    for source, result in regroupings(copies.shape, node.shape):
        if source[0] == grown[0] and len(source) > len(result) == 1:
            build.absorb(copies)
            (axis,) = result
            one = build.reshape(x, with_size(node.shape, axis, node.shape[axis] // count))
            return build.emit("concat", *[one] * count, axis=axis)
    return None


TIDYING = (
    drop_identity,
    drop_identity_transpose,
    merge_reshapes,
    merge_reshapes_around_cast,
    merge_transposes,
    merge_casts,
    merge_upsamples,
)
"""Rules that other passes also apply, so that they need not clean up after themselves."""

SIMPLIFYING = (
    *TIDYING,
    *FLAGS,
    broadcast_implicitly,
    drop_adding_zero,
    drop_factor_of_one,
    drop_empty_parts,
    drop_settled_choice,
    gather_as_frames,
    multiply_out_power,
    rejoin_slices,
    repeat_as_upsample,
    scatter_as_overlap_add,
)
simplify = rewriting(*SIMPLIFYING, *INDEX_GRIDS, merge_concats, stack_as_transpose, tile_as_concat)
