"""Row regions: graphs in which each row of a result depends on one row of each reduction.

A row here is the last axis of a reduction's operand. On its way to the results it may be reshaped,
combined elementwise, cut, joined and permuted within itself, and moved as a whole among other rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlx_kiln.ir.graph import Graph, Node
from mlx_kiln.ir.table import Kind, kind_of

ROW_NORMS = ("layer_norm", "rms_norm", "l2_norm")


class Move(NamedTuple):
    """A concat or a transpose that takes whole rows of one operand to other places."""

    node: Node
    operand: int
    width: int
    """The elements of a row there."""


class Route(NamedTuple):
    """How the rows of a reduction reach a value."""

    rows: int
    """Those of the value."""
    moves: tuple[Move, ...] = ()


def reduces_rows(node: Node) -> bool:
    """Whether a node takes a statistic of its operand's last axis, and of no other."""
    is_last = node.op == "reduce" and node.attrs["axes"] == (node.rank - 1,)
    return is_last or node.op in (*ROW_NORMS, "row_factors", "softmax")


def routes_of(body: Graph) -> Mapping[Node, Route] | None:
    """Return the route from each reduction to the results; None if the body is no row region."""
    routes: dict[Node, Route] = {}
    for reduction in filter(reduces_rows, body.nodes):
        reached = {reduction: Route(math.prod(reduction.shape[:-1]))}
        for node in body.nodes:
            ways = {_onward(node, i, reached[x]) for i, x in enumerate(node.inputs) if x in reached}
            if None in ways or len(ways) > 1:
                return None
            reached.update((node, way) for way in ways if way)
        routes[reduction], *others = {reached[x] for x in body.outputs if x in reached}
        if others:
            return None
    counts = {route.rows for route in routes.values()}
    return (
        routes if len(counts) == 1 and not any(x.size % min(counts) for x in body.outputs) else None
    )


def _onward(node: Node, operand: int, route: Route) -> Route | None:
    """Return a route one node further; None if that node mixes rows, or drops or repeats some."""
    x, rows = node.inputs[operand], route.rows
    if reduces_rows(node):
        return route if not operand and math.prod(x.shape[:-1]) == rows else None
    if node.op == "reshape":
        return route
    if not (axes := _changed_axes(node, x)):
        return route if kind_of(node) in (Kind.ELEMENTWISE, Kind.INDEX_MAP) else None
    if math.prod(node.shape[: axes[0]]) % rows == 0:
        return route if kind_of(node) in (Kind.ELEMENTWISE, Kind.INDEX_MAP) else None
    width = x.size // rows
    if node.op not in ("concat", "transpose") or math.prod(node.shape[axes[-1] + 1 :]) % width:
        return None
    return Route(node.size // width, (*route.moves, Move(node, operand, width)))


def _changed_axes(node: Node, x: Node) -> Sequence[int]:
    """Return the axes along which a node does not read an operand at its own position."""
    match node.op:
        case "transpose":
            return [axis for axis, source in enumerate(node.attrs["perm"]) if axis != source]
        case "concat" | "slice":
            return [node.attrs["axis"]]
        case "pad" | "upsample" | "broadcast":
            pass
        case _ if kind_of(node) is not Kind.ELEMENTWISE:
            return range(max(1, node.rank))
    given = (1,) * (node.rank - x.rank) + x.shape
    return [axis for axis, n in enumerate(node.shape) if n != given[axis]]
