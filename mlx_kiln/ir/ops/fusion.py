"""The `fusion` op: several nodes that run as one step. Its meaning is the subgraph of them."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import mlx.core as mx

from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import Graph, Node, beneath_reshapes
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.table import Kind, kind_of, op
from mlx_kiln.ir.types import DType, TensorType, require

CHAIN = "elementwise"
"""What stands for the op of a fusion that has no anchor."""
ROWS = "rows"
"""The same for a row region, which may have several."""


def _fusion_type(*operands: TensorType, body: Graph, **_: int) -> tuple[TensorType, ...]:
    expected = tuple(parameter.type for parameter in body.inputs)
    require(operands == expected, "the operands are not those that the body declares")
    return tuple(output.type for output in body.outputs)


@op("fusion", _fusion_type)
def fusion(
    *operands: mx.array, body: Graph, moments: int = 0, paired: int = -1, by_rows: bool = False
) -> list[mx.array]:
    """`moments` asks the kernel to also gather statistics for groups of that many channels.
    With a `paired` operand, they are those of a `norm_sums` that has it as its `x`.

    `by_rows` marks a row region.
    """
    return evaluate(body, operands)


def inner_nodes(step: Node) -> list[Node]:
    return [x for x in step.attrs["body"].nodes if x.inputs] if step.op == "fusion" else [step]


def anchor_of(step: Node) -> Node:
    """Return a fusion's first anchor; the step itself if it is no fusion, or has none."""
    return (_first_anchor(step.attrs["body"]) if step.op == "fusion" else None) or step


@lru_cache(512)  # a body holds no weights
def _first_anchor(body: Graph) -> Node | None:
    return next((x for x in body.nodes if kind_of(x) is Kind.ANCHOR), None)


def op_of(step: Node) -> str:
    """Return the op whose variants can run a step."""
    if step.op != "fusion" or "by_rows" in step.attrs:
        return ROWS if step.op == "fusion" else step.op
    name = anchor_of(step).op
    return CHAIN if name == "fusion" else name


def row_factors_of(step: Node) -> Node | None:
    """Return the factors of the norm that a convolution's step has taken in, if it has."""
    return next((x for x in inner_nodes(step) if x.op == "row_factors"), None)


def anchor_operand(step: Node) -> int | None:
    """Return which operand of a fusion its anchor reads with the values unchanged, if any."""
    if step.op != "fusion":
        return None
    parameters, x = step.attrs["body"].inputs, anchor_of(step).inputs[0]
    while x.op == "reshape" or (x.op == "cast" and x.dtype is DType.f32):
        x = x.inputs[0]
    return parameters.index(x) if x in parameters else None


def anchor_source(step: Node) -> Node | None:
    """Return the step that stores the operand which a fusion's anchor reads unchanged."""
    index = anchor_operand(step)
    return None if index is None else beneath_reshapes(step.inputs[index])


def unfused(graph: Graph) -> Graph:
    """Return the graph with each fusion's body in its place."""
    results = {x: [x] for x in graph.inputs}
    for node in graph.nodes:
        operands = tuple(results[x][0] for x in node.inputs)
        if node.op == "fusion":
            results[node] = inline(node.attrs["body"], operands)
        elif node.op == "result" and node.inputs[0].op == "fusion":
            results[node] = [results[node.inputs[0]][node.attrs["index"]]]
        else:
            results[node] = [replace(node, inputs=operands)]
    return graph.with_outputs(results[output][0] for output in graph.outputs)
