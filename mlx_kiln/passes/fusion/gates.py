"""Finds gates: a layer's channels are cut in two, and the halves combined, as in GLU or SwiGLU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mlx_kiln.ir import Graph, Kind, Node, kind_of
from mlx_kiln.ir.graph import ancestors

_LONGEST_BRANCH = 8
"""Ops from a half to where it meets the other."""


class Gate(NamedTuple):
    """The ops from a layer to where its halves meet, each after its operands."""

    before: list[Node]
    """Such as a bias. Nothing else reads them."""
    halves: list[Node]
    after: list[Node]


def gate_after(graph: Graph, layer: Node) -> Gate | None:
    path = [layer]
    while graph.use_count(path[-1]) == 1 and (users := graph.users[path[-1]]):
        keeps_rows = (users[0].size, users[0].shape[-1:]) == (layer.size, layer.shape[-1:])
        if not keeps_rows or not (users[0].op == "reshape" or _is_elementwise(users[0])):
            return None
        path += users
    halves = graph.users[path[-1]]
    if graph.use_count(path[-1]) != 2 or not _are_halves(halves, path[-1]):
        return None
    first, second = (list(_followers(graph, half)) for half in halves)
    if not (meeting := next((x for x in first if x in second), None)):
        return None
    between = {*first, *second}
    after = ancestors([meeting], halves, lambda node: (x for x in node.inputs if x in between))
    return Gate(path[1:], halves, list(after))


def _is_elementwise(node: Node) -> bool:
    return kind_of(node) is Kind.ELEMENTWISE


def _are_halves(parts: list[Node], whole: Node) -> bool:
    if not whole.rank or not whole.size or whole.shape[-1] % 2:
        return False
    count = whole.shape[-1] // 2
    cuts = [{"axis": whole.rank - 1, "start": x, "count": count, "step": 1} for x in (0, count)]
    return all(any(x.op == "slice" and x.attrs == cut for x in parts) for cut in cuts)


def _followers(graph: Graph, half: Node) -> Iterator[Node]:
    """The elementwise ops of its size that it leads to, the nearest first."""
    reached = [half]
    for _ in range(_LONGEST_BRANCH):
        users = dict.fromkeys(user for x in reached for user in graph.users[x])
        reached = [x for x in users if _is_elementwise(x) and x.size == half.size]
        yield from reached
