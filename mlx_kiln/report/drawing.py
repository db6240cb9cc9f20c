"""A graph as boxes and arrows: what DOT files and the HTML page both draw."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlx_kiln.ir import Constant, Graph, Node
from mlx_kiln.ir.graph import maker_of
from mlx_kiln.ir.ops.fusion import inner_nodes
from mlx_kiln.report.text import label

OPS_IN_A_TITLE = 12
"""More than in a terminal's table, since the page wraps its lines."""


@dataclass(frozen=True)
class Box:
    """All that is shown of a node. A pass left a node alone if its box is the same."""

    op: str
    title: str
    types: str
    variant: str
    lines: tuple[str, ...]
    """Each op that it does, with its attributes and constants."""
    sources: tuple[str, ...]


def is_drawn(node: Node) -> bool:
    """A constant is shown with the op that reads it."""
    return node.op not in ("constant", "absent", "result")


def operations(graph: Graph) -> list[Node]:
    """The nodes that are counted and drawn."""
    return list(filter(is_drawn, graph.nodes))


def drawn_operands(node: Node) -> list[Node]:
    return list(dict.fromkeys(filter(is_drawn, map(maker_of, node.inputs))))


def boxes(graph: Graph) -> dict[Node, tuple[Box, list[int]]]:
    """Each node's box in running order, with the positions of those that it reads."""
    nodes = [*graph.inputs, *operations(graph)]
    position = {node: index for index, node in enumerate(nodes)}
    return {node: (_box(node), [position[x] for x in drawn_operands(node)]) for node in nodes}


def _box(node: Node) -> Box:
    types = ", ".join(map(str, node.types))
    if node.op == "input":
        return Box("input", "input", types, "", (), (node.attrs["name"],))
    inner = inner_nodes(node)
    outer = (
        dict(zip(node.attrs["body"].inputs, node.inputs, strict=True))
        if node.op == "fusion"
        else {}
    )
    lines = tuple(_line(x, [outer.get(operand, operand) for operand in x.inputs]) for x in inner)
    variant = node.choice.variant if node.choice else ""
    return Box(
        node.op, label([x.op for x in inner], OPS_IN_A_TITLE), types, variant, lines, node.sources
    )


def _line(node: Node, operands: list[Node]) -> str:
    read = (
        _value(x.constant) if x.is_constant else "_" if x.op == "absent" else "%" for x in operands
    )
    attrs = ", ".join(f"{key}={_value(value)}" for key, value in node.attrs.items())
    return f"{node.op}({', '.join(read)})" + (f" {{{attrs}}}" if attrs else "")


def _value(value: Any) -> str:
    match value:
        case Constant() if value.type.size == 1:
            return str(value.numpy().ravel()[0])
        case Constant():
            return f"@{value.name} : {value.type}" if value.name else str(value.type)
        case Graph():
            return f"graph of {len(operations(value))} nodes"
        case tuple():
            return str(list(value))
    return str(value)


def to_dot(graph: Graph) -> str:
    lines = ["digraph {", '  node [shape=box, style=rounded, fontname="monospace"]']
    for index, (box, reads) in enumerate(boxes(graph).values()):
        rows = (box.title, box.variant, box.types, *box.sources[-1:])
        text = "\\n".join(_escaped(row) for row in rows if row)
        lines.append(f'  n{index} [label="{text}"]')
        lines += (f"  n{read} -> n{index}" for read in reads)
    return "\n".join([*lines, "}\n"])


def _escaped(text: str) -> str:
    printable = repr(text)[1:-1]
    return printable.replace("&", "&amp;").replace("\\", "\\\\").replace('"', '\\"')
