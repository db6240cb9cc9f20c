"""A plan, as a table and as plain data."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.plan import Step, plan_rows


def in_units(count: float, unit: str = "B") -> str:
    base, prefixes = (1024, ("", "Ki", "Mi", "Gi", "Ti")) if unit == "B" else (1000, ("", *"kMGT"))
    power = sum(count >= base**n for n in range(1, len(prefixes)))
    return f"{count / base**power:.{1 if power else 0}f} {prefixes[power]}{unit}"


def plain_table(columns: list[str], rows: list[list[str]]) -> str:
    """Cells are text, never markup: they may hold names from a model file."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*columns, box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(Text, row))
    page = io.StringIO()
    Console(file=page, width=400, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


class Verdict(NamedTuple):
    """Who runs a call of an MLX function."""

    is_for_the_plan: bool = True
    reason: str = ""


@dataclass(frozen=True)
class Plan:
    """What a model will do for one set of input shapes."""

    target: str
    steps: list[Step]
    peak_bytes: int
    weight_bytes: int
    waiting: tuple[str, ...] = ()
    """Nodes whose shapes depend on data. What follows them is planned when the model runs."""
    stages: int = 1
    """Between stages, the model waits for checks or sizes. The plan assumes how they turn out."""
    chip: str = ""
    """The chip for which each step's `seconds` are modelled."""
    runs: bool = True
    """False if MLX runs such calls itself, as it was timed to be faster."""
    why: str = ""
    """For MLX code, the reason for `runs`."""

    @staticmethod
    def of(
        stages: Sequence[Compiled], waiting: tuple[str, ...], verdict: Verdict | None = None
    ) -> Plan:
        solutions = [stage.solution for stage in stages]
        weight_bytes = sum(x.type.nbytes for x in {y for x in solutions for y in x.program.held})
        steps = []
        for solution in solutions:
            others = weight_bytes - solution.memory.weight_bytes  # they stay between runs
            for step in plan_rows(solution).values():
                steps.append(
                    replace(step, memory_bytes=step.memory_bytes + others) if others else step
                )
        peak = weight_bytes + max(x.memory.peak_bytes - x.memory.weight_bytes for x in solutions)
        device = solutions[0].device
        facts = steps, peak, weight_bytes, waiting, len(stages), device.chip.name
        return Plan(device.name, *facts, *(verdict or Verdict()))

    def to_dict(self) -> dict[str, Any]:
        def listed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: list(value) if isinstance(value, tuple) else value for key, value in pairs}

        return asdict(self, dict_factory=listed)

    @property
    def peak_step(self) -> int | None:
        """The number, from 1, of the step at the peak. `None` if loading the weights takes more."""
        steps = enumerate(self.steps, 1)
        return next((n for n, step in steps if step.memory_bytes >= self.peak_bytes), None)

    def __str__(self) -> str:
        columns = ["#", "step", "result", "kind", "variant", "launches", "work", "moved", "memory"]
        cells = [[str(number), *_cells(step)] for number, step in enumerate(self.steps, 1)]
        return f"{plain_table([*columns, 'ms', 'reason'], cells)}\n{self.summary()}"

    def summary(self) -> str:
        generated = sum(step.kind == "generated" for step in self.steps)
        at_peak = f" at step {self.peak_step}" if self.peak_step else ""
        summary = (
            f"{self.target}: {len(self.steps)} steps ({generated} generated), "
            f"{sum(step.launches for step in self.steps)} launches, "
            f"{in_units(sum(step.flops for step in self.steps), 'FLOP')}, "
            f"peak {in_units(self.peak_bytes)}{at_peak} "
            f"with {in_units(self.weight_bytes)} of weights, "
            f"{1000 * sum(step.seconds for step in self.steps):.1f} ms modelled on an {self.chip}"
        )
        if self.stages > 1:
            summary += f"\nIt has {self.stages} stages. Sizes that depend on data are assumed."
        if self.waiting:
            summary += f"\nThe rest depends on data, at {', '.join(map(repr, self.waiting))}."
        if self.why:
            summary += f"\n{'The plan runs' if self.runs else 'MLX runs in its place'}: {self.why}."
        return summary


def label(every_op: Sequence[str], most: int = 6) -> str:
    ops = [op for op in every_op if op != "reshape"] or list(every_op)
    return " ".join(ops if len(ops) <= most else [*ops[: most - 1], f"+{len(ops) - most + 1}"])


def _cells(step: Step) -> list[str]:
    return [
        label(step.ops) + f" (x{step.turns})" * (step.turns > 1),
        step.results[-1],
        step.kind,
        step.variant,
        str(step.launches),
        in_units(step.flops, "FLOP") if step.flops else "",
        in_units(step.bytes_moved) if step.bytes_moved else "",
        in_units(step.memory_bytes),
        f"{1000 * step.seconds:.3f}" if step.seconds else "",
        step.reason,
    ]
