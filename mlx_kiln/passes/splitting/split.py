"""Rewrites a graph to work on strips. A stored tensor stays a list of them until it must be whole.

The strips become further outputs, ahead of the graph's own, in the order in which they are to be
made. The passes that follow then store each, and keep that order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.rows import Part, Rows, all_rows
from mlx_kiln.passes.fusion.open_norms import normalised
from mlx_kiln.passes.splitting.sweeps import Sweep, Sweeps, divided


class Strip(NamedTuple):
    rows: Rows
    value: Node


def cut(build: Builder, x: Node, rows: Rows) -> Node:
    is_all = rows == all_rows(x, rows.axis)
    return x if is_all else build.slice(x, rows.axis, rows.start, rows.height)


def join(build: Builder, parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else build.emit("concat", *parts, axis=axis)


def read(build: Builder, strips: Sequence[Strip], rows: Rows) -> Node:
    """Some rows of a tensor, from the strips that hold them."""
    parts = [
        cut(build, value, Rows(axis, max(0, rows.start - start), min(stop, rows.stop) - start))
        for (axis, start, stop), value in strips
        if start < rows.stop and rows.start < stop
    ]
    return join(build, parts, rows.axis)


class Splitter:
    """Builds the graph of strips."""

    def __init__(
        self, sweeps: Sweeps, recomputed: frozenset[Node], count: Callable[[Sweep], int]
    ) -> None:
        """`count` says how many strips a sweep takes."""
        self._sweeps, self._count = sweeps, count
        self._stored = sweeps.stored(recomputed)
        self._build = Builder()
        self._whole = {node: node for node in sweeps.graph.inputs}
        self._strips: dict[Node, list[Strip]] = {}
        self._factors: dict[Node, Node] = {}
        self._made: list[Node] = []

    def run(self) -> Graph:
        graph = self._sweeps.graph
        for node in graph.nodes:
            if node in self._stored:
                self._store(self._sweeps.of(node, self._stored))
        outputs = [self._joined(output) for output in graph.outputs]
        return Graph(graph.inputs, (*self._made, *outputs))

    def _is_divided(self, sweep: Sweep) -> bool:
        return self._count(sweep) > 1

    def _own_strips(self, sweep: Sweep) -> list[Rows]:
        return divided(all_rows(sweep.target, self._sweeps.axes[sweep.target]), self._count(sweep))

    def _store(self, sweep: Sweep) -> None:
        if not self._is_divided(sweep):
            self._whole[sweep.target] = self._at_once(sweep)
            return
        self._strips[sweep.target] = strips = list(self._strip_by_strip(sweep))
        self._made += [strip.value for strip in strips]
        if sweep.target in self._sweeps.joined:
            self._made.append(self._joined(sweep.target))

    def _at_once(self, sweep: Sweep) -> Node:
        new = {x: self._joined(x) for x in sweep.reads}
        for node in sweep.nodes:
            operands = [new[x] for x in node.inputs]
            is_norm = node.op == "group_norm" and node in self._sweeps.axes
            if is_norm and self._is_in_strips(node.inputs[0]):  # whose kernels give their moments
                new[node] = self._normalised(self._build, node, operands)
            else:
                new[node] = self._build.rebuild(node, operands)
        return new[sweep.target]

    def _is_in_strips(self, x: Node) -> bool:
        return x in self._strips and x not in self._sweeps.joined

    def _joined(self, x: Node) -> Node:
        if x not in self._whole:
            self._whole[x] = self._join_strips(x)
        return self._whole[x]

    def _join_strips(self, x: Node) -> Node:
        return join(self._build, [strip.value for strip in self._strips[x]], self._sweeps.axes[x])

    def _readable(self, x: Node, sweep: Sweep) -> Sequence[Strip]:
        """The strips from which a sweep reads a stored tensor."""
        return self._strips[x]

    def _strip_by_strip(self, sweep: Sweep) -> Iterator[Strip]:
        for norm in (node for node in sweep.nodes if node.op == "group_norm"):
            self._factors_of(norm)  # first, since ranks must exchange in one order
        held = {x: self._readable(x, sweep) for x in filter(self._is_in_strips, sweep.reads)}
        for rows in self._own_strips(sweep):
            yield Strip(rows, self._strip(sweep, rows, held))

    def _strip(self, sweep: Sweep, rows: Rows, held: dict[Node, Sequence[Strip]]) -> Node:
        build = Builder()  # a shared one would merge what is meant to be computed again
        held, parts = dict(held), sweep.parts(rows)

        def operand(x: Node, wanted: Rows | None) -> Node:
            if wanted and x in held:
                return read(build, held[x], wanted)
            return cut(build, self._joined(x), wanted) if wanted else self._joined(x)

        def piece(node: Node, made: Rows, part: Part) -> Strip:
            if part.is_copy:
                ((index, source),) = part.reads.items()
                return Strip(made, operand(node.inputs[index], source))
            operands = [
                build.constant(part.tables[i], x.dtype)
                if i in part.tables
                else operand(x, part.reads.get(i))
                for i, x in enumerate(node.inputs)
            ]
            if node.op == "group_norm":
                value = self._normalised(build, node, operands)
            else:
                value = build.rebuild(node, operands, **part.changes)
            first = made.start - part.surplus
            whole = Strip(Rows(made.axis, first, first + value.shape[made.axis]), value)
            # Surplus rows could overlap another piece.
            return whole if len(parts[node]) == 1 else Strip(made, read(build, [whole], made))

        for node in sweep.nodes:
            held[node] = [piece(node, made, part) for made, part in parts[node]]
        return read(build, held[sweep.target], rows)

    def _normalised(self, build: Builder, norm: Node, operands: Sequence[Node]) -> Node:
        factors = self._factors_of(norm)
        with build.standing_for(norm.sources):
            return normalised(build, operands[0], factors, operands[2])

    def _factors_of(self, norm: Node) -> Node:
        """The factors of a norm over the whole image."""
        if norm not in self._factors:
            with self._build.standing_for(norm.sources):
                moments = self._moments(norm.inputs[0], norm.attrs["groups"])
                scale = self._build.cast(self._joined(norm.inputs[1]), DType.f32)
                merged = self._build.emit("merge_moments", moments, scale, eps=norm.attrs["eps"])
            self._made.append(merged)
            self._factors[norm] = merged
        return self._factors[norm]

    def _moments(self, x: Node, groups: int) -> Node:
        if self._is_in_strips(x):
            return self._moments_of_strips(self._strips[x], groups)
        if x in self._stored:
            return self._build.emit("moments", self._whole[x], groups=groups)
        sweep = self._sweeps.of(x, self._stored)
        if not self._is_divided(sweep):
            return self._build.emit("moments", self._at_once(sweep), groups=groups)
        return self._moments_of_strips(list(self._strip_by_strip(sweep)), groups)

    def _moments_of_strips(self, strips: Sequence[Strip], groups: int) -> Node:
        parts = [self._build.emit("moments", strip.value, groups=groups) for strip in strips]
        return join(self._build, parts, 0)
