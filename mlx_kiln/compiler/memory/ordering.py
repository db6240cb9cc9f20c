"""Orders a program's steps so that fewer large tensors are alive at once."""

from __future__ import annotations

from mlx_kiln.codegen.program import Program, Schedule
from mlx_kiln.ir import Node
from mlx_kiln.ir.graph import ancestors, maker_of
from mlx_kiln.ir.ops.fusion import anchor_of, op_of
from mlx_kiln.ir.ops.gradients import GRADIENT_OPS


def longest_branch_first(program: Program) -> tuple[Schedule, ...]:
    """Order the steps so that a short branch, such as a shortcut, runs after the long one.

    A backward pass has many side branches that each end in a weight's small gradient. They run as
    soon as they can, which frees the cotangents that they read.
    """
    steps = {step.node: step for step in program.steps}
    makers = {call: step.node for step in program.steps for call in step.calls}
    needs: dict[Node, list[Node]] = {}
    depth: dict[Node, int] = {}
    for node, step in steps.items():
        read = map(maker_of, (*step.operands, *(x for y in step.calls for x in y.inputs)))
        others = dict.fromkeys(makers[x] for x in read if makers.get(x, node) is not node)
        depth[node] = 1 + max((depth[x] for x in others), default=0)
        needs[node] = sorted(others, key=lambda x: -depth[x])
    needed = {other for others in needs.values() for other in others}
    ends = [node for node in steps if node not in needed]
    if any(op_of(node) in GRADIENT_OPS for node in steps):
        sums = (x for x in steps if op_of(x) == "weight_gradient" or _sums_positions(anchor_of(x)))
        ends = sorted((*sums, *ends), key=depth.__getitem__)
    return tuple(steps[node] for node in ancestors(ends, operands_of=needs.__getitem__))


def _sums_positions(node: Node) -> bool:
    """Whether it leaves one number a channel, as a bias's gradient does."""
    return node.op == "reduce" and node.size == node.shape[-1]
