"""The integer kernels that index sets of cells and build neighbour maps: a thread for each item."""

from __future__ import annotations

from mlx_kiln.codegen.writer import KernelWriter
from mlx_kiln.ir import Graph, Node, Settings
from mlx_kiln.ir.ops import cells


def lower_cells(node: Node, settings: Settings) -> list[Node]:
    """The template has the op's name, and is given its attributes and its buffers in order."""
    writer = KernelWriter(Graph((), ()), {}, settings)
    held = writer.launch_each(
        node.op,
        node.types[-1].size,
        {"key_count": node.inputs[2].size} if node.op == "neighbours" else {},
        headers=("cells.h",),
        operands=[writer.input(operand) for operand in node.inputs],
        results=[writer.output(str(index), type_) for index, type_ in enumerate(node.types)],
        cells=cells,
        **node.attrs,
    )
    return list(held.values())
