"""Divides a graph into sweeps, each of which makes one tensor a strip at a time.

A tensor that is *stored* is made once, by its own sweep. Any other is computed again by each strip
that reads it, with just the halo that that strip needs.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from mlx_kiln.ir import Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.movement import needs_tiled_copy, only_splits
from mlx_kiln.ir.rows import Part, Rows, all_rows, part_of
from mlx_kiln.ir.table import is_view

_SETTING_AXES = ("conv", "overlap_add")
"""These take their own axis, unless their readers would like a long one."""
_LONG_ENOUGH = 8
"""The rows from which an axis is worth dividing along, where there is another."""
_MOST_READERS = 8
"""A tensor with more is stored, however cheap. A loop over its frames would make it for each."""


@dataclass(frozen=True, eq=False)
class Sweep:
    """The nodes that make one stored tensor from others."""

    nodes: tuple[Node, ...]
    """What it computes, operands first. The last is its target."""
    reads: tuple[Node, ...]
    """The stored tensors that it starts from."""
    axis: int | None
    """None if it cannot be divided, or moves no data."""
    spanning_norms: tuple[Node, ...]
    """Its group norms whose statistics span the strips. Others take whole images or frames."""
    stores: bool = True
    """False if its strips only give a norm its moments."""

    @property
    def target(self) -> Node:
        return self.nodes[-1]

    @property
    def rows(self) -> int:
        return 1 if self.axis is None else self.target.shape[self.axis]

    @property
    def normalises_frames(self) -> bool:
        """Whether its main work is a norm of whole frames, which no band of them could do."""
        norms = (x for x in self.nodes if x.op == "group_norm" and x not in self.spanning_norms)
        return any(norms) and not any(traits(x).costly for x in self.nodes)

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

    def rows_read(self, rows: Rows) -> dict[Node, Rows]:
        """From the first to the last that is read of each value, for these rows of the target."""
        found: dict[Node, Rows] = {}
        for node, pieces in self.parts(rows).items():
            for index, read in (each for _, part in pieces for each in part.reads.items()):
                x = node.inputs[index]
                found[x] = _hull(found.get(x, read), read)
        return found

    @cached_property
    def wrapped(self) -> frozenset[Node]:
        """The stored tensors that it does not read from first to last, as for circular padding."""
        if self.axis is None or not any(x.op in ("concat", "take") for x in self.nodes):
            return frozenset()
        places = (0, self.rows // 2, self.rows - 1)
        reads = [self.rows_read(Rows(self.axis, row, row + 1)) for row in places]
        pairs = ((x, a[x], b[x]) for a, b in pairwise(reads) for x in a.keys() & b.keys())
        return frozenset(
            x for x, one, next_ in pairs if one.stop > next_.stop or one.start > next_.start
        )

    @cached_property
    def measured(self) -> frozenset[Node]:
        """The stored tensors on all of whose rows its norms' statistics depend."""
        operands, own = [x.inputs[0] for x in self.spanning_norms], {*self.nodes}
        behind = ancestors(operands, operands_of=lambda x: x.inputs if x in own else ())
        return frozenset(behind).intersection(self.reads)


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


def _is_free(node: Node) -> bool:
    merges_moved_axes = (
        node.op == "reshape" and node.inputs[0].op == "transpose" and not only_splits(node)
    )
    return is_view(node) and not merges_moved_axes


def band_axis(strip: Node, axis: int) -> int | None:
    """Return the axis along which a strip can be divided again."""
    longer = (x for x in range(axis + 1, strip.rank - 1) if strip.shape[x] >= _LONG_ENOUGH)
    return next(longer, None)


