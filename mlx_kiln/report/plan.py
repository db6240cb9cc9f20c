"""A plan, as text and as plain data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.memory.needs import Need
from mlx_kiln.compiler.plan import Step, plan_rows
from mlx_kiln.report.layers import Layer, layer_lines, slowest_layers, step_lines
from mlx_kiln.report.text import in_units, wrapped


class Verdict(NamedTuple):
    """Who runs a call of an MLX function."""

    is_for_the_plan: bool = True
    reason: str = ""


@dataclass(frozen=True)
class Segment:
    """Steps that run without a break. Between segments, the call waits for a value."""

    first_step: int
    """Counted from 1."""
    step_count: int
    runs: int
    """How often one call runs it."""

    def __str__(self) -> str:
        last = self.first_step + self.step_count - 1
        return f"steps {self.first_step} to {last}" + f" (x{self.runs})" * (self.runs > 1)


@dataclass(frozen=True)
class Plan:
    """What a model will do for one set of input shapes."""

    target: str
    steps: list[Step]
    peak_bytes: int
    weight_bytes: int
    segments: tuple[Segment, ...]
    chip: str
    """The chip for which each step's `seconds` are modelled."""
    limit_bytes: int | None
    """The `memory_limit` that it was made for."""
    waiting: tuple[str, ...] = ()
    """Nodes whose shapes depend on data. What follows them is planned when the model runs."""
    left: tuple[str, ...] = ()
    """What MLX or PyTorch runs in place of a plan, and why."""
    runs: bool = True
    """False if MLX runs such calls itself, as it was timed to be faster."""
    why: str = ""
    """For MLX code, the reason for `runs`."""

    @staticmethod
    def of(stages: Sequence[Compiled], waiting: tuple[str, ...] = ()) -> Plan:
        """A stage that runs several times is listed once, with the cost of all its runs."""
        runs = Counter(stages)
        need = Need.together(stage.need for stage in runs)
        steps, segments = list[Step](), []
        for stage, count in runs.items():
            solution = stage.solution
            others = need.weight_bytes - solution.memory.weight_bytes  # they stay between runs
            rows = plan_rows(solution, count).values()
            segments.append(Segment(len(steps) + 1, len(rows), count))
            steps += (
                replace(x, memory_bytes=x.memory_bytes + others) if others else x for x in rows
            )
        device, options = stages[0].solution.device, stages[0].options
        limit = None if options.memory_limit is None else int(options.limit_bytes)
        sizes = need.peak_bytes, need.weight_bytes
        return Plan(device.name, steps, *sizes, tuple(segments), device.chip.name, limit, waiting)

    @property
    def stages(self) -> int:
        """How many times a call starts one of the segments."""
        return sum(segment.runs for segment in self.segments)

    @property
    def layers(self) -> list[Layer]:
        """The model's layers, the slowest first."""
        return slowest_layers(self.steps)

    @property
    def peak_step(self) -> int | None:
        """The number, from 1, of the step at the peak. `None` if loading the weights takes more."""
        steps = enumerate(self.steps, 1)
        return next((n for n, step in steps if step.memory_bytes >= self.peak_bytes), None)

    def to_dict(self) -> dict[str, Any]:
        def listed(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: list(value) if isinstance(value, tuple) else value for key, value in pairs}

        layers = list(map(asdict, self.layers))
        return asdict(self, dict_factory=listed) | {"stages": self.stages, "layers": layers}

    def __str__(self) -> str:
        lines = *layer_lines(self.layers), "", *step_lines(self.steps)
        return "\n".join([self.summary(), "", *lines]).rstrip()

    def summary(self) -> str:
        """The totals, and whatever else holds for the whole call."""
        generated = sum(step.kind == "generated" for step in self.steps)
        at_peak = f" at step {self.peak_step}" if self.peak_step else ""
        limit = f", under a limit of {in_units(self.limit_bytes)}" if self.limit_bytes else ""
        lines = [
            f"{self.target}: {len(self.steps)} steps ({generated} generated), "
            f"{sum(step.launches for step in self.steps)} launches, "
            f"{in_units(sum(step.flops for step in self.steps), 'FLOP')}, "
            f"{1000 * sum(step.seconds for step in self.steps):.1f} ms modelled on an {self.chip}",
            f"Memory: peak {in_units(self.peak_bytes)}{at_peak} "
            f"with {in_units(self.weight_bytes)} of weights{limit}",
        ]
        if self.stages > 1:
            listed = ", ".join(str(x) for x in self.segments if x.step_count)
            lines.append(f"Segments: {listed}.")
        lines += [*self.notes(), *self.left]
        if self.waiting:
            lines.append(f"The rest depends on data, at {', '.join(map(repr, self.waiting))}.")
        return "\n".join(map(wrapped, lines))

    def notes(self) -> list[str]:
        staged = f"It has {self.stages} stages. Sizes that depend on data are assumed."
        verdict = f"{'The plan runs' if self.runs else 'MLX runs in its place'}: {self.why}."
        return [staged] * (self.stages > 1) + [verdict] * bool(self.why)
