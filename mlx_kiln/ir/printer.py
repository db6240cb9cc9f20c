"""Writes a graph in the text form that `parser` reads."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from mlx_kiln.ir.constant import Constant
from mlx_kiln.ir.graph import Graph, Node

_INLINE_ELEMENTS = 8
_BARE_NAME = re.compile(r"[A-Za-z0-9_.]+")


def print_graph(graph: Graph) -> str:
    return _Printer(graph).text


def named_weights(graph: Graph) -> dict[str, Constant]:
    """The constants that the text refers to by name, as `parse_graph` needs them."""
    return {name: value for value, name in _Printer(graph).weights.items()}


def without_constants(*graphs: Graph) -> tuple[list[str], dict[str, Constant]]:
    """Texts that spell out no constant, and the constants, each as `NUMBER.ITS_NAME`.

    This form loses nothing: not the bits of a NaN, nor which of two equal constants is which.
    """
    numbered: dict[Constant, str] = {}
    texts = [_Printer(graph, numbered).text for graph in graphs]
    return texts, {name: value for value, name in numbered.items()}


def _spell(name: str) -> str:
    return name if _BARE_NAME.fullmatch(name) else json.dumps(name)


class _Printer:
    def __init__(self, graph: Graph, numbered: dict[Constant, str] | None = None) -> None:
        self._numbered = numbered is not None
        self.weights = {} if numbered is None else numbered
        self._names: dict[Node, str] = {}
        self._taken: set[str] = set()
        self._suffixes: Counter[str] = Counter()
        self._count = 0
        self.text = self._graph(graph, "") + "\n"

    def _unique(self, sigil: str, wish: str) -> str:
        name = wish
        while sigil + name in self._taken:
            self._suffixes[wish] += 1
            name = f"{wish}.{self._suffixes[wish]}"
        self._taken.add(sigil + name)
        return name

    def _define(self, node: Node, wish: str) -> str:
        self._names[node] = "%" + _spell(self._unique("%", wish))
        return self._names[node]

    def _graph(self, graph: Graph, indent: str) -> str:
        parameters = [
            f"{self._define(node, node.attrs['name'])}{self._types(node)}" for node in graph.inputs
        ]
        return f"graph({', '.join(parameters)}) {self._block(graph, indent)}"

    def _block(self, graph: Graph, indent: str) -> str:
        inner = indent + "  "
        lines = [self._node(node, inner) for node in graph.nodes if node.op not in _OPERAND_ONLY]
        results = [self._operand(output) for output in graph.outputs]
        for index, name in enumerate(graph.output_names):
            results[index] += f" as {json.dumps(name)}"
        lines.append(f"return {', '.join(results)}")
        return "{\n" + "".join(f"{inner}{line}\n" for line in lines) + indent + "}"

    def _node(self, node: Node, indent: str) -> str:
        operands = [self._operand(operand) for operand in node.inputs]
        attrs = {
            key: value for key, value in node.attrs.items() if (node.op, key) != ("fusion", "body")
        }
        text = f"{node.op}({', '.join(operands)})"
        if attrs:
            pairs = (f"{key}={self._value(value, indent)}" for key, value in attrs.items())
            text += f" {{{', '.join(pairs)}}}"
        text += self._types(node)
        if node.choice:
            text += f" using {node.choice.variant} {json.dumps(node.choice.reason)}"
        if node.op == "fusion":
            # The body is written in terms of the operands, so it reads like the code around it.
            body = node.attrs["body"]
            self._names.update(zip(body.inputs, operands, strict=True))
            text += f" of {self._block(body, indent)}"
        elif node.sources:
            text += f" from {', '.join(map(json.dumps, node.sources))}"
        self._count += 1
        return f"{self._define(node, str(self._count))} = {text}"

    def _types(self, node: Node) -> str:
        return f" : {', '.join(map(str, node.types))}" if node.types else ""

    def _operand(self, node: Node) -> str:
        if node.is_constant:
            return self._constant(node.constant)
        return "_" if node.op == "absent" else self._names[node]

    def _constant(self, value: Constant) -> str:
        if self._numbered:
            self.weights.setdefault(value, f"{len(self.weights)}.{value.name}")
        elif value.type.size <= _INLINE_ELEMENTS:
            array = value.numpy().ravel()
            exact = array.astype(float) if value.type.dtype.name == "bf16" else array
            return f"{value.type}({', '.join(str(element).lower() for element in exact)})"
        if value not in self.weights:
            self.weights[value] = self._unique("@", value.name or "constant")
        return "@" + _spell(self.weights[value])

    def _value(self, value: Any, indent: str) -> str:
        match value:
            case bool() | str() | None:
                return json.dumps(value)
            case float() if math.isnan(value) and math.copysign(1, value) < 0:
                return "-nan"
            case Constant():
                return self._constant(value)
            case Graph():
                return self._graph(value, indent)
            case Iterable():
                return f"[{', '.join(self._value(element, indent) for element in value)}]"
        return str(value)


_OPERAND_ONLY = ("constant", "absent")