class Sweeps:
    """A graph's sweeps, and the axis of each tensor's strips. `whole_ops` are never divided.

    A tensor takes the axis that its readers do. Otherwise it takes its outermost spatial one, whose
    strips are contiguous. If that is far the shorter, it does so only where it `prefers_outermost`.
    Only then is a group norm divided into whole frames, since rows of them can be thinner.
    `epilogue_norms` are those that the convolution before them can apply.
    """

    def __init__(
        self,
        graph: Graph,
        whole_ops: Container[str] = (),
        epilogue_norms: Container[Node] = (),
        *,
        prefers_outermost: bool = False,
        output_axis: int | None = None,
    ) -> None:
        self.graph, self._whole_ops, self._prefers_outermost = graph, whole_ops, prefers_outermost
        self._epilogue_norms = epilogue_norms
        self.axes: dict[Node, int] = {}
        self.read_whole = set(graph.inputs)
        """The tensors that some reader cannot take in strips."""
        # An output's last transpose stays a view, so that no layout is changed twice between calls.
        results = (x.inputs[0] if x.op == "transpose" else x for x in graph.outputs)
        self._results = {*results, *graph.outputs}
        self._choose_axes(output_axis)
        self.joined = self.read_whole | self._results
        """The tensors that must be in one piece."""
        by_frame = (x for x, axis in self.axes.items() if x.op == "group_norm" and not axis)
        costly = (node for node in graph.nodes if traits(node).costly)
        ends = set(map(self._end_of_epilogue, (*costly, *by_frame)))
        ends |= {x for x in self.axes if x.inputs and len(graph.users[x]) > _MOST_READERS}
        self.optional = frozenset(ends - self.joined)
        """The tensors that are better stored, but could be computed again."""
        self._orders: dict[frozenset[Node], list[Sweep]] = {}
        self._known: dict[tuple[tuple[Node, ...], bool], Sweep] = {}

    def of(self, target: Node, stored: Container[Node], *, stores: bool = True) -> Sweep:
        nodes = tuple(ancestors([target], (), lambda n: [x for x in n.inputs if x not in stored]))
        if (nodes, stores) not in self._known:
            reads = tuple(dict.fromkeys(x for node in nodes for x in node.inputs if x in stored))
            is_free = all(map(_is_free, nodes)) and target in self.joined
            axis = None if is_free else self.axes.get(target)
            norms = tuple(filter(self._spans_strips, nodes))
            self._known[nodes, stores] = Sweep(nodes, reads, axis, norms, stores)
        return self._known[nodes, stores]

    def in_order(self, recomputed: frozenset[Node] = frozenset()) -> list[Sweep]:
        """Return the sweeps, if these optional tensors are not stored."""
        if recomputed not in self._orders:
            stored, order = self.joined | (self.optional - recomputed), []
            for node in (x for x in self.graph.nodes if not x.is_constant):
                if self._spans_strips(node) and node.inputs[0] not in stored:
                    order.append(self.of(node.inputs[0], stored, stores=False))
                if node in stored:
                    order.append(self.of(node, stored))
            self._orders[recomputed] = self._side_results_early(order)
        return self._orders[recomputed]

    def flows(self, x: Node, reader: Sweep) -> bool:
        """Whether a sweep can start on a stored tensor of which only some strips are made."""
        if reader.axis is None or x in self.read_whole:
            return False
        return x not in reader.measured and x not in reader.wrapped

    def _spans_strips(self, node: Node) -> bool:
        return node.op == "group_norm" and self.axes.get(node, 0) > 0

    def _side_results_early(self, order: list[Sweep]) -> list[Sweep]:
        """Make a cheap output, such as an app's cache, as early as can be, to free its operand."""
        places: dict[Node, float] = {}

        def place(number: int, sweep: Sweep) -> float:
            is_cheap = not (sweep.measured or any(traits(x).costly for x in sweep.nodes))
            ready = max((places[x] for x in sweep.reads if x in places), default=number)
            found = ready if is_cheap and sweep.target in self._results else number
            places[sweep.target] = found
            return found

        keys = [place(*each) for each in enumerate(order)]
        return [order[number] for number in sorted(range(len(order)), key=keys.__getitem__)]

    def _choose_axes(self, output_axis: int | None) -> None:
        """Choose each tensor's axis after its users', so that it is divided as they read it."""
        asked = {x: [output_axis] for x in self.graph.outputs if output_axis is not None}
        for node in reversed(self.graph.nodes):
            wishes = asked.get(node, [])
            is_setting = node.op in _SETTING_AXES and output_axis is None
            firm = (x for x in wishes if not is_setting or node.shape[x] >= _LONG_ENOUGH)
            is_inner = node not in self.read_whole and node not in self._results
            parts = (
                (axis, part_of(node, all_rows(node, axis)))
                for axis in (*firm, *self._own_axes(node), *wishes)
                if node.op not in self._whole_ops
                and (axis or node.op != "group_norm" or self._prefers_outermost)
                # A single row is no use as a sweep of its own, but its readers' can compute it.
                and (node.shape[axis] > 1 or (set(wishes) == {axis} and is_inner))
            )
            axis, part = next((found for found in parts if found[1]), (-1, None))
            if part:
                self.axes[node] = axis
            if not part or any(wish != axis for wish in wishes):
                self.read_whole.add(node)
            for index, operand in enumerate(node.inputs):
                if part and index in part.reads:
                    asked.setdefault(operand, []).append(part.reads[index].axis)
                else:
                    self.read_whole.add(operand)

    def _own_axes(self, node: Node) -> Iterator[int]:
        if node.op == "transpose":
            yield from map(node.attrs["perm"].index, self._own_axes(node.inputs[0]))
        axes = range(node.rank > 2, node.rank - 1)
        longest = max((node.shape[axis] for axis in axes), default=0)
        least = min(longest / 3, _LONG_ENOUGH) if self._prefers_outermost else longest / 3
        yield from sorted(axes, key=lambda axis: node.shape[axis] < least)
        yield from range(node.rank > 2)

    def _end_of_epilogue(self, node: Node) -> Node:
        while node not in self.joined and len(users := self.graph.users[node]) == 1:
            user = users[0]
            follows = kind_of(user) is Kind.ELEMENTWISE and user.size == node.size
            # A shuffle that takes a pass of its own is better made once than by each reader.
            is_shuffle = needs_tiled_copy(user) and [x.op for x in self.graph.users[user]] == [
                "reshape"
            ]
            follows = follows or is_shuffle or user.op in ("interleave", "reshape")
            if not (follows or user in self._epilogue_norms) or user not in self.axes:
                break
            node = user
        return node
