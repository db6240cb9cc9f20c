"""The kinds of call of an MLX function, each with its segments and its race against MLX."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_kiln.model.prospects import Prospect

DOUBTFUL_GAIN = 1.5
_SAMPLES, _LONG_SECONDS = 3, 0.1
"""The calls that are timed on each side. One warm call is enough if it takes so long."""


class Signature(NamedTuple):
    """What tells kinds of call apart, at next to no cost."""

    form: Hashable
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(name: str, given: Mapping[str, Any], arrays: Sequence[mx.array]) -> Signature:
        kinds = frozenset((key, type(x)) for key, x in given.items())
        form = name, kinds, tuple((x.ndim, x.dtype) for x in arrays)
        return Signature(form, tuple(x.shape for x in arrays))

    @property
    def size(self) -> int:
        return max(1, sum(map(math.prod, self.shapes)))


@dataclass(eq=False)
class Route:
    """The segments of one kind of call, as the last such call that was read had them."""

    prospects: Counter[Prospect] = field(default_factory=Counter)
    is_guess: bool = False
    """Whether no such call has been read, so that one prospect stands for all, by another size."""
    is_warm: bool = False
    """Whether its plans have run, so that the next call can be timed."""
    planned_times: list[float] = field(default_factory=list)
    plain_times: list[float] = field(default_factory=list)

    @property
    def wanted(self) -> list[Prospect]:
        """Those that a plan is to run in the next call."""
        return [x for x, count in self.prospects.items() if x.is_wanted(count)]

    @property
    def planned(self) -> list[Prospect]:
        return [x for x in self.prospects if x.has_plan and not x.has_lost]

    @property
    def is_racing(self) -> bool:
        planned = self.planned
        is_open = self.is_warm and any(x.times is None for x in planned)
        return is_open and not any(x.needs_memory for x in planned)

    @property
    def is_mlxs_turn(self) -> bool:
        return self.is_racing and _are_enough(self.planned_times, True)

    def note_time(self, seconds: float, is_plain: bool) -> None:
        """Add a call's time, and end the race if that decides it."""
        (self.plain_times if is_plain else self.planned_times).append(seconds)
        if not _are_enough(self.planned_times, True):
            return
        times = [min(self.planned_times)]
        modelled = sum(count * x.appraisal.seconds for x, count in self.prospects.items())
        # If MLX has run it already, a few more such calls raise no peak.
        is_cheap = all(x.has_run_on_mlx for x in self.prospects)
        if is_cheap or modelled < DOUBTFUL_GAIN * times[0]:
            if not _are_enough(self.plain_times, is_cheap):
                return
            times.append(min(self.plain_times))
        for prospect in self.planned:
            prospect.note_times(times)
        self.planned_times, self.plain_times = [], []


def _are_enough(times: list[float], is_warm: bool) -> bool:
    return len(times) >= _SAMPLES or (len(times) >= 2 - is_warm and min(times) >= _LONG_SECONDS)
