"""Checks the invariants of a graph."""

from __future__ import annotations

from mlx_kiln.errors import ModelError
from mlx_kiln.ir.graph import Graph, Node
from mlx_kiln.ir.table import DIALECT_OPS, OPS, infer_types


def verify(graph: Graph) -> None:
    """Raise a ModelError that names the first node to break a rule."""
    if graph.output_names and len(graph.output_names) != len(graph.outputs):
        raise ModelError("the graph's outputs and their names differ in number")
    if len({node.attrs["name"] for node in graph.inputs}) != len(graph.inputs):
        raise ModelError("two inputs of the graph have the same name")
    for node in graph.nodes:
        if problem := _problem(node):
            origin = f" (from {', '.join(node.sources)})" if node.sources else ""
            raise ModelError(f"invalid {node.op}{origin}: {problem}")
        for body in node.bodies:
            verify(body)


def _problem(node: Node) -> str | None:
    if node.op == "input":
        return f"{node.attrs['name']!r} is not one of the graph's inputs"
    if node.op == "absent" or node.op in DIALECT_OPS:
        return None
    if node.is_constant:
        expected = (node.constant.type,)
    elif node.op == "result":
        index, producer = node.attrs["index"], node.inputs[0]
        if producer.op in DIALECT_OPS:
            return None
        if not 0 < index < len(producer.types):
            return f"its operand has no result {index}"
        expected = (producer.types[index],)
    elif node.op not in OPS:
        return "there is no such op"
    elif not all(operand.types and operand.type.is_static for operand in node.inputs):
        return "an operand has no static type"
    else:
        try:
            return _mismatch(node, infer_types(node.op, node.inputs, dict(node.attrs)))
        except (ValueError, TypeError, LookupError) as error:
            return str(error)
    return _mismatch(node, expected)


def _mismatch(node: Node, expected: tuple[object, ...]) -> str | None:
    if node.types == expected:
        return None
    declared, inferred = (", ".join(map(str, types)) for types in (node.types, expected))
    return f"it is declared as {declared or 'untyped'}, but gives {inferred}"
