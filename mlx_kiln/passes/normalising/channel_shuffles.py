"""Keeps channel shuffles and pixel unshuffles channels-last, and out of a convolution's way.

Both merge several axes into the channels, in another order than they are stored.
"""

from __future__ import annotations

import math

from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.ops.movement import inverse, permuted, regroupings
from mlx_kiln.passes.matching.patterns import Op, Value
from mlx_kiln.passes.matching.rewriter import Rewriter, rule

_MERGED = Op("reshape", Op("transpose", Value("x"), name="moved"), name="merged")


@rule(_MERGED)
def shuffle_channels_last(
    build: Rewriter, node: Node, merged: Node, moved: Node, x: Node
) -> Node | None:
    """Make a shuffle's copy channels-last, so that the next layer needs no other."""
    if node.rank < 4 or not node.size:
        return None
    runs = (run for run, result in regroupings(moved.shape, node.shape) if result == [1])
    channels = permuted(moved.attrs["perm"], next(runs, []))
    positions = [axis for axis in moved.attrs["perm"] if axis not in channels]
    long = [axis for axis in positions if x.shape[axis] > 1]
    if x.rank - 1 not in channels or long != sorted(long):
        return None
    plain = Builder()  # under the rules, this one could match again
    by_position = plain.transpose(x, (*positions, *channels))
    with plain.standing_for(node.sources):
        rows = plain.reshape(by_position, (node.shape[0], *node.shape[2:], node.shape[1]))
    return build.channels_first(rows)


@rule(Op("conv", _MERGED, Value("weight")))
def read_channels_as_stored(
    build: Rewriter, node: Node, merged: Node, moved: Node, x: Node, weight: Node
) -> Node | None:
    """Shuffle a convolution's weights in place of its input, so that it gathers whole vectors."""
    if node.attrs["groups"] != 1 or not weight.is_constant or build.settings.is_exact:
        return None
    perm, width = moved.attrs["perm"], merged.shape[-1]
    first = next((i for i in range(x.rank) if math.prod(moved.shape[i:]) == width), x.rank)
    stored = tuple(sorted(perm[first:]))
    if stored == perm[first:] or build.is_shared(merged):
        return None
    places = tuple(stored.index(axis) for axis in perm[first:])
    split = build.reshape(weight, (weight.size // width, *moved.shape[first:]))
    reordered = build.transpose(split, (0, *(1 + axis for axis in inverse(places))))
    build.absorb(merged)
    rows = build.reshape(build.transpose(x, (*perm[:first], *stored)), merged.shape)
    return build.emit("conv", rows, build.reshape(reordered, weight.shape), **node.attrs)
