"""Parts of a graph as graphs of their own, with seeded inputs, to be timed or checked alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import mlx.core as mx

from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors, result_node


def excerpt(nodes: Sequence[Node], aligned: Mapping[Node, bool] | None = None) -> Graph:
    """The graph of these nodes, which gives the last one's results.

    Constants stay constants, unless `aligned` is given: then float ones become inputs too, and it
    says which inputs kernels may take to start their buffers, as they could in the whole graph.
    """

    def is_input(x: Node) -> bool:
        return x not in nodes and (not x.is_constant or (aligned is not None and x.dtype.is_float))

    outside = dict.fromkeys(x for node in nodes for x in node.inputs if is_input(x))
    new = {
        x: Node(
            "input", (), {"name": f"in{i}", "aligned": (aligned or {}).get(x, True)}, x.types[:1]
        )
        for i, x in enumerate(outside)
    }
    inputs = tuple(new.values())
    for node in ancestors(nodes[-1:], set(new)):
        new[node] = replace(node, inputs=tuple(new[x] for x in node.inputs))
    last = new[nodes[-1]]
    return Graph(inputs, tuple(result_node(last, index) for index in range(len(last.types))))


def seeded_inputs(graph: Graph) -> list[mx.array]:
    """Floats are noise. Integers are zero, which is always a valid index, or a permutation."""
    permutations = [node.inputs[2] for node in graph.nodes if node.op == "find_repeats"]

    def draw(seed: int, x: Node) -> mx.array:
        if x in permutations:
            return mx.arange(x.size)
        if not x.dtype.is_float:
            return mx.zeros(x.shape, x.dtype.mlx)
        return mx.random.normal(x.shape, key=mx.random.key(seed)).astype(x.dtype.mlx)

    arrays = [draw(seed, node) for seed, node in enumerate(graph.inputs)]
    mx.eval(arrays)
    return arrays
