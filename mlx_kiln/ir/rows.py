"""Rows of a tensor, and the terms in which an op says which rows of its operands it needs.

A row is one index along an axis other than the last. An op with no `part`, or whose `part`
declines an axis, is never divided along it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.table import Kind, kind_of, traits
from mlx_kiln.ir.types import Array


class Rows(NamedTuple):
    axis: int
    start: int
    stop: int

    @property
    def height(self) -> int:
        return self.stop - self.start

    def moved(self, by: int) -> Rows:
        return Rows(self.axis, self.start + by, self.stop + by)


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
    seams: tuple[int, ...] = ()
    """Where these rows must be cut, since each side comes from another place. Only a part with
    no seams can be built."""
    is_copy: bool = False
    """Whether the rows are just those that it reads of its one operand, so that no op is needed."""


def part_of(node: Node, rows: Rows) -> Part | None:
    """How a node makes these rows. Whether it can depends on the axis, never on the range."""
    rule = traits(node).part
    # One row that is sliced off, as for circular padding, leaves its operand in strips.
    may_be_one_row = node.op == "slice" or kind_of(node) is Kind.ELEMENTWISE
    divisible = 0 <= rows.axis < node.rank - 1 and (node.shape[rows.axis] > 1 or may_be_one_row)
    if not divisible or rule is None or not all(x.size for x in (node, *node.inputs)):
        return None
    return rule(node, rows)


def same_rows(node: Node, rows: Rows) -> Part:
    """The `part` of an op that makes each row from the same row of its first operand."""
    return Part({0: rows})


def aligned_rows(node: Node, rows: Rows, operands: range) -> dict[int, Rows]:
    """The same rows of each of these operands, unless it is broadcast along them."""
    axes = {i: rows.axis - node.rank + node.inputs[i].rank for i in operands}
    return {
        i: rows._replace(axis=axis)
        for i, axis in axes.items()
        if axis >= 0 and node.inputs[i].shape[axis] == node.shape[rows.axis]
    }


def through_tables(node: Node, rows: Rows, positions: list[int]) -> Part | None:
    """The first of these operands holds indices. The last axis of each runs over the rows."""
    tables = [node.inputs[position] for position in positions]
    if not all(table.is_constant for table in tables) or tables[0].constant.numpy().min() < 0:
        return None
    indices, *others = (table.constant.numpy()[..., rows.start : rows.stop] for table in tables)
    read = Rows(rows.axis, int(indices.min()), int(indices.max()) + 1)
    return Part(
        {0: read}, tables=dict(zip(positions, [indices - read.start, *others], strict=True))
    )


def under_windows(node: Node, rows: Rows, taps: int) -> tuple[int, int]:
    stride, gap = (node.attrs[key][rows.axis - 1] for key in ("strides", "dilations"))
    return rows.start * stride, (rows.stop - 1) * stride + (taps - 1) * gap + 1
