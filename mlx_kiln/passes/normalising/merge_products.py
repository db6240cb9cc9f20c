"""Makes one matrix product of linear layers that read the same value, such as Q, K and V."""

from __future__ import annotations

from collections.abc import Callable

from mlx_kiln.ir import Builder, Graph, Node
from mlx_kiln.ir.graph import sources_of
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.passes.normalising.fold_affine import would_copy_a_shared_weight


def is_linear_layer(node: Node) -> bool:
    weights = node.inputs[1:]
    return node.op == "matmul" and weights[0].rank == 2 and all(x.is_constant for x in weights)


def merge_products(graph: Graph, context: Context) -> Graph:
    return merge_siblings(graph, context, is_linear_layer, _merged)


def merge_siblings(
    graph: Graph,
    context: Context,
    family: Callable[[Node], object],
    merged: Callable[[Builder, Node, list[Node]], Node],
) -> Graph:
    """Layers of one `family` that read one value become slices of one that is `merged` of them."""
    build = Builder()
    new = {node: node for node in graph.inputs}
    for node in graph.nodes:
        if node in new:
            continue
        x = node.inputs[0] if (own := family(node)) else None
        siblings = [u for u in graph.users[x] if family(u) == own] if x else []
        siblings *= not any(would_copy_a_shared_weight(u, context.settings) for u in siblings)
        if x is None or len(siblings) < 2:
            new[node] = build.rebuild(node, [new[operand] for operand in node.inputs])
            continue
        context.fired["merge_products"] += 1
        product, start = merged(build, new[x], siblings), 0
        for sibling in siblings:
            new[sibling] = build.slice(product, product.rank - 1, start, sibling.shape[-1])
            start += sibling.shape[-1]
    return graph.with_outputs(new[output] for output in graph.outputs)


def _merged(build: Builder, x: Node, layers: list[Node]) -> Node:
    constants = [build.emit("concat", *(layer.inputs[1] for layer in layers), axis=1)]
    if any(len(layer.inputs) == 3 for layer in layers):
        biases = (
            layer.inputs[2] if len(layer.inputs) == 3 else build.full(layer.shape[-1:], 0, x.dtype)
            for layer in layers
        )
        constants.append(build.emit("concat", *biases, axis=0))
    with build.standing_for(sources_of(layers)):
        return build.emit("matmul", x, *constants)
