"""Runs a program one step at a time, for profiling, tuning and finding a wrong number."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import mlx.core as mx

from mlx_kiln.codegen.program import Program, Schedule, buffer_of
from mlx_kiln.ir import Node
from mlx_kiln.ir.graph import last_uses
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.executor import Executor

_BATCH_SECONDS = 0.01
_MAX_IN_A_ROW = 16
_ROUNDS = 7


@dataclass(frozen=True)
class Stepped:
    """A step that has run, and can run again."""

    step: Schedule
    number: int
    """Its row in the plan."""
    turn: int
    operands: list[mx.array]
    results: list[mx.array]
    again: Callable[[], object]


def step_through(program: Program, target: str, inputs: Sequence[mx.array]) -> Iterator[Stepped]:
    """Run each step, and those of a loop at each of its turns."""
    targets.launchers(target, program.launches)  # in parallel
    values: dict[Node, mx.array] = dict(zip(program.inputs, inputs, strict=True))
    reads = [_reads(step) for step in program.steps]
    dying = last_uses(reads, program.inputs)
    numbers = list(accumulate(1 if x.calls and x.operands else 0 for x in program.steps))

    def run(index: int, turn: int) -> Iterator[Stepped]:
        step, read = program.steps[index], reads[index]
        with targets.running_on(target):
            values.update({x: x.constant.resident for x in read if x.is_constant})
        executor = Executor(Program(read, (step,), step.results), target)
        again = partial(executor, [values[x] for x in read], turn=turn)
        mx.eval(results := again())
        values.update(zip(step.results, results, strict=True))
        if step.calls and step.operands:
            operands = [values[x] for x in step.operands]
            own = results[: len(step.node.types)]
            yield Stepped(step, numbers[index], turn, operands, own, again)
        for x in dying[index]:
            del values[x]

    loops = {loop.steps[-1]: loop for loop in program.loops}
    for index in range(len(program.steps)):
        yield from run(index, 0)
        if loop := loops.get(index):
            for turn in range(1, loop.turns):
                values.update(zip(loop.variables, [values[x] for x in loop.latest], strict=True))
                for each in loop.steps:
                    yield from run(each, turn)


def _reads(step: Schedule) -> tuple[Node, ...]:
    """Return the step's operands, and whatever else it reads of earlier steps."""
    own = set(step.calls)
    read = (x for node in step.calls for x in node.inputs if not x.is_constant)
    return tuple(x for x in dict.fromkeys((*step.operands, *read)) if buffer_of(x)[0] not in own)


def race(*rivals: Callable[[], object]) -> list[float]:
    """The time of one call to each, which submits work. Several share a wait, as a model's do.

    The rivals take turns, so that they meet the same clock speeds. Each one's best round counts,
    since a wait can end a millisecond late.
    """

    def batch(submit: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            submit()
        mx.eval(submit())
        return (time.perf_counter() - start) / count

    def in_a_row(submit: Callable[[], object]) -> int:
        warm = min(batch(submit, 1), batch(submit, 1))
        return max(1, min(_MAX_IN_A_ROW, int(_BATCH_SECONDS / warm)))

    counts = [in_a_row(submit) for submit in rivals]
    rounds = [list(map(batch, rivals, counts)) for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]
