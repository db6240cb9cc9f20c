"""Who is to run one segment of an MLX call, and why."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping

import mlx.core as mx

from mlx_kiln.codegen.devices import Device
from mlx_kiln.compiler.accounts import Account
from mlx_kiln.model.appraisal import Appraisal
from mlx_kiln.model.segments import Segment
from mlx_kiln.report.plan import Verdict
from mlx_kiln.report.text import in_units

_LOADING = 0.5
"""The share of planning that a plan from the disk still takes."""
_RETRIAL = 50
"""How many times over the modelled savings must repay a plan that has lost, for another race."""
_LEAST_FREE = 0.1
_TIE = 1.02
"""A plan that is no slower than this is kept, since it takes less memory."""


class Side(enum.StrEnum):
    """A way to run a call. Its value is how a verdict names it."""

    PLAN = "with it"
    PLAIN = "on MLX"
    PORT = "under mx.compile"


class Prospect:
    """What a plan would gain for one graph, and what has become of it."""

    def __init__(self, device: Device, key: str, family: str, appraisal: Appraisal) -> None:
        self.family, self.appraisal = family, appraisal
        """`family` is equal for the same ops at any size. Their plans share kernels."""
        saving = max(0, appraisal.saving - appraisal.reading)
        self.account = Account(device, f"{device.settings.allows_tf32} {key}", saving)
        self.has_plan = self.is_refused = self.has_run_on_mlx = self.shares_kernels = False
        self.segment: Callable[[], Segment | None] = lambda: None
        self._device = device

    @property
    def needs_memory(self) -> bool:
        return self.appraisal.peak_bytes > room_on(self._device)

    @property
    def times(self) -> Mapping[Side, float] | None:
        """The seconds of a whole call with its plans, and on each side that was in doubt.

        A loss is forgotten after a long while, as other work on the machine may have caused it.
        """
        account = self.account
        times: Mapping[Side, float] | None = account.notes.get("race")
        since = (account.all_runs - account.notes.get("timed_at", 0)) * account.saving
        is_stale = since >= _RETRIAL * (self.appraisal.planning + self.appraisal.building)
        return None if times and is_stale and _winner(times) is not Side.PLAN else times

    @property
    def side(self) -> Side:
        """Who runs it once that has been repaid."""
        times = self.times
        return _winner(times) if times and not self.needs_memory else Side.PLAN

    def is_wanted(self, coming: int = 0) -> bool:
        """Whether to take it from plain MLX, counting so many runs that are about to come."""
        if self.is_refused or self.side is Side.PLAIN:
            return False
        return self.has_plan or self.needs_memory or self._repays(coming)

    def _repays(self, coming: int) -> bool:
        planning, building = self.appraisal.planning, self.appraisal.building
        cost, loading = planning + building * (not self.shares_kernels), _LOADING * planning
        is_stored = "is_stored" in self.account.notes
        return self.account.repays(loading if is_stored else cost, loading, coming)

    def note_plan(self) -> None:
        self.has_plan = True
        if "is_stored" not in self.account.notes:
            self.account.note(is_stored=True)

    def note_times(self, times: Mapping[Side, float]) -> None:
        """A plan that has lost is let go, with the weights that it has repacked."""
        self.account.note(race=times, timed_at=self.account.all_runs)
        if self.side is not Side.PLAN and (segment := self.segment()):
            segment.bindings = []

    def verdict(self) -> Verdict:
        """For a segment that has had a plan."""
        if self.needs_memory:
            return Verdict(True, f"MLX would take about {in_units(self.appraisal.peak_bytes)}")
        if self.times is None:
            return Verdict(True, "it is made, and its next calls are timed")
        ours, *others = (f"{1000 * x:.3g} ms {side}" for side, x in self.times.items())
        modelled = f"is modelled at {1000 * self.appraisal.seconds:.3g} ms on MLX"
        reason = f"a call took {ours}, and {' and '.join(others) or modelled}"
        return Verdict(self.side is Side.PLAN, reason)


def room_on(device: Device) -> float:
    """Return the bytes that MLX may take. If weights all but fill them, a plan mends nothing."""
    working_set = device.threshold("memory.working_set_bytes")
    return max(working_set - mx.get_active_memory(), _LEAST_FREE * working_set)


def _winner(times: Mapping[Side, float]) -> Side:
    fastest = Side(min(times, key=times.__getitem__))
    return Side.PLAN if times[Side.PLAN] <= _TIE * times[fastest] else fastest
