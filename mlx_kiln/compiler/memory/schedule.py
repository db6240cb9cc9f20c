"""Orders a program's steps so that fewer large tensors are alive at once."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from mlx_kiln.codegen.program import Lowered, Program
from mlx_kiln.compiler.memory.footprint import footprint
from mlx_kiln.ir import Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.settings import Settings


def scheduled(program: Program, settings: Settings) -> Program:
    """The better of the model's own order and longest branch first.

    What a short branch makes, such as a residual's shortcut, then need not outlive the long one.
    """
    orders = (program, replace(program, steps=tuple(_longest_first(program))))
    return min(orders, key=lambda order: footprint(order, settings, limit=0).peak_bytes)


def _longest_first(program: Program) -> Iterable[Lowered]:
    steps = {step.node: step for step in program.steps}
    makers = {work: step.node for step in program.steps for work in step.calls}
    needs: dict[Node, list[Node]] = {}
    depth: dict[Node, int] = {}
    for node, step in steps.items():
        read = (*step.operands, *(x for work in step.calls for x in work.inputs))
        others = dict.fromkeys(makers[x] for x in read if makers.get(x, node) is not node)
        needs[node] = sorted(others, key=depth.__getitem__, reverse=True)
        depth[node] = 1 + max(map(depth.__getitem__, others), default=0)
    needed = {other for others in needs.values() for other in others}
    ends = [node for node in steps if node not in needed]
    return map(steps.__getitem__, ancestors(ends, operands_of=needs.__getitem__))
