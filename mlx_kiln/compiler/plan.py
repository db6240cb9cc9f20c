"""The steps of an emitted program, with what each costs."""

from __future__ import annotations

from dataclasses import dataclass

from mlx_kiln.codegen.program import Schedule
from mlx_kiln.compiler.attribution import layers_of, parts_of
from mlx_kiln.compiler.memory.footprint import StepUse
from mlx_kiln.compiler.solution import Solution
from mlx_kiln.ir import DType, Node
from mlx_kiln.ir.ops.fusion import op_of
from mlx_kiln.settings import cited_in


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
    """Generated kernels, and those that the cost model counts in MLX's own ops."""
    kernels: tuple[str, ...]
    nodes: tuple[str, ...]
    results: tuple[str, ...]
    flops: int
    """Twice the multiplies that its products execute."""
    bytes_moved: int
    memory_bytes: int
    seconds: float
    """By the cost model."""
    layer: str
    """The path of the module that it works for. Without modules, a node's name."""
    part: str
    """Which of that work it does, such as "strip 3 of 8" or "recomputed". Empty if all of it."""
    turns: int = 1
    """How often a call runs it. The launches, the work and the time are for all of them."""


def listed_steps(solution: Solution) -> list[tuple[Schedule, StepUse, int]]:
    """Return the steps that a plan lists, each with its use of memory and its turns."""
    every = zip(solution.program.steps, solution.memory.steps, solution.program.turns, strict=True)
    return [(step, use, turns) for step, use, turns in every if step.calls and step.node.inputs]


def plan_rows(solution: Solution, runs: int = 1) -> dict[Schedule, Step]:
    """Return each listed step with its row, for so many runs."""
    listed = listed_steps(solution)
    nodes = [step.node for step, _, _ in listed]
    layers = layers_of(nodes, solution.modules)
    parts = parts_of(nodes, [turns for _, _, turns in listed], solution.whole)
    return {
        step: _described(step, use, runs * turns, layer, part, solution)
        for (step, use, turns), layer, part in zip(listed, layers, parts, strict=True)
    }


def _has_float32(node: Node) -> bool:
    return any(x.dtype is DType.f32 for x in (node, *node.inputs))


def _described(
    step: Schedule, use: StepUse, turns: int, layer: str, part: str, solution: Solution
) -> Step:
    node, works, launches = step.node, (*step.work, *use.copies), step.launches
    variant, reason = ("stock", "MLX's own op") if use.moves_data else ("view", "no data moves")
    if node.choice:
        variant, reason = node.choice.variant, node.choice.reason
    absorbs, kept = step.absorbs, solution.kept_wide
    wide = (name for x in absorbs if kept and _has_float32(x) for name in x.sources)
    for why in dict.fromkeys(filter(None, map(kept.get, wide))):
        reason += f"; kept in float32: {why}"
    return Step(
        op=op_of(node),
        ops=tuple(inner.op for inner in absorbs),
        kind="generated" if launches else "stock",
        variant=variant,
        reason=reason,
        thresholds=cited_in(reason),
        launches=turns * sum(work.launches for work in works),
        kernels=tuple(dict.fromkeys(launch.kernel.name for launch in launches)),
        nodes=node.sources,
        results=tuple(map(str, node.types)),
        flops=round(2 * turns * sum(work.multiplies for work in works)),
        bytes_moved=round(turns * sum(work.bytes_moved for work in works)),
        memory_bytes=use.peak_bytes,
        seconds=turns * solution.device.chip.seconds(works),
        layer=layer,
        part=part,
        turns=turns,
    )
