"""Runs a graph by the meanings of its ops: the reference that everything is checked against."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_kiln.ir.graph import Graph, Node, last_uses
from mlx_kiln.ir.table import OPS
from mlx_kiln.ir.types import DType


def stock_function(node: Node) -> Callable[..., Any]:
    """The node's meaning as a function of its operands alone."""
    function = partial(OPS[node.op].meaning, **node.attrs)
    if all(value.dtype is not DType.f64 for value in (node, *node.inputs)):
        return function

    def on_cpu(*operands: mx.array) -> Any:
        with mx.stream(mx.cpu):  # GPUs have no float64
            return function(*operands)

    return on_cpu


def evaluate(
    graph: Graph,
    inputs: Sequence[mx.array],
    observe: Callable[[Node, mx.array], None] = lambda node, value: None,
    function_of: Callable[[Node], Callable[..., Any]] = stock_function,
) -> list[mx.array]:
    values: dict[Node, Sequence[mx.array]] = {
        node: [array] for node, array in zip(graph.inputs, inputs, strict=True)
    }
    dying = last_uses([node.inputs for node in graph.nodes], graph.outputs)
    for node, dead in zip(graph.nodes, dying, strict=True):
        if node.is_constant:
            values[node] = [node.constant.resident]
        elif node.op == "result":
            values[node] = [values[node.inputs[0]][node.attrs["index"]]]
        else:
            result = function_of(node)(*(values[operand][0] for operand in node.inputs))
            values[node] = result if isinstance(result, list) else [result]
        observe(node, values[node][0])
        for operand in dead:
            del values[operand]
    return [values[output][0] for output in graph.outputs]
