"""Says when work that would speed something up has been earned by its runs, in all processes."""

from __future__ import annotations

import functools
import json
from contextlib import suppress
from typing import Any

from mlx_kiln import cache
from mlx_kiln._version import __version__
from mlx_kiln.codegen.devices import Device
from mlx_kiln.runtime import targets

_SHELF, _MOST_BYTES, _MOST_ENTRIES = "accounts", 2**22, 4096
_NOTABLE_SECONDS, _NOTABLE_GROWTH = 0.05, 1.2
"""The count is written when it has grown by both, so that writing costs next to nothing."""


def may_choose(device: Device) -> bool:
    """Whether timings mean anything. The simulator is for checking, so its plans always run."""
    return device.is_present()


@functools.cache
def _trim_once() -> None:
    """Trim the shelf once in a process, since a scan takes as long as a short call."""
    cache.trim(_SHELF, _MOST_BYTES, _MOST_ENTRIES)


class Account:
    """The runs of one graph on this machine, each of which the work would make `saving` faster."""

    def __init__(self, device: Device, key: str, saving: float) -> None:
        self._key = f"{__version__} {targets.device_identity(device.name)} {key}"
        self.saving, self.runs = saving, 0
        self.notes: dict[str, Any] = {}
        """What its owner has learnt, as JSON."""
        self._earlier_runs = self._earlier_processes = self._written_runs = 0
        with suppress(ValueError, TypeError):
            stored = json.loads(cache.read(_SHELF, self._key) or "")
            self._earlier_runs, self._earlier_processes, self.notes = stored

    @property
    def all_runs(self) -> int:
        return self._earlier_runs + self.runs

    def count(self, runs: int = 1) -> None:
        self.runs += runs
        is_notable = (self.runs - self._written_runs) * self.saving >= _NOTABLE_SECONDS
        if is_notable and self.runs >= _NOTABLE_GROWTH * self._written_runs:
            self.note()

    def take_over(self, other: Account) -> None:
        """Take the runs that another has counted in this one's place."""
        self.runs += other.runs
        if other._earlier_runs > self._earlier_runs:
            self._earlier_runs = other._earlier_runs
            self._earlier_processes = other._earlier_processes

    def note(self, **notes: Any) -> None:
        """Keep the count, and these notes."""
        self.notes |= notes
        stored = self.all_runs, self._earlier_processes + 1, self.notes
        cache.write(_SHELF, self._key, json.dumps(stored).encode())
        _trim_once()
        self._written_runs = self.runs

    def repays(self, cost: float, cost_again: float = 0, coming: int = 0) -> bool:
        """Whether the runs so far, and so many `coming`, repay work that takes `cost` seconds now.

        Earlier processes' runs count only if a usual process repays `cost_again`, which each pays.
        """
        usual_runs = self._earlier_runs / max(1, self._earlier_processes)
        counted = self.all_runs if usual_runs * self.saving >= cost_again else self.runs
        return (counted + coming) * self.saving >= cost
