"""The steps of a lowered program, with what each costs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlx_kiln.codegen.lower import Lowered, Program
from mlx_kiln.ir import Node
from mlx_kiln.ir.ops.fused import anchor_of, inner_nodes
from mlx_kiln.ir.ops.linear import multiplies
from mlx_kiln.ir.settings import cited_in
from mlx_kiln.passes.select_conv import is_generated
from mlx_kiln.runtime.memory.footprint import Footprint


@dataclass(frozen=True)
class Step:
    op: str
    """The op around which the step is built, or "elementwise"."""
    ops: tuple[str, ...]
    """Every op that it does."""
    kind: str
    variant: str
    reason: str
    thresholds: dict[str, int]
    """Those that decided the variant."""
    launches: int
    """Generated kernels, and stock ops that move data."""
    kernels: tuple[str, ...]
    nodes: tuple[str, ...]
    results: tuple[str, ...]
    flops: int
    bytes_moved: int
    memory_bytes: int


def planned(program: Program) -> list[Lowered]:
    """The steps that a plan lists."""
    return [step for step in program.steps if step.work and step.node.inputs]


def flops(node: Node) -> int:
    """Those of products alone: the rest is bound by memory."""
    if node.op == "attention":
        q, k, v = node.inputs[:3]
        return 2 * math.prod(q.shape[:3]) * k.shape[1] * (q.shape[3] + v.shape[3])
    return sum(2 * multiplies(x) for x in inner_nodes(node) if x.op in ("conv", "matmul"))


def bytes_moved(work: Node) -> int:
    return sum(type_.nbytes for type_ in (*work.types, *(x.type for x in work.inputs)))


def describe(step: Lowered, memory: Footprint) -> Step:
    node = step.node
    moving = [work for work in step.work if work.inputs and work not in memory.views]
    anchor = anchor_of(node.attrs["body"]) if node.op == "fused" else node
    variant, reason = "stock", "MLX's own op"
    if node.choice and (step.launches or not is_generated(node)):
        variant, reason = node.choice.variant, node.choice.reason
    elif not moving:
        variant, reason = "view", "no data moves"
    return Step(
        op=anchor.op if anchor else "elementwise",
        ops=tuple(inner.op for inner in inner_nodes(node)),
        kind="generated" if step.launches else "stock",
        variant=variant,
        reason=reason,
        thresholds=cited_in(reason),
        launches=len(moving),
        kernels=tuple(dict.fromkeys(launch.kernel.name for launch in step.launches)),
        nodes=node.sources,
        results=tuple(map(str, node.types)),
        flops=flops(node),
        bytes_moved=sum(map(bytes_moved, moving)),
        memory_bytes=max(memory.during[work] for work in step.work),
    )
