"""Which rows of its operands each op needs, to make some rows of its result.

A row is one index along an axis other than the last. Strips and ranks both follow these rules.
An op with no rule, or whose rule declines an axis, is never divided along it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_kiln.ir import OPS, Array, DType, Kind, Node
from mlx_kiln.ir.ops.movement import phase_length, with_size
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.passes.select_conv import is_generated


class Rows(NamedTuple):
    axis: int
    start: int
    stop: int

    @property
    def height(self) -> int:
        return self.stop - self.start


def all_rows(node: Node, axis: int) -> Rows:
    return Rows(axis, 0, node.shape[axis])


@dataclass(frozen=True)
class Part:
    """The same op on less of its operands."""

    reads: Mapping[int, Rows]
    """By the operand's position. The others are read whole."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    """To the attributes."""
    surplus: int = 0
    """Rows that it makes before those that were asked for. It may make some after them, too."""
    tables: Mapping[int, Array] = field(default_factory=dict)
    """Constants that take the place of operands."""


Rule = Callable[[Node, Rows], Part | None]
_RULES: dict[str, Rule] = {}


def part_of(node: Node, rows: Rows) -> Part | None:
    """Whether there is one depends on the axis alone, never on the range."""
    divisible = 0 <= rows.axis < node.rank - 1 and node.shape[rows.axis] > 1
    if not divisible or node.op not in _RULES or not all(x.size for x in (node, *node.inputs)):
        return None
    return _RULES[node.op](node, rows)


def _rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _aligned(node: Node, rows: Rows, operands: range) -> dict[int, Rows]:
    """The same rows of each of these operands, unless it is broadcast along them."""
    axes = {i: rows.axis - node.rank + node.inputs[i].rank for i in operands}
    return {
        i: rows._replace(axis=axis)
        for i, axis in axes.items()
        if axis >= 0 and node.inputs[i].shape[axis] > 1
    }


@_rule(*(name for name, op in OPS.items() if op.kind is Kind.ELEMENTWISE))
def _elementwise(node: Node, rows: Rows) -> Part:
    return Part(_aligned(node, rows, range(len(node.inputs))))


@_rule("layer_norm", "rms_norm", "l2_norm", "softmax")
def _row_by_row(node: Node, rows: Rows) -> Part:
    return Part({0: rows})


@_rule("group_norm")
def _group_norm(node: Node, rows: Rows) -> Part | None:
    """Only its second pass is local. `split` gathers the statistics that that is given."""
    if node.choice:  # PyTorch's order runs through each whole channel in turn
        return None
    return Part({0: rows}) if rows.axis > 0 and node.dtype is not DType.f64 else None


@_rule("reduce")
def _reduce(node: Node, rows: Rows) -> Part:
    return Part({0: rows})  # a reduced axis has one row, so it is never asked for


@_rule("concat")
def _concat(node: Node, rows: Rows) -> Part | None:
    if rows.axis == node.attrs["axis"]:
        return None
    return Part(dict.fromkeys(range(len(node.inputs)), rows))


@_rule("broadcast")
def _broadcast(node: Node, rows: Rows) -> Part:
    shape = with_size(node.shape, rows.axis, rows.height)
    return Part(_aligned(node, rows, range(1)), {"shape": shape})


@_rule("transpose")
def _transpose(node: Node, rows: Rows) -> Part:
    return Part({0: rows._replace(axis=node.attrs["perm"][rows.axis])})


@_rule("slice")
def _slice(node: Node, rows: Rows) -> Part | None:
    if rows.axis != node.attrs["axis"]:
        return Part({0: rows})
    start, step = node.attrs["start"], node.attrs["step"]
    read = Rows(rows.axis, start + rows.start * step, start + (rows.stop - 1) * step + 1)
    return Part({0: read}, {"start": 0, "count": rows.height}) if step > 0 else None


@_rule("reshape")
def _reshape(node: Node, rows: Rows) -> Part | None:
    """Needs an axis of the operand that has as many elements before it."""
    shape, outer = node.inputs[0].shape, math.prod(node.shape[: rows.axis])
    axes = [a for a, size in enumerate(shape) if size > 1 and math.prod(shape[:a]) == outer]
    if not axes:
        return None
    common = math.gcd(shape[axes[0]], node.shape[rows.axis])
    theirs, ours = shape[axes[0]] // common, node.shape[rows.axis] // common
    first, last = rows.start // ours, ceil_div(rows.stop, ours)
    changes = {"shape": with_size(node.shape, rows.axis, (last - first) * ours)}
    part = Part({0: Rows(axes[0], first * theirs, last * theirs)}, changes, rows.start % ours)
    return part if common > 1 else None


