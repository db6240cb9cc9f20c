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
    return _joined(build, node.inputs, axis, _MOST_OPS) if node.inputs[0].op != "slice" else None


def _joined(build: Rewriter, chunks: Sequence[Node], axis: int, depth: int) -> Node | None:
    """Return the concat of some chunks, as the same ops on what they were all cut from."""
    first = chunks[0]
    if whole := _covered(build, chunks, axis, [x.shape[axis] for x in chunks]):
        return whole
    is_alike = all((x.op, x.attrs) == (first.op, first.attrs) for x in chunks)
    if not (depth and is_alike and first.inputs) or any(map(build.is_shared, chunks)):
        return None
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
            operand = _windows_operand(build, chunks, axis) if first.op == "conv" else None
        if operand is None:
            return None
        operands.append(operand)
    whole = build.rebuild(first, operands)
    return whole if whole.shape[axis] == sum(x.shape[axis] for x in chunks) else None


def _windows_operand(build: Rewriter, convs: Sequence[Node], axis: int) -> Node | None:
    """Return the operand of convolutions of which each starts where the last one's windows end."""
    stride, low, high = (convs[0].attrs[key][axis - 1] for key in ("strides", "low", "high"))
    advances = [stride * x.shape[axis] for x in convs]
    return None if low or high else _covered(build, [x.inputs[0] for x in convs], axis, advances)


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
    return all(a.whole is b.whole and b.start == a.start + n for (a, b), n in pairs)


def _run_of(x: Node, axis: int) -> _Run:
    if x.op == "slice" and (x.attrs["axis"], x.attrs["step"]) == (axis, 1):
        whole, start, _ = _run_of(x.inputs[0], axis)
        return _Run(whole, start + x.attrs["start"], start + x.attrs["start"] + x.shape[axis])
    if x.op == "concat" and x.attrs["axis"] == axis:
        runs = [_run_of(part, axis) for part in x.inputs]
        if _are_in_step(runs, [part.shape[axis] for part in x.inputs]):
            return runs[0]._replace(stop=runs[-1].stop)
    return _Run(x, 0, x.shape[axis])
