"""The fused op, whose meaning is the subgraph that it replaced."""

from __future__ import annotations

from dataclasses import replace

import mlx.core as mx

from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import Graph, Node, beneath_reshapes
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.table import Kind, kind_of, op
from mlx_kiln.ir.types import DType, TensorType, require


def _fused_type(*operands: TensorType, body: Graph, moments: int = 0) -> tuple[TensorType, ...]:
    expected = tuple(parameter.type for parameter in body.inputs)
    require(operands == expected, "the operands are not those that the body declares")
    return tuple(output.type for output in body.outputs)


@op("fused", _fused_type)
def fused(*operands: mx.array, body: Graph, moments: int = 0) -> list[mx.array]:
    """`moments` asks the kernel to also gather statistics for groups of that many channels."""
    return evaluate(body, operands)


def unfused(graph: Graph) -> Graph:
    """The graph with each fused node replaced by its body."""
    new = {node: [node] for node in graph.inputs}
    for node in graph.nodes:
        operands = tuple(new[operand][0] for operand in node.inputs)
        if node.op == "fused":
            new[node] = inline(node.attrs["body"], operands)
        elif node.op == "result" and node.inputs[0].op == "fused":
            new[node] = [new[node.inputs[0]][node.attrs["index"]]]
        else:
            new[node] = [replace(node, inputs=operands)]
    return graph.with_outputs(new[output][0] for output in graph.outputs)


def inner_nodes(node: Node) -> list[Node]:
    return [x for x in node.attrs["body"].nodes if x.inputs] if node.op == "fused" else [node]


def anchor_of(body: Graph) -> Node | None:
    """The op around which a fused node was built; none for a purely elementwise one."""
    return next((inner for inner in body.nodes if kind_of(inner) is Kind.ANCHOR), None)


def normalised_operand(body: Graph) -> int | None:
    """Which operand the body's anchor reads with its values unchanged, if any."""
    anchor = anchor_of(body)
    x = anchor and anchor.inputs[0]
    while x and (x.op == "reshape" or (x.op == "cast" and x.dtype is DType.f32)):
        x = x.inputs[0]
    return body.inputs.index(x) if x in body.inputs else None


def moments_source(node: Node) -> Node | None:
    """The step that gathers the moments which this one is given."""
    is_given = node.choice is not None and node.choice.variant == "given_moments"
    index = normalised_operand(node.attrs["body"]) if is_given else None
    return None if index is None else beneath_reshapes(node.inputs[index])
