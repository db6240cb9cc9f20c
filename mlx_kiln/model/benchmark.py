"""Times a model beside what its user would run without it."""

from __future__ import annotations

import gc
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import mlx.core as mx

from mlx_kiln.compiler.checks.reference import relative_error
from mlx_kiln.errors import KilnError
from mlx_kiln.frontends.mlx.tracer import keeping_the_random_state
from mlx_kiln.model.rivals import COMPILED, OURS, PLAIN, PYTORCH, Rival
from mlx_kiln.model.runner import Runner
from mlx_kiln.report.plan import Plan
from mlx_kiln.report.text import in_units, plain_table

_LEAST_CALLS, _MOST_CALLS, _ENOUGH_SECONDS = 3, 25, 1.0


@dataclass(frozen=True)
class Measurement:
    """One way to run a call."""

    seconds: float
    """The median of warm calls, each with its wait."""
    peak_bytes: int | None
    """MLX's peak in a warm call, with the weights. None if PyTorch runs it."""
    first_call_seconds: float
    error: float
    """The largest difference from the plain call's results, over their largest value."""


@dataclass(frozen=True)
class Benchmark:
    """What `Model.bench` measures. `print` shows it as a table."""

    rows: dict[str, Measurement]
    """By "mlx-kiln", "plain" or "PyTorch", and "mx.compile"."""
    skipped: dict[str, str]
    """Those that could not run, each with the reason."""
    plan: Plan

    def __str__(self) -> str:
        columns = ["", "ms", "against mlx-kiln", "peak", "first call, s", "error"]
        rows = [
            [
                name,
                f"{1000 * x.seconds:.3f}",
                f"{x.seconds / self.rows[OURS].seconds:.2f}x",
                "" if x.peak_bytes is None else in_units(x.peak_bytes),
                f"{x.first_call_seconds:.2f}",
                f"{x.error:.1e}",
            ]
            for name, x in self.rows.items()
        ]
        notes = (f"Not {name}: {reason}" for name, reason in self.skipped.items())
        return "\n".join([plain_table(columns, rows), *notes, self.plan.summary()])


def benchmark(runner: Runner, positional: Sequence[Any], named: Mapping[str, Any]) -> Benchmark:
    """The others run first, so that their peaks hold none of the plan's repacked weights."""
    given, start = runner.by_name(positional, named), perf_counter()
    stages, waiting = runner.planned(given)
    planning = perf_counter() - start
    rivals, expected = runner.rivals(positional, named), list[mx.array]()
    rows: dict[str, Measurement] = {}
    skipped = {name: x for name, x in rivals.items() if isinstance(x, str)}
    for name in (PLAIN, PYTORCH, COMPILED):
        if callable(rival := rivals.pop(name, "")):
            try:
                rows[name] = _measured(rival, expected, has_peak=name != PYTORCH)
            except (ValueError, KilnError) as error:
                if name != COMPILED:
                    raise
                skipped[name] = " ".join(str(error).split())
    ours = rivals[OURS]
    assert callable(ours)

    def settle() -> None:
        for stage in stages:
            stage.settle_doubts()
        for _ in range(_MOST_CALLS):
            if runner.is_racing:
                mx.eval(ours())

    rows = {OURS: _measured(ours, expected, settle, planning), **rows}
    return Benchmark(rows, skipped, runner.annotated(Plan.of(stages, waiting)))


def _measured(
    rival: Rival,
    expected: list[mx.array],
    settle: Callable[[], None] = lambda: None,
    seconds_before: float = 0,
    has_peak: bool = True,
) -> Measurement:
    """The first results become the `expected`. Each rival's first call draws the same numbers."""

    def timed() -> tuple[float, list[mx.array]]:
        with keeping_the_random_state():
            start = perf_counter()
            mx.eval(results := rival())
            return perf_counter() - start, results

    gc.collect()
    first, results = timed()
    expected.extend(() if expected else results)
    error = max(map(relative_error, results, expected), default=0.0)
    del results
    settle()
    mx.synchronize()
    mx.reset_peak_memory()
    times: list[float] = []
    while len(times) < (_LEAST_CALLS if sum(times) > _ENOUGH_SECONDS else _MOST_CALLS):
        times.append(timed()[0])
    peak = mx.get_peak_memory() if has_peak else None
    return Measurement(statistics.median(times), peak, seconds_before + first, error)
