"""How a pass finds the tuner's verdict on a node."""

from __future__ import annotations

from mlx_kiln.ir import Graph, Node

TIMED = "timed as the fastest on this device"
COPIES = ("upsample", "concat", "pad", "take")
"""The index maps that a stock op needs to have stored."""


def signature(node: Node) -> str:
    """Equal for nodes that do the same work, whatever their names and weights."""
    attrs = ", ".join(
        " ".join(map(signature, value.nodes)) if isinstance(value, Graph) else f"{name}={value}"
        for name, value in node.attrs.items()
        if name not in ("value", "moments")
    )
    gather = node.inputs[0].op if node.op == "conv" and node.inputs[0].op in COPIES else ""
    operands = ", ".join(str(x.type) for x in node.inputs)
    return f"{node.op}({gather}{operands}; {attrs}) -> {len(node.types)}"
