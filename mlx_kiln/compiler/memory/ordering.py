"""Orders a program's steps so that fewer large tensors are alive at once."""

from __future__ import annotations

from mlx_kiln.codegen.program import Program, Schedule, buffer_of
from mlx_kiln.ir import Node
from mlx_kiln.ir.graph import ancestors


def longest_branch_first(program: Program) -> tuple[Schedule, ...]:
    """Order the steps so that a short branch, such as a shortcut, runs after the long one."""
    steps = {step.node: step for step in program.steps}
    makers = {call: step.node for step in program.steps for call in step.calls}
    needs: dict[Node, list[Node]] = {}
    depth: dict[Node, int] = {}
    for node, step in steps.items():
        read = (
            buffer_of(x)[0] for x in (*step.operands, *(x for y in step.calls for x in y.inputs))
        )
        others = dict.fromkeys(makers[x] for x in read if makers.get(x, node) is not node)
        depth[node] = 1 + max((depth[x] for x in others), default=0)
        needs[node] = sorted(others, key=lambda x: -depth[x])
    needed = {other for others in needs.values() for other in others}
    ends = [node for node in steps if node not in needed]
    return tuple(steps[node] for node in ancestors(ends, operands_of=needs.__getitem__))