@_rule("upsample")
def _upsample(node: Node, rows: Rows) -> Part:
    factor = node.attrs["factors"][rows.axis]
    read = Rows(rows.axis, rows.start // factor, ceil_div(rows.stop, factor))
    return Part({0: read}, surplus=rows.start % factor)


@_rule("interleave")
def _interleave(node: Node, rows: Rows) -> Part:
    if rows.axis == 0:
        return Part({0: rows})
    shifts = node.attrs["shifts"][rows.axis - 1]
    first, surplus = divmod(rows.start, len(shifts))
    size = surplus + rows.height
    count = phase_length(shifts, size)
    sizes = with_size(node.attrs["sizes"], rows.axis - 1, size)
    return Part({0: Rows(rows.axis, first, first + count)}, {"sizes": sizes}, surplus)


@_rule("pad")
def _pad(node: Node, rows: Rows) -> Part:
    axis, size = rows.axis, node.inputs[0].shape[rows.axis]
    start, stop = (row - node.attrs["low"][axis] for row in (rows.start, rows.stop))
    low, high = max(0, -start), max(0, stop - size)
    mirrored = node.attrs["mode"] == "reflect"
    first = max(0, min(start, size - 1 - mirrored * high))
    last = min(size, max(stop, 1 + mirrored * low))
    pads = {"low": low, "high": high}
    changes = {side: with_size(node.attrs[side], axis, width) for side, width in pads.items()}
    return Part({0: Rows(axis, first, last)}, changes, start - first + low)


@_rule("take")
def _take(node: Node, rows: Rows) -> Part | None:
    if node.inputs[1].rank != 1:
        return None
    return _through_tables(node, rows, [1]) if rows.axis == node.attrs["axis"] else Part({0: rows})


@_rule("resample")
def _resample(node: Node, rows: Rows) -> Part | None:
    if rows.axis not in node.attrs["axes"]:
        return Part({0: rows})
    first = 1 + 2 * node.attrs["axes"].index(rows.axis)
    return _through_tables(node, rows, [first, first + 1])


def _through_tables(node: Node, rows: Rows, positions: list[int]) -> Part | None:
    """The first of these operands holds indices. The last axis of each runs over the rows."""
    tables = [node.inputs[position] for position in positions]
    if not all(table.is_constant for table in tables) or tables[0].constant.numpy().min() < 0:
        return None
    indices, *others = (table.constant.numpy()[..., rows.start : rows.stop] for table in tables)
    read = Rows(rows.axis, int(indices.min()), int(indices.max()) + 1)
    return Part(
        {0: read}, tables=dict(zip(positions, [indices - read.start, *others], strict=True))
    )


def _under_windows(node: Node, rows: Rows, taps: int) -> tuple[int, int]:
    stride, gap = (node.attrs[key][rows.axis - 1] for key in ("strides", "dilations"))
    return rows.start * stride, (rows.stop - 1) * stride + (taps - 1) * gap + 1


@_rule("pool")
def _pool(node: Node, rows: Rows) -> Part:
    if rows.axis == 0:
        return Part({0: rows})
    taps = node.attrs["window"][rows.axis - 1]
    return Part({0: Rows(rows.axis, *_under_windows(node, rows, taps))})


@_rule("conv")
def _conv(node: Node, rows: Rows) -> Part | None:
    if rows.axis == 0:
        return Part({0: rows})
    (x, weight), axis = node.inputs, rows.axis - 1
    size, taps = x.shape[rows.axis], weight.shape[rows.axis]
    reach = (taps - 1) * node.attrs["dilations"][axis]
    if max(node.attrs["low"][axis], node.attrs["high"][axis]) > reach:
        return None  # some windows hold only padding
    start, stop = (row - node.attrs["low"][axis] for row in _under_windows(node, rows, taps))
    low, high, surplus = max(0, -start), max(0, stop - size), 0
    if node.choice and not is_generated(node) and node.attrs["strides"][axis] == 1:
        # The libraries' fast paths are for equal padding, and the rows that it adds are dropped.
        surplus = max(0, high - low)
        low = high = max(low, high)
    pads = {"low": low, "high": high}
    changes = {side: with_size(node.attrs[side], axis, width) for side, width in pads.items()}
    return Part({0: Rows(rows.axis, max(0, start), min(size, stop))}, changes, surplus)


@_rule("matmul")
def _matmul(node: Node, rows: Rows) -> Part:
    is_batch = rows.axis < node.rank - 2
    return Part(_aligned(node, rows, range(2 if is_batch else 1)))


@_rule("attention")
def _attention(node: Node, rows: Rows) -> Part | None:
    """Some of the queries, against every key."""
    if rows.axis != 1:
        return None
    is_masked_by_query = len(node.inputs) > 3 and node.inputs[3].shape[2] > 1
    return Part({0: rows, 3: rows._replace(axis=2)} if is_masked_by_query else {0: rows})
