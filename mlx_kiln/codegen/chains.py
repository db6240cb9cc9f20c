"""The kernels that `mx.compile` makes of chains of elementwise ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import TypeVar

from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import OPS, Graph, Kind, Node, kind_of

_Value = TypeVar("_Value", bound=Hashable)


def fused_values(
    operands: Mapping[_Value, Sequence[_Value]],
    stored: Container[_Value],
    elements: Mapping[_Value, int],
) -> dict[_Value, set[_Value]]:
    """Return the values that each kernel reads and writes, by its result.

    `operands` has those of every elementwise result, in the order in which they are made. Other
    ops or the caller read those that are `stored`. One that two kernels read is stored too.
    """
    readers = defaultdict[_Value, set[_Value]](set)
    moved: dict[_Value, set[_Value]] = {}
    for value in reversed(list(operands)):
        end, *others = readers[value] or [value]
        if others or value in stored or elements[end] != elements[value]:
            end = value
        moved[end] = moved.get(end, set()).difference([value]).union([end], operands[value])
        for operand in operands[value]:
            readers[operand].add(end)
    return moved


def compiled_chains(graph: Graph) -> dict[Node, list[Work]]:
    """Return the work of each elementwise node, where a chain's last does it all."""
    operands = {x: x.inputs for x in graph.nodes if x.op in OPS and kind_of(x) is Kind.ELEMENTWISE}
    stored = {*graph.outputs, *(x for y in graph.nodes if y not in operands for x in y.inputs)}
    moved = fused_values(operands, stored, {x: x.size for x in operands})
    return {
        node: [Work(sum(x.type.nbytes for x in moved[node]))] if node in moved else []
        for node in operands
    }
