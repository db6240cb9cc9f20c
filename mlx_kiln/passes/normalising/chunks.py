"""A rule that joins the chunks in which an app runs a layer to save memory.

Whole, the layer fuses with its neighbours and nothing is copied. If memory needs it, it is split
again, together with them.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from mlx_kiln.ir import Kind, Node, kind_of
from mlx_kiln.ir.row_regions import ROW_NORMS
from mlx_kiln.ir.rows import Rows, part_of
from mlx_kiln.ir.types import with_size
from mlx_kiln.passes.matching.patterns import Op
from mlx_kiln.passes.matching.rewriter import Rewriter, rule

_MOST_OPS = 8
"""From a chunk's slice to the concat."""


class _Run(NamedTuple):
    """Neighbouring rows of a value."""

    whole: Node
    start: int
    stop: int


@rule(Op("concat"))
def join_chunks(build: Rewriter, node: Node) -> Node | None:
    axis = node.attrs["axis"]
    if axis == node.rank - 1 or not all(x.size for x in node.inputs) or build.settings.is_exact:
        return None
    chunks = [_cropped(build, x, axis) for x in node.inputs]
    return _joined(build, chunks, axis, _MOST_OPS) if chunks[0].op != "slice" else None


def _cropped(build: Rewriter, x: Node, axis: int) -> Node:
    """Return a chunk whose overlap is cut off afterwards, as ops that never compute that."""
    whole, start, stop = _run_of(x, axis)
    if x.op != "slice" or whole is not x.inputs[0] or build.is_shared(whole) or build.is_shared(x):
        return x
    is_layer = whole.op == "conv" or kind_of(whole) is Kind.ELEMENTWISE
    if not (is_layer and (part := part_of(whole, Rows(axis, start, stop)))):
        return x
    operands = list(whole.inputs)
    for index, read in part.reads.items():
        operands[index] = build.slice(operands[index], read.axis, read.start, read.height)
    return build.rebuild(whole, operands, **part.changes)


def _joined(build: Rewriter, chunks: Sequence[Node], axis: int, depth: int) -> Node | None:
    """Return the concat of some chunks, as the same ops on what they were all cut from."""
    if whole := _covered(build, chunks, axis, [x.shape[axis] for x in chunks]):
        return whole
    chunks = [_cropped(build, x, axis) for x in chunks]
    first = chunks[0]
    if all(x.op == "conv" for x in chunks) and 0 < axis < first.rank - 1:
        return None if any(map(build.is_shared, chunks)) else _joined_windows(build, chunks, axis)
    is_alike = all((x.op, x.attrs) == (first.op, first.attrs) for x in chunks)
    if not (depth and is_alike and first.inputs) or any(map(build.is_shared, chunks)):
        return None
    if first.op == "transpose":
        inner = _joined(build, [x.inputs[0] for x in chunks], first.attrs["perm"][axis], depth - 1)
        return inner and build.rebuild(first, [inner])
    if axis == first.rank - 1 and kind_of(first) is not Kind.ELEMENTWISE:
        return _joined_groups(build, chunks, depth) if first.op == "group_norm" else None
    operands = []
    for index, column in enumerate(zip(*(x.inputs for x in chunks), strict=True)):
        is_common = len(set(column)) == 1
        if kind_of(first) is Kind.ELEMENTWISE:
            lengths = [(1, *x.shape)[max(0, axis + 1 + x.rank - first.rank)] for x in column]
            is_cut = column[0].rank == first.rank and lengths == [x.shape[axis] for x in chunks]
            if is_common and lengths[0] == 1:
                operand: Node | None = column[0]
            else:
                operand = _joined(build, column, axis, depth - 1) if is_cut else None
        elif index:
            operand = column[0] if is_common else None
        elif first.op in ROW_NORMS or (first.op in ("group_norm", "conv") and axis == 0):
            operand = _joined(build, column, axis, depth - 1)
        else:
            operand = None
        if operand is None:
            return None
        operands.append(operand)
    whole = build.rebuild(first, operands)
    return whole if whole.shape[axis] == sum(x.shape[axis] for x in chunks) else None


def _joined_groups(build: Rewriter, norms: Sequence[Node], depth: int) -> Node | None:
    """Return one norm for those that each take as many of an image's groups."""
    images, *affine = zip(*(x.inputs for x in norms), strict=True)
    is_even = len({x.type for x in norms}) == 1 and all(
        len({x.type for x in y}) == 1 for y in affine
    )
    if not (is_even and (image := _joined(build, images, norms[0].rank - 1, depth - 1))):
        return None
    vectors = (build.emit("concat", *parts, axis=0) for parts in affine)
    return build.rebuild(norms[0], [image, *vectors], groups=len(norms) * norms[0].attrs["groups"])


def _joined_windows(build: Rewriter, convs: Sequence[Node], axis: int) -> Node | None:
    """Return one convolution for those of which each starts where the last one's windows end."""
    first, stride = convs[0], convs[0].attrs["strides"][axis - 1]
    low, high = first.attrs["low"], convs[-1].attrs["high"]
    for number, x in enumerate(convs):
        # Only the two ends may be padded along the axis.
        pads = {"low": low if number == 0 else with_size(low, axis - 1, 0)}
        pads["high"] = high if number == len(convs) - 1 else with_size(high, axis - 1, 0)
        if x.inputs[1] is not first.inputs[1] or x.attrs != {**first.attrs, **pads}:
            return None
    advances = [stride * x.shape[axis] - x.attrs["low"][axis - 1] for x in convs]
    image = _covered(build, [x.inputs[0] for x in convs], axis, advances)
    whole = image and build.rebuild(first, [image, first.inputs[1]], high=high)
    return whole if whole and whole.shape[axis] == sum(x.shape[axis] for x in convs) else None


def _covered(
    build: Rewriter, parts: Sequence[Node], axis: int, advances: Sequence[int]
) -> Node | None:
    """Return all the rows of some runs of one value, if each starts so far past the one before."""
    runs = [_run_of(x, axis) for x in parts]
    if not _are_in_step(runs, advances):
        return None
    return build.slice(runs[0].whole, axis, runs[0].start, runs[-1].stop - runs[0].start)


def _are_in_step(runs: Sequence[_Run], advances: Sequence[int]) -> bool:
    pairs = zip(pairwise(runs), advances, strict=False)
    return all(
        a.whole is b.whole and a.start <= a.start + n == b.start and a.stop <= b.stop
        for (a, b), n in pairs
    )


def _run_of(x: Node, axis: int) -> _Run:
    if x.op == "slice" and (x.attrs["axis"], x.attrs["step"]) == (axis, 1):
        whole, start, _ = _run_of(x.inputs[0], axis)
        return _Run(whole, start + x.attrs["start"], start + x.attrs["start"] + x.shape[axis])
    if x.op == "concat" and x.attrs["axis"] == axis:
        runs = [_run_of(part, axis) for part in x.inputs]
        if _are_in_step(runs, [part.shape[axis] for part in x.inputs]):
            return runs[0]._replace(stop=runs[-1].stop)
    return _Run(x, 0, x.shape[axis])
