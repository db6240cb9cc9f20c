"""Builds one strip of a sweep's target, from the rows of its operands that it reads."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from mlx_kiln.ir import Builder, Graph, Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.rows import Part, Rows, all_rows
from mlx_kiln.passes.fusion.open_norms import normalised
from mlx_kiln.passes.splitting.sweeps import Sweep, Sweeps, band_axis, divided

Fetch = Callable[[Builder, Node, Rows | None], Node]
"""Gives some rows of a stored tensor, or all of it."""


class Strip(NamedTuple):
    rows: Rows
    value: Node


def cut(build: Builder, x: Node, rows: Rows | None) -> Node:
    if rows is None or rows == all_rows(x, rows.axis):
        return x
    return build.slice(x, rows.axis, rows.start, rows.height)


def join(build: Builder, parts: Sequence[Node], axis: int) -> Node:
    return parts[0] if len(parts) == 1 else build.emit("concat", *parts, axis=axis)


def read(build: Builder, strips: Sequence[Strip], rows: Rows) -> Node:
    """Return some rows of a tensor, from the strips that hold them."""
    parts = [
        cut(build, value, Rows(axis, max(0, rows.start - start), min(stop, rows.stop) - start))
        for (axis, start, stop), value in strips
        if start < rows.stop and rows.start < stop
    ]
    return join(build, parts, rows.axis)


def strip_of(sweep: Sweep, rows: Rows, fetch: Fetch, factors: Mapping[Node, Node]) -> Node:
    """Return the node that makes these rows of a sweep's target. `factors` has its norms'."""
    build = Builder()  # a shared one would merge what is meant to be computed again
    own: dict[Node, list[Strip]] = {}
    parts = sweep.parts(rows)

    def operand(x: Node, wanted: Rows | None) -> Node:
        return read(build, own[x], wanted) if wanted and x in own else fetch(build, x, wanted)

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
        if node in sweep.spanning_norms:
            with build.standing_for(node.sources):
                value = normalised(build, operands[0], factors[node], operands[2])
        else:
            value = build.rebuild(node, operands, **part.changes)
        first = made.start - part.surplus
        whole = Strip(Rows(made.axis, first, first + value.shape[made.axis]), value)
        # Surplus rows could overlap another piece.
        return whole if len(parts[node]) == 1 else Strip(made, read(build, [whole], made))

    for node in sweep.nodes:
        own[node] = [piece(node, made, part) for made, part in parts[node]]
    return read(build, own[sweep.target], rows)


def in_bands(strip: Node, axis: int, count: int, stored: Container[Node]) -> list[Node]:
    """Divide a strip again, along its `band_axis`. Each band computes its own halo."""
    if count == 1 or strip in stored or (across := band_axis(strip, axis)) is None:
        return [strip]
    inner = ancestors([strip], stored)
    given = tuple(dict.fromkeys(x for node in inner for x in node.inputs if x in stored))
    sweeps = Sweeps(Graph(given, (strip,)), ("group_norm",), output_axis=across)
    sweep = sweeps.of(strip, sweeps.read_whole | {*given})
    if sweep.axis != across:
        return [strip]
    return [strip_of(sweep, rows, cut, {}) for rows in divided(all_rows(strip, across), count)]
