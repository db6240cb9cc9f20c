"""Spells out the copies of a live module's weights as calls, so that no plan keeps one."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from mlx_kiln.ir import Constant, Node
from mlx_kiln.ir.builder import last_step
from mlx_kiln.ir.constant import VECTOR
from mlx_kiln.ir.graph import ancestors, constant_node


def making_their_copies(results: Sequence[Node], given: Container[Node]) -> tuple[Node, ...]:
    """Return the same results, from calls that make each such copy before they read it."""
    new: dict[Node, Node] = {}
    for call in ancestors(results, given):
        operands = tuple(
            _made(x.constant, call.op) or x if x.is_constant else new.get(x, x) for x in call.inputs
        )
        new[call] = call if operands == call.inputs else replace(call, inputs=operands)
    return tuple(new.get(x, x) for x in results)


def _made(weight: Constant, reader: str) -> Node | None:
    """Return the call that makes a weight, unless it can be read as it lies."""
    is_matrix = len(weight.type.shape) == 2 and weight.type.size > VECTOR
    if not (weight.is_remade or (weight.is_transposed and is_matrix and reader != "matmul")):
        return None
    op, operands = last_step(weight)
    return replace(op, inputs=tuple(_made(x, op.op) or constant_node(x) for x in operands))


def reorders_a_weight(call: Node) -> list[Node]:
    """Return the views of weights that MLX has to copy into row order for a launch."""
    views = (x.inputs[0] if x.op == "cast" else x for x in call.inputs if call.op == "launch")
    return [x for x in views if x.op == "transpose" and x.inputs[0].is_constant]
