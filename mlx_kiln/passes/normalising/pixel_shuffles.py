"""Makes a pixel shuffle an `interleave`, which stays channels-last and which kernels gather."""

from __future__ import annotations

import math

from mlx_kiln.ir import Builder, Kind, Node, kind_of
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.movement import inverse, moves_last_axis, permuted, regroupings
from mlx_kiln.passes.matching.patterns import Op, Value
from mlx_kiln.passes.matching.rewriter import Rewriter, rule


@rule(Op("reshape", Op("transpose", Value("x"), name="shuffled")))
def shuffle_as_interleave(build: Rewriter, node: Node, shuffled: Node, x: Node) -> Node | None:
    """Weave [batch, channels, rows, phases, columns, phases], if `x` has its positions first."""
    if node.rank < 3 or shuffled.rank != 2 * node.rank - 2 or not node.size:
        return None
    sizes, periods = shuffled.shape[2::2], shuffled.shape[3::2]
    woven = tuple(size * period for size, period in zip(sizes, periods, strict=True))
    if node.shape != (*shuffled.shape[:2], *woven) or max(periods) == 1:
        return None
    if _merges_heads(shuffled, x):
        return None
    stored = [axis for axis in inverse(shuffled.attrs["perm"]) if shuffled.shape[axis] > 1]
    positions = [axis for axis in range(0, shuffled.rank, 2) if shuffled.shape[axis] > 1]
    if stored[: len(positions)] != positions:
        return None
    within = stored[len(positions) :]
    order = (within.index(axis) for axis in (*range(3, shuffled.rank, 2), 1) if axis in within)
    leading = (node.shape[0], *sizes)
    plain = Builder()  # under the rules, this one could match again
    split = build.reshape(x, (*leading, *permuted(shuffled.shape, within)))
    by_phase = plain.transpose(split, (*range(len(leading)), *(len(leading) + i for i in order)))
    phases = plain.reshape(by_phase, (*leading, node.size // math.prod(leading)))
    shifts = tuple((0,) * period for period in periods)
    return build.channels_first(build.interleave(phases, shifts, woven, 1))


def _merges_heads(shuffled: Node, x: Node) -> bool:
    """Whether it merges heads: that is spelt as a 1-D shuffle is, but moves whole rows."""
    splits_rows = x.op == "reshape" and x.inputs[0].shape[-1:] != x.shape[-1:]
    return shuffled.attrs["perm"] == (0, 2, 1, 3) and shuffled.shape[1] > 1 and not splits_rows


@rule(Op("reshape", Op("transpose", Op("reshape", Value("x")), name="moved")))
def reorder_channels_in_weights(build: Rewriter, node: Node, moved: Node, x: Node) -> Node | None:
    """A convolution can make its channels in the order in which they are wanted."""
    last, (split,) = x.rank - 1, moved.inputs
    leading, perm = moved.attrs["perm"][:last], moved.attrs["perm"][last:]
    is_within_rows = x.shape == node.shape and split.shape[:last] == x.shape[:last]
    if not is_within_rows or leading != tuple(range(last)) or not node.size:
        return None
    if build.is_shared(moved) or build.is_shared(split) or not x.inputs:
        return None

    def reordered(constant: Node) -> Node:
        """Reorder a constant's channels, which lie along its first axis longer than 1."""
        rows = build.reshape(constant, (*split.shape[last:], constant.size // x.shape[-1]))
        rows = build.transpose(rows, (*(axis - last for axis in perm), len(perm)))
        return build.reshape(rows, constant.shape)

    new: dict[Node, Node] = {}
    chain = list(ancestors([x], operands_of=_by_channel))
    for each in chain:
        uses = max(1, sum(each in other.inputs for other in chain))
        if each.is_constant and each.size == x.shape[-1]:
            new[each] = reordered(each)
        elif build.is_shared(each, uses) or not (_is_layer(each) or _by_channel(each)):
            return None
        elif _is_layer(each):
            new[each] = build.rebuild(each, [each.inputs[0], reordered(each.inputs[1])])
        else:
            new[each] = build.rebuild(each, [new.get(y, y) for y in each.inputs])
    return new[x]


def _by_channel(node: Node) -> list[Node]:
    """An elementwise op's operands that vary along the channels."""
    operands = node.inputs if kind_of(node) is Kind.ELEMENTWISE else ()
    return [x for x in operands if x.shape[-1:] == node.shape[-1:]]


def _is_layer(node: Node) -> bool:
    return node.op == "conv" and node.attrs["groups"] == 1 and node.inputs[1].is_constant


@rule(Op("transpose", Op("reshape", Op("transpose", Value("x"), name="inner"), name="merged")))
def merge_shuffles(build: Rewriter, node: Node, merged: Node, inner: Node, x: Node) -> Node | None:
    """A shuffle that goes through channels-first and back is one that leaves the channels last."""
    if not node.size or not moves_last_axis(inner) or build.is_shared(merged):
        return None
    runs = list(regroupings(inner.shape, merged.shape))
    if any(len(result) > 1 for _, result in runs):
        return None
    sources = {result[0]: source for source, result in runs}
    order = [inner.attrs["perm"][y] for axis in node.attrs["perm"] for y in sources.get(axis, ())]
    if order[-1:] != [x.rank - 1]:
        return None
    units = [axis for axis in range(x.rank) if axis not in order]
    return build.reshape(build.transpose(x, (*units, *order)), node.shape)


@rule(Op("concat"))
def stack_as_transpose(build: Rewriter, node: Node) -> Node | None:
    """A stack of all of a tensor's slices, in order, moves an axis. It may be spelt as a concat."""
    cuts = [x.inputs[0] if x.op == "reshape" else x for x in node.inputs]
    first, axis = cuts[0], node.attrs["axis"]
    if first.op != "slice" or len(cuts) < 2 or not node.size:
        return None
    (x,), along = first.inputs, first.attrs["axis"]
    if node.shape[axis] != len(cuts) and (along == x.rank - 1 or axis == node.rank - 1):
        return None  # kernels gather such a concat, and could not gather the transpose
    each = [((x,), {**first.attrs, "start": i, "count": 1}) for i in range(x.shape[along])]
    if [(cut.inputs, cut.attrs) for cut in cuts] != each:
        return None
    rest, before = [a for a in range(x.rank) if a != along], math.prod(node.shape[:axis])
    places = (i for i in range(x.rank) if math.prod(permuted(x.shape, rest[:i])) == before)
    if (place := next(places, None)) is None:
        return None
    return build.reshape(build.move_axis(x, along, place), node.shape)
