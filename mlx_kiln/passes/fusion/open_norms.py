"""Takes a `group_norm` apart, so that its second pass is an elementwise op that can fuse."""

from __future__ import annotations

from collections.abc import Container, Iterator

from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.table import is_local

_LONGEST_PROLOGUE = 16


def norm_prologues(graph: Graph) -> dict[Node, list[Node]]:
    """For a convolution that alone reads some norms, those and the ops on the way to it."""
    found: dict[Node, list[Node]] = {}
    for norm in (node for node in graph.nodes if node.op in ("group_norm", "normalise")):
        chain = [norm]
        ends: list[Node] = []
        for user in _followers(graph, chain):
            (chain if is_local(user) and len(chain) < _LONGEST_PROLOGUE else ends).append(user)
        if [end.op for end in ends] == ["conv"] and not any(map(graph.is_output, chain)):
            found.setdefault(ends[0], []).extend(chain)
    return found


def _followers(graph: Graph, growing: list[Node]) -> Iterator[Node]:
    seen = set()
    for node in growing:
        for user in graph.users[node]:
            if user not in seen:
                seen.add(user)
                yield user


def with_open_norms(graph: Graph, norms: Container[Node]) -> Graph:
    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        if node not in norms:
            return node.reading(operands)
        build, (x, scale, shift) = Builder(), operands
        with build.standing_for(node.sources):
            factors = build.emit("norm_factors", x, build.cast(scale, DType.f32), **node.attrs)
            return normalised(build, x, factors, shift)

    return graph.mapped(rebuild)


def normalised(build: Builder, x: Node, factors: Node, shift: Node) -> Node:
    by_channel = (x.shape[0], *(1,) * (x.rank - 2), x.shape[-1])
    centre, gain = (build.reshape(build.slice(factors, 0, row, 1), by_channel) for row in (0, 1))
    return build.emit("normalise", x, centre, gain, build.cast(shift, DType.f32))
