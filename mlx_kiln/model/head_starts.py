"""Starts the plan that a call is expected to need, so that the GPU works while its graph is read.

The results are used only if the graph then turns out to be that plan's, on those very arrays.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from weakref import ref

import mlx.core as mx

from mlx_kiln.errors import KilnError
from mlx_kiln.frontends.mlx.tape import frozen, identities
from mlx_kiln.model.plans import Plans

_FIRST_PATIENCE = 2


class Opening(NamedTuple):
    """The first plan of a call, if all its inputs are among the call's arguments."""

    plans: ref[Plans]
    positions: tuple[int, ...]


class Habit:
    """How calls of one kind have opened. Each wrong guess doubles the evidence for the next."""

    def __init__(self) -> None:
        self._opening: Opening | None = None
        self._streak, self._patience = 0, _FIRST_PATIENCE

    @property
    def expected(self) -> Opening | None:
        return self._opening if self._streak >= self._patience else None

    def note(self, opening: Opening | None) -> None:
        if opening != self._opening:
            self._patience *= 2 if self.expected and self.expected.plans() else 1
            self._opening, self._streak = opening, 0
        self._streak += 1


class HeadStart:
    """Of one call, whose arguments have been submitted."""

    def __init__(self, arguments: Sequence[mx.array], expected: Opening | None) -> None:
        self._arguments = list(map(frozen, arguments))
        self._expected, self._results = expected, list[mx.array]()
        self.opening: Opening | None = None
        if expected and (plans := expected.plans()):
            inputs = (self._arguments[position] for position in expected.positions)
            with suppress(KilnError):  # the code may never give it such arguments
                self._results = plans.run(dict(zip(plans.types, inputs, strict=True)))

    def results_of(self, plans: Plans, inputs: Mapping[str, mx.array]) -> list[mx.array]:
        """Return what the call's first plan gives, and run it unless that has been done."""
        count, self.opening = len(self._arguments), None
        names = identities([*self._arguments, *inputs.values()])
        positions = {name: position for position, name in enumerate(names[:count])}
        if all(name in positions for name in names[count:]):
            self.opening = Opening(ref(plans), tuple(positions[x] for x in names[count:]))
        if self.opening != self._expected:
            self._results = []
        results, self._arguments, self._results = self._results, [], []
        return results or plans.run(inputs)
