"""How a pass finds the tuner's verdict on a node."""

from __future__ import annotations

from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.ops.movement import copies_behind

TIMED = "timed as the fastest on this device"


def signature(node: Node) -> str:
    """Equal for nodes that do the same work, whatever their names and weights."""
    attrs = ", ".join(
        " ".join(map(signature, value.nodes)) if isinstance(value, Graph) else f"{name}={value}"
        for name, value in node.attrs.items()
        if name not in ("value", "moments")
    )
    gather = copies_behind(node.inputs[0]) if node.op == "conv" else ""
    operands = ", ".join(str(x.type) for x in node.inputs)
    return f"{node.op}({gather}{operands}; {attrs}) -> {len(node.types)}"
