"""Finds the upsample in a gather whose grid of indices only repeats, as "nearest-exact" exports."""

from __future__ import annotations

import math

import numpy as np

from mlx_kiln.ir import Array, Node, Shape
from mlx_kiln.passes.matching.patterns import Either, Op, Value
from mlx_kiln.passes.matching.rewriter import Rewriter, rule

X = Value("x")
_SPREAD = Op("broadcast", X, name="spread")


@rule(Op("slice", Op("concat", name="stack")))
def unstack_indices(build: Rewriter, node: Node, stack: Node) -> Node | None:
    """Take a grid's coordinate from the parts that were stacked for a gather."""
    axis = node.attrs["axis"]
    is_stack = axis == stack.attrs["axis"] and {x.shape[axis] for x in (node, *stack.inputs)} == {1}
    return stack.inputs[node.attrs["start"]] if is_stack and not node.dtype.is_float else None


@rule(Op("checked_index", Either(_SPREAD, Op("reshape", _SPREAD))))
def check_before_broadcasting(build: Rewriter, node: Node, spread: Node, x: Node) -> Node | None:
    """Check indices before they are broadcast. A stack may have left them an axis of length 1."""
    if not node.size or spread.shape not in (node.shape, (*node.shape, 1)):
        return None
    few = build.reshape(x, build.with_rank(x, spread.rank).shape[: node.rank])
    return build.emit("broadcast", build.rebuild(node, [few]), shape=node.shape)


def _repeats(table: Array, count: int) -> Shape | None:
    """How often it repeats each entry along each axis, if it is otherwise 0 to `count` in order."""
    edges = (np.moveaxis(table, axis, -1)[(0,) * (table.ndim - 1)] for axis in range(table.ndim))
    factors = tuple(max(1, int(np.sum(edge == 0))) for edge in edges)
    if table.size != count * math.prod(factors) or np.mod(table.shape, factors).any():
        return None
    small = np.floor_divide(table.shape, factors)
    blocks = table.reshape([n for pair in zip(small, factors, strict=True) for n in pair])
    in_order = np.arange(count).reshape([n for size in small for n in (size, 1)])
    return factors if (blocks == in_order).all() else None


@rule(Op("take", X, Op("constant", name="table")))
def take_as_upsample(build: Rewriter, node: Node, x: Node, table: Node) -> Node | None:
    axis = node.attrs["axis"]
    if not node.size or table.size <= x.shape[axis] or table.size % x.shape[axis]:
        return None
    if not (repeats := _repeats(table.constant.numpy(), x.shape[axis])):
        return None
    factors = (*(1,) * axis, *repeats, *(1,) * (x.rank - axis - 1))
    small = [size // factor for size, factor in zip(node.shape, factors, strict=True)]
    return build.emit("upsample", build.reshape(x, small), factors=factors)


INDEX_GRIDS = (unstack_indices, check_before_broadcasting, take_as_upsample)
