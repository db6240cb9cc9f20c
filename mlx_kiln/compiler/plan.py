"""The steps of a lowered program, with what each costs."""

from __future__ import annotations

from dataclasses import dataclass

from mlx_kiln.codegen.program import Lowered, Program
from mlx_kiln.compiler.cost import CHIPS, copies_in, work_of_step
from mlx_kiln.compiler.memory.footprint import Footprint
from mlx_kiln.ir import DType, Node
from mlx_kiln.ir.ops.fusion import inner_nodes, op_of
from mlx_kiln.settings import Settings, cited_in


@dataclass(frozen=True)
class Step:
    """One row of a plan."""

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
    """Twice the multiplies that its products execute."""
    bytes_moved: int
    memory_bytes: int
    seconds: float
    """By the cost model."""


def planned(program: Program) -> list[Lowered]:
    """The steps that a plan lists."""
    return [step for step in program.steps if step.calls and step.node.inputs]


def _has_float32(node: Node) -> bool:
    return any(x.dtype is DType.f32 for x in (node, *node.inputs))


def describe(step: Lowered, memory: Footprint, settings: Settings) -> Step:
    node = step.node
    moving = [call for call in step.calls if call.inputs and call not in memory.views]
    works = [*work_of_step(step, settings), *copies_in(step, memory.views)]
    variant, reason = ("stock", "MLX's own op") if moving else ("view", "no data moves")
    if node.choice:
        variant, reason = node.choice.variant, node.choice.reason
    wide = (name for x in inner_nodes(node) if _has_float32(x) for name in x.sources)
    for why in dict.fromkeys(filter(None, map(settings.kept_wide.get, wide))):
        reason += f"; kept in float32: {why}"
    return Step(
        op=op_of(node),
        ops=tuple(inner.op for inner in inner_nodes(node)),
        kind="generated" if step.launches else "stock",
        variant=variant,
        reason=reason,
        thresholds=cited_in(reason),
        launches=len(moving),
        kernels=tuple(dict.fromkeys(launch.kernel.name for launch in step.launches)),
        nodes=node.sources,
        results=tuple(map(str, node.types)),
        flops=round(2 * sum(work.multiplies for work in works)),
        bytes_moved=round(sum(work.bytes_moved for work in works)),
        memory_bytes=max(memory.during[call] for call in step.calls),
        seconds=CHIPS[settings.machine.chip].seconds(works),
    )
