"""Divides a graph into sweeps, each of which makes one tensor a strip at a time.

A tensor that is *stored* is made once, by its own sweep. Any other is computed again by each strip
that reads it, with just the halo that that strip needs.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

from mlx_kiln.ir import Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.rows import Part, Rows, all_rows, part_of
from mlx_kiln.ir.table import is_view

_SETTING_AXES = ("conv", "overlap_add")
"""These take their own axis, whatever their readers would like, which may be a short batch."""


@dataclass(frozen=True, eq=False)
class Sweep:
    """The nodes that make one stored tensor from others."""

    nodes: tuple[Node, ...]
    """What it computes, operands first. The last is its target."""
    reads: tuple[Node, ...]
    """The stored tensors that it starts from."""
    axis: int | None
    """None if it cannot be divided, or moves no data."""

    @property
    def target(self) -> Node:
        return self.nodes[-1]

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else self.target.shape[self.axis]

    def parts(self, rows: Rows) -> dict[Node, list[tuple[Rows, Part]]]:
        """What each node contributes to these rows of the target, from its first rows to its last.

        That is one range, unless the rows come from places apart, as under circular padding. A node
        on the other side of a concat contributes none.
        """
        wanted, parts = {self.target: [rows]}, {}
        for node in reversed(self.nodes):
            ranges = _merged(wanted.get(node, []))
            parts[node] = [piece for each in ranges for piece in _pieces(node, each)]
            for _, part in parts[node]:
                for index, read in part.reads.items():
                    wanted.setdefault(node.inputs[index], []).append(read)
        return parts

    def rows_read(self, x: Node, rows: Rows) -> Rows | None:
        """From the first to the last that is read of a stored tensor, for these of the target."""
        reads = [
            read
            for node, pieces in self.parts(rows).items()
            for _, part in pieces
            for index, read in part.reads.items()
            if node.inputs[index] is x
        ]
        return reduce(_hull, reads) if reads else None


def _hull(one: Rows, other: Rows) -> Rows:
    return Rows(one.axis, min(one.start, other.start), max(one.stop, other.stop))


def _merged(ranges: Iterable[Rows]) -> list[Rows]:
    """The same rows in order, as ranges that do not touch."""
    merged: list[Rows] = []
    for rows in sorted(ranges):
        touches = merged and rows.start <= merged[-1].stop
        merged.append(_hull(merged.pop(), rows) if touches else rows)
    return merged


def _pieces(node: Node, rows: Rows) -> list[tuple[Rows, Part]]:
    """The rows, cut at their seams, each with how the node makes it."""
    part = part_of(node, rows)
    assert part is not None
    if not part.seams:
        return [(rows, part)]
    ranges = pairwise([rows.start, *part.seams, rows.stop])
    return [piece for ends in ranges for piece in _pieces(node, Rows(rows.axis, *ends))]


def divided(rows: Rows, count: int) -> list[Rows]:
    """Nearly equal strips. Edges on multiples of 4 or 2 suit Winograd's tiles, and phases."""
    count = min(count, rows.height)
    grain = next((n for n in (4, 2) if rows.height >= n * n * count), 1)
    edges = [(rows.start + rows.height * i // count) // grain * grain for i in range(1, count)]
    return [Rows(rows.axis, *ends) for ends in pairwise([rows.start, *edges, rows.stop])]


class Sweeps:
    """A graph's sweeps, and the axis of each tensor's strips. `whole_ops` are never divided."""

    def __init__(self, graph: Graph, whole_ops: Container[str] = ()) -> None:
        self.graph, self._whole_ops = graph, whole_ops
        self.axes: dict[Node, int] = {}
        self.joined = {*graph.inputs, *graph.outputs}
        """The tensors that must be in one piece."""
        self._choose_axes()
        ends = {self._end_of_epilogue(node) for node in graph.nodes if traits(node).costly}
        self.optional = frozenset(ends - self.joined)
        """The tensors that are better stored, but could be computed again."""

    def of(self, target: Node, stored: Container[Node]) -> Sweep:
        nodes = tuple(ancestors([target], (), lambda n: [x for x in n.inputs if x not in stored]))
        reads = dict.fromkeys(x for node in nodes for x in node.inputs if x in stored)
        is_free = all(map(is_view, nodes)) and target in self.joined
        return Sweep(nodes, tuple(reads), None if is_free else self.axes.get(target))

    def stored(self, recomputed: frozenset[Node]) -> set[Node]:
        return self.joined | (self.optional - recomputed)

    def _choose_axes(self) -> None:
        """Users first, so that a tensor is divided as they read it."""
        asked: dict[Node, list[int]] = {}
        for node in reversed(self.graph.nodes):
            wishes = asked.get(node, [])
            own = tuple(_own_axes(node))
            choices = (*own, *wishes) if node.op in _SETTING_AXES else (*wishes, *own)
            parts = (
                (axis, part_of(node, all_rows(node, axis)))
                for axis in choices
                if node.op not in self._whole_ops
                # A single row is no use as a sweep of its own, but its readers' can compute it.
                and (node.shape[axis] > 1 or (set(wishes) == {axis} and node not in self.joined))
            )
            axis, part = next((found for found in parts if found[1]), (-1, None))
            if part:
                self.axes[node] = axis
            if not part or any(wish != axis for wish in wishes):
                self.joined.add(node)
            for index, operand in enumerate(node.inputs):
                if part and index in part.reads:
                    asked.setdefault(operand, []).append(part.reads[index].axis)
                else:
                    self.joined.add(operand)

    def _end_of_epilogue(self, node: Node) -> Node:
        while node not in self.joined and len(users := self.graph.users[node]) == 1:
            user = users[0]
            follows = kind_of(user) is Kind.ELEMENTWISE and user.size == node.size
            if not (follows or user.op in ("interleave", "reshape")) or user not in self.axes:
                break
            node = user
        return node


def _own_axes(node: Node) -> Iterator[int]:
    """The outermost spatial axis, whose strips are contiguous, unless it is far the shorter."""
    if node.op == "transpose":
        yield from map(node.attrs["perm"].index, _own_axes(node.inputs[0]))
    axes = range(node.rank > 2, node.rank - 1)
    longest = max((node.shape[axis] for axis in axes), default=0)
    yield from sorted(axes, key=lambda axis: 3 * node.shape[axis] < longest)
    yield from range(node.rank > 2)
