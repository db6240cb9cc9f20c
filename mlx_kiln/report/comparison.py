"""What stock MLX spends on the work of each step of a plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from mlx_kiln.codegen.chains import compiled_chains
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.work import Work, traffic
from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.plan import Step, listed_steps
from mlx_kiln.ir import Graph, Node
from mlx_kiln.report.plan import Plan

_NN_PASSES = {"group_norm": 3, "l2_norm": 2}
_NN_PASSES |= dict.fromkeys(("layer_norm", "rms_norm", "upsample", "reduce", "pool"), 1)
"""Over memory. A GroupNorm is a copy, a layer norm and a copy back; its affine joins the SiLU."""


def ported_work(program: Program, device: Device) -> dict[Node, list[Work]]:
    """Return the work of each call that `mlx.nn` under `mx.compile` does in a way of its own."""
    works = compiled_chains(Graph(program.inputs, program.outputs))
    for call in (x for x in program.calls if x.op in _NN_PASSES):
        share = device.slow_pass_share if call.op == "group_norm" else 1
        works[call] = [Work(traffic(call), utilisation=share)] * _NN_PASSES[call.op]
    return works


def under_mx_compile(stages: Sequence[Compiled]) -> Plan:
    """A plan of stock ops, priced as a port to `mlx.nn` under `mx.compile`."""
    plan, steps = Plan.of(stages), []
    rows = iter(plan.steps)
    for stage in dict.fromkeys(stages):
        device = stage.solution.device
        ported, chip = ported_work(stage.program, device), device.chip
        for (schedule, _, _), row in zip(listed_steps(stage.solution), rows, strict=False):
            if all(call in ported for call in schedule.calls):
                works = [work for call in schedule.calls for work in ported[call]] * row.turns
                moved, seconds = round(sum(x.bytes_moved for x in works)), chip.seconds(works)
                steps.append(replace(row, launches=len(works), bytes_moved=moved, seconds=seconds))
            else:
                steps.append(row)
    return replace(plan, steps=steps)


@dataclass
class Share:
    """The part of a stock plan that does one step's work."""

    seconds: float = 0
    bytes_moved: float = 0
    memory_bytes: int = 0
    """The most that the stock plan holds meanwhile."""


def stock_shares(ours: Sequence[Step], stock: Sequence[Step]) -> list[Share | None]:
    """Each stock step goes to the steps that do the same op for the same node of the model.

    One that ours do without, such as a cast, goes with the step before it. Strips divide it by
    their traffic. A step that stock MLX has no need of gets `None`.
    """
    doers: dict[Hashable, list[int]] = defaultdict(list)
    for index, step in enumerate(ours):
        for key in dict.fromkeys(_keys(step)):
            doers[key].append(index)
    # Pooled first, since an unrolled loop has many steps of one key on both sides.
    pools: dict[Hashable, list[Step]] = defaultdict(list)
    key = next(iter(doers), None)
    for step in stock if doers else ():
        key = next((key for key in _keys(step) if key in doers), key)
        pools[key].append(step)
    shares: dict[int, Share] = defaultdict(Share)
    for key, pool in pools.items():
        seconds, moved = sum(x.seconds for x in pool), sum(x.bytes_moved for x in pool)
        memory = max(x.memory_bytes for x in pool)
        weights = {index: ours[index].bytes_moved + 1 for index in doers[key]}
        whole = sum(weights.values())
        for index, weight in weights.items():
            share = shares[index]
            share.seconds += seconds * weight / whole
            share.bytes_moved += moved * weight / whole
            share.memory_bytes = max(share.memory_bytes, memory)
    return [shares.get(index) for index in range(len(ours))]


def _keys(step: Step) -> Iterator[Hashable]:
    """What a step can be known by, the most telling first."""
    yield from ((name, op) for name in reversed(step.nodes) for op in step.ops)
    yield from reversed(step.nodes)
    yield from ((op, step.results) for op in step.ops)
