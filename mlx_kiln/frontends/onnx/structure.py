"""The shape of an ONNX graph: its size, what each node reads, and an order to run them in."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from mlx_kiln.errors import ModelError
from mlx_kiln.ir.dialect import MAX_NODES

MAX_NESTING = 32
"""Of subgraphs and function calls together."""

NAMES_SHOWN = 5

FunctionKey = tuple[str, str, str]


def function_table(functions: Iterable[FunctionProto]) -> dict[FunctionKey, FunctionProto]:
    return {(item.domain, item.name, item.overload): item for item in functions}


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs and functions nest over {MAX_NESTING} deep, or recurse")


def check_size(model: ModelProto) -> None:
    """Count the nodes that calls would unfold to, without unfolding them."""
    functions = function_table(model.functions)

    @cache
    def in_function(key: FunctionKey, depth: int) -> int:
        return count(functions[key].node, depth + 1) if key in functions else 1

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        check_nesting(depth)
        return sum(
            max(in_function((node.domain, node.op_type, node.overload), depth), 1)
            + sum(count(graph.node, depth + 1) for graph in subgraphs(node))
            for node in nodes
        )

    if count(model.graph.node, 0) > MAX_NODES:
        raise ModelError(f"the model has over {MAX_NODES:,} nodes")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (item.g for item in node.attribute[:] if item.type == AttributeProto.GRAPH)


def weight_names(graph: GraphProto) -> Iterator[str]:
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)


def captures_of(node: NodeProto) -> list[str]:
    """The values that a node's subgraphs read from the graphs around them."""
    free: dict[str, None] = {}
    for graph in subgraphs(node):
        own = {*weight_names(graph), *(value.name for value in graph.input)}
        own.update(value for inner in graph.node for value in inner.output)
        reads = [value for inner in graph.node for value in reads_of(inner)]
        reads += [value.name for value in graph.output]
        free.update((value, None) for value in reads if value not in own)
    return list(free)


def reads_of(node: NodeProto) -> list[str]:
    return [*filter(None, node.input[:]), *captures_of(node)]


def running_order(
    nodes: Sequence[NodeProto], reads: Sequence[list[str]], names: Sequence[str]
) -> list[int]:
    producers = {value: index for index, node in enumerate(nodes) for value in node.output[:]}
    edges = [
        (producers[value], index)
        for index, values in enumerate(reads)
        for value in values
        if value in producers
    ]
    if all(producer < reader for producer, reader in edges):
        return list(range(len(nodes)))
    import networkx as nx  # slow to import, and few files are out of order

    flow: nx.DiGraph[int] = nx.DiGraph(edges)
    flow.add_nodes_from(range(len(nodes)))
    try:
        return list(nx.lexicographical_topological_sort(flow))
    except nx.NetworkXUnfeasible:
        cycle = next(
            part for part in nx.strongly_connected_components(flow) if flow.subgraph(part).size()
        )
        members = ", ".join(repr(names[index]) for index in sorted(cycle)[:NAMES_SHOWN])
        raise ModelError(f"the graph has a cycle, through {members}") from None
