"""Makes one matrix product of linear layers that read the same value, such as Q, K and V."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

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
    family: Callable[[Node], Hashable],
    merged: Callable[[Builder, Node, list[Node]], Node],
) -> Graph:
    """Layers of one `family` that read one value become slices of one that is `merged` of them."""
    families: dict[tuple[Node, Hashable], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if own := family(node):
            families[node.inputs[0], own].append(node)
    siblings_of = {
        layers[0]: layers
        for layers in families.values()
        if len(layers) > 1
        and not any(would_copy_a_shared_weight(x, context.settings) for x in layers)
    }
    build, slices = Builder(), dict[Node, Node]()

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        if siblings := siblings_of.get(node):
            context.fired["merge_products"] += 1
            product, start = merged(build, operands[0], siblings), 0
            for x in siblings:
                slices[x] = build.slice(product, product.rank - 1, start, x.shape[-1])
                start += x.shape[-1]
        return slices.get(node) or node.reading(operands)

    return graph.mapped(rebuild) if siblings_of else graph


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
