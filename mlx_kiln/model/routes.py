"""The kinds of call of an MLX function, each with its segments and its race against MLX."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_kiln.model.prospects import Prospect, Side

DOUBTFUL_GAIN = 1.5
_SAMPLES, _LONG_SECONDS = 3, 0.5
"""The calls that are timed on each side. One warm call is enough if it takes so long."""


class Signature(NamedTuple):
    """What tells kinds of call apart, at next to no cost."""

    form: str
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(name: str, given: Mapping[str, Any], arrays: Sequence[mx.array]) -> Signature:
        kinds = sorted((key, type(x).__qualname__) for key, x in given.items())
        form = f"{name} {kinds} {[(x.ndim, x.dtype) for x in arrays]}"
        return Signature(form, tuple(x.shape for x in arrays))

    @property
    def size(self) -> int:
        return max(1, sum(map(math.prod, self.shapes)))


@dataclass(eq=False)
class Route:
    """The segments of one kind of call, as the last such call that was read had them."""

    prospects: Counter[Prospect] = field(default_factory=Counter)
    is_guess: bool = False
    """Whether no such call has been read, so that one rough prospect stands for all."""
    is_warm: bool = False
    """Whether its plans have run, so that the next call can be timed."""
    has_run_plain: bool = False
    """Before its race. A call that is read does not count, as MLX then fuses nothing."""
    times: dict[Side, list[float]] = field(default_factory=lambda: {side: [] for side in Side})
    """Those of the race under way."""

    @staticmethod
    def of_guess(guess: Prospect) -> Route:
        return Route(Counter([guess]), is_guess=True)

    @property
    def wanted(self) -> list[Prospect]:
        """Those that are to be taken from plain MLX in the next call."""
        return [x for x, count in self.prospects.items() if x.is_wanted(count)]

    @property
    def planned(self) -> list[Prospect]:
        return [x for x in self.prospects if x.has_plan and x.side is Side.PLAN]

    @property
    def is_racing(self) -> bool:
        planned = self.planned
        is_open = self.is_warm and any(x.times is None for x in planned)
        return is_open and not any(x.needs_memory for x in planned)

    @property
    def side(self) -> Side:
        """Who runs the next call, if it is read."""
        if self.is_racing:
            return self._untimed() or Side.PLAN
        return Side.PORT if {x.side for x in self.wanted} == {Side.PORT} else Side.PLAN

    def note_time(self, side: Side, seconds: float) -> None:
        """Add a call's time, and end the race if that decides it."""
        self.times[side].append(seconds)
        if not self._untimed():
            best = {side: min(times) for side, times in self.times.items() if times}
            for prospect in self.planned:
                prospect.note_times(best)
            self.times = {side: [] for side in Side}

    def _untimed(self) -> Side | None:
        """Return the next side that may be the fastest, and has not been timed enough."""
        planned, plain, ported = self.times.values()
        if not _are_enough(planned, True):
            return Side.PLAN
        modelled = sum(n * x.appraisal.seconds for x, n in self.prospects.items())
        fused = sum(n * x.appraisal.fused.seconds for x, n in self.prospects.items())
        doubtful = DOUBTFUL_GAIN * min(planned)
        # If MLX has run it already, a few more such calls raise no peak.
        is_cheap = all(x.has_run_on_mlx for x in self.prospects)
        if not (plain or is_cheap or fused < doubtful):
            return None
        if not _are_enough(plain, self.has_run_plain):
            return Side.PLAIN
        reading = sum(n * x.appraisal.reading for x, n in self.prospects.items())
        is_fusable = fused < modelled
        may_win = is_fusable and min(plain) * fused / modelled + reading < min(*plain, doubtful)
        # A port's first call makes it.
        return Side.PORT if may_win and not _are_enough(ported[1:], True) else None


def _are_enough(times: list[float], is_warm: bool) -> bool:
    return len(times) >= _SAMPLES or (len(times) >= 2 - is_warm and min(times) >= _LONG_SECONDS)
