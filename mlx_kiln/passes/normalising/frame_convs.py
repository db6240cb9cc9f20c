"""Rules that raise a conv3d which is written as a conv2d for each frame, or for each depth tap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlx_kiln.ir import Builder, Kind, Node, Shape, kind_of
from mlx_kiln.ir.ops.conv import WINDOW_ATTRS
from mlx_kiln.ir.ops.movement import permuted
from mlx_kiln.ir.types import with_size
from mlx_kiln.passes.matching.patterns import ANY, Op
from mlx_kiln.passes.matching.rewriter import Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.simplify import TIDYING

_DEEPEST = 24
"""Ops between a frame's convolutions and the stack."""


class _Frames(NamedTuple):
    """Neighbouring frames of a clip, as a conv2d reads them: with their channels side by side."""

    clip: Node
    order: Shape
    """The clip's axes as batch, time, height, width and channels, with unit axes anywhere."""
    time: int
    length: int
    start: int


@rule(Op("concat"))
def raise_stacked_frames(build: Rewriter, node: Node) -> Node | None:
    """The same layer on evenly spaced frames of a clip, stacked, is a conv3d of the clip."""
    axis = node.attrs["axis"]
    if node.rank != 5 or len(node.inputs) < 2 or not node.size:
        return None
    frames = [x.inputs[0] if x.op == "reshape" else x for x in node.inputs]
    if {x.shape for x in frames} != {(*node.shape[:axis], *node.shape[axis + 1 :])}:
        return None
    stacked = _stacked(build, tuple(frames), _DEEPEST, {})
    return stacked and build.move_axis(stacked, 1, axis)


def _stacked(
    build: Builder, frames: tuple[Node, ...], depth: int, known: dict[tuple[Node, ...], Node]
) -> Node | None:
    """Return these values of rank 4 stacked along axis 1, if they differ only in their frames."""
    first = frames[0]
    is_alike = all((x.op, x.attrs, x.type) == (first.op, first.attrs, first.type) for x in frames)
    if not (depth and is_alike and first.rank == 4):
        return None
    if first.op == "conv":
        return _as_volume(build, frames)
    is_relaid = first.op == "transpose" and first.attrs["perm"][0] == 0
    if not (is_relaid or kind_of(first) is Kind.ELEMENTWISE):
        return None
    operands = []
    for column in zip(*(x.inputs for x in frames), strict=True):
        if len(set(column)) == 1:
            batch, *rest = build.with_rank(column[0], 4).shape
            operands.append(build.reshape(column[0], (batch, 1, *rest)))
        elif operand := known.get(column) or _stacked(build, column, depth - 1, known):
            operands.append(known.setdefault(column, operand))
        else:
            return None
    if is_relaid:
        return build.transpose(operands[0], (0, 1, *(x + 1 for x in first.attrs["perm"][1:])))
    return build.rebuild(first, operands)


def _as_volume(build: Builder, convs: Sequence[Node]) -> Node | None:
    (x, weight), attrs = convs[0].inputs, convs[0].attrs
    found = [frames for conv in convs if (frames := _frames_of(conv.inputs[0]))]
    if len(found) < len(convs) or {conv.inputs[1] for conv in convs} != {weight}:
        return None
    clip, order, time, count, start = found[0]
    step = found[1].start - start
    expected = [found[0]._replace(start=start + step * i) for i in range(len(found))]
    if step < 1 or found != expected or (count > 1 and attrs["groups"] > 1):
        return None
    shape = (x.shape[0], clip.shape[time], *x.shape[1:3], x.shape[3] // count)
    volume = build.reshape(build.transpose(clip, order), shape)
    volume = build.slice(volume, 1, start, step * (len(convs) - 1) + count)
    by_tap = build.reshape(weight, (*weight.shape[:3], count, weight.shape[3] // count))
    along = zip(WINDOW_ATTRS, (step, 1, 0, 0), strict=True)
    changes = {key: (value, *attrs[key]) for key, value in along}
    return build.rebuild(convs[0], [volume, build.move_axis(by_tap, 3, 1)], **changes)


def _frames_of(x: Node) -> _Frames | None:
    """Follow a conv2d's operand back to a slice, through views that split no axis."""
    views: list[Node] = []
    while x.op in ("reshape", "transpose"):
        views, x = [x, *views], x.inputs[0]
    if x.op != "slice" or x.attrs["step"] != 1 or not views:
        return None
    groups = [[axis] * (size > 1) for axis, size in enumerate(x.shape)]
    for view in views:
        if view.op == "transpose":
            groups = [groups[axis] for axis in view.attrs["perm"]]
            continue
        axes, groups = [axis for group in groups for axis in group], []
        for size in view.shape:
            groups.append([])
            while math.prod(permuted(x.shape, groups[-1])) < size:
                groups[-1].append(axes.pop(0))
            if math.prod(permuted(x.shape, groups[-1])) != size:
                return None
    time, (batch, height, width, channels) = x.attrs["axis"], groups
    if x.shape[time] > 1 and channels[:1] != [time]:
        return None
    order = [*batch, time, *height, *width, *(axis for axis in channels if axis != time)]
    for axis in (axis for axis in range(x.rank) if axis not in order):
        order.insert(min(axis, len(order)), axis)
    return _Frames(x.inputs[0], tuple(order), time, x.shape[time], x.attrs["start"])


raise_frames = rewriting(*TIDYING, raise_stacked_frames)
_TAPS = [Op("conv", Op("slice"), ANY, name=name) for name in ("one", "other")]


@rule(Op("add", *_TAPS))
def merge_depth_taps(build: Rewriter, node: Node, one: Node, other: Node) -> Node | None:
    """A sum of layers whose windows follow each other along axis 1 is one layer."""
    (x, weight), (later, more) = one.inputs, other.inputs
    if (one.attrs, one.type) != (other.attrs, other.type) or build.settings.is_exact:
        return None
    if one.rank < 3 or x.inputs != later.inputs or build.is_shared(one) or build.is_shared(other):
        return None
    is_plain = [one.attrs[key][0] for key in WINDOW_ATTRS[1:]] == [1, 0, 0]
    are_runs = all((y.attrs["axis"], y.attrs["step"]) == (1, 1) for y in (x, later))
    are_alike = with_size(weight.shape, 1, 0) == with_size(more.shape, 1, 0)
    follows = later.attrs["start"] == x.attrs["start"] + weight.shape[1]
    if not (is_plain and are_runs and are_alike and follows and weight.dtype is more.dtype):
        return None
    build.absorb(one, other)
    both = build.slice(x.inputs[0], 1, x.attrs["start"], weight.shape[1] + later.shape[1])
    return build.emit("conv", both, build.emit("concat", weight, more, axis=1), **one.attrs)
