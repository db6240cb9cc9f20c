"""Decides where the executor waits for the device.

MLX frees a buffer only once the work that reads it has finished. So the executor submits a window
of work at a time, and waits for the window before: at most two windows' dead buffers exist at once.
Near a limit the windows shrink, until each call is waited for.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mlx_kiln.runtime.batches import Checkpoint, Waits
from mlx_kiln.settings import Settings

_WINDOWS_IN_SPARE_MEMORY, _WINDOWS_IN_TIGHT_MEMORY = 3, 4
_SLACKS_IN_A_WINDOW = 4
"""With less slack than this share, the work between two waits would be too short to hide one."""


class Event(NamedTuple):
    """The bytes that a call allocates, and those that are dead once it has run."""

    allocated: float
    freed: float
    moves_data: bool = True


def least_peak(events: Sequence[Event]) -> int:
    """Return the most that is allocated at once, if every call is waited for."""
    most = live = 0.0
    for allocated, freed, _ in events:
        most, live = max(most, live + allocated), live + allocated - freed
    return int(most)


class _Allowance(NamedTuple):
    """What a run may allocate at once."""

    ceiling: float
    windows: int = _WINDOWS_IN_SPARE_MEMORY
    """How many windows share the room for dead buffers; 0 if there is room for them all."""
    is_used_up: bool = False
    """Whether the run takes all of it, and not only what two windows need."""


def _allowance(events: Sequence[Event], fixed: int, settings: Settings, limit: float) -> _Allowance:
    """Return the lowest peak once the weights are loaded, with some slack for dead buffers."""
    threshold, live = settings.threshold, least_peak(events)
    least, window = fixed + live, threshold("memory.window_bytes")
    # These two shares are given for speed, where short steps would not hide a wait.
    of_peak = least * threshold("memory.slack_percent") // 100
    of_window = window * threshold("memory.window_percent") // 100
    if 3 * live < 2 * of_window:  # such small tensors come and go in finer steps
        of_window = 0
    usual = max(live // 2, window // _SLACKS_IN_A_WINDOW)
    slack = min(max(usual, of_peak, of_window), threshold("memory.slack_bytes"))
    with_slack = math.inf if live <= threshold("memory.unpaced_bytes") else least + slack
    ceiling = min(limit, with_slack)
    if fixed + sum(event.allocated for event in events) <= ceiling:
        return _Allowance(ceiling, windows=0)
    if limit <= with_slack or usual >= max(of_peak, of_window):
        return _Allowance(ceiling)
    windows = _WINDOWS_IN_TIGHT_MEMORY if of_window > of_peak else _WINDOWS_IN_SPARE_MEMORY
    return _Allowance(ceiling, windows, is_used_up=True)


def paced(
    events: Sequence[Event],
    fixed: int,
    forced: Mapping[int, bool],
    loops: Sequence[range],
    settings: Settings,
    limit: float,
) -> tuple[list[int], Waits]:
    """Return the bytes in use during each call, and the waits that keep them within `limit`.

    `fixed` bytes are in use throughout. `forced` has the calls that must start a window, each with
    whether to wait for all work first. Each of `loops` is some calls that are repeated.
    """

    def moving(calls: Iterable[int]) -> int:
        return next(call for call in calls if events[call].moves_data)

    # Every turn starts with nothing queued, and so needs the same memory.
    edges = [edge for loop in loops for edge in (loop.start, loop.stop)]
    forced = {**forced, **{moving(range(edge, len(events))): True for edge in edges}}
    ceiling, windows, is_used_up = _allowance(events, fixed, settings, limit)
    window_bytes = settings.threshold("memory.window_bytes")
    during: list[int] = []
    ends: list[tuple[int, bool, float]] = []
    last: int | None = None
    live, window, dead, dead_before = float(fixed), 0.0, 0.0, 0.0
    for call, (allocated, freed, moves_data) in enumerate(events):
        spare = ceiling - live - allocated
        is_full = window >= window_bytes or windows * dead >= spare or call in forced
        if last is not None and moves_data and (is_full or dead + dead_before > spare):
            drains = dead > spare or not window_bytes or forced.get(call, False)
            ends.append((last, drains, window))
            window, dead, dead_before = 0, 0, 0 if drains else dead
        during.append(int(live + allocated + dead + dead_before))
        live, window, dead = live + allocated - freed, window + allocated, dead + freed
        last = call if moves_data else last
    if ends and is_used_up:  # the next window may then start before the last but one is freed
        unused = max(0, int(ceiling) - max(during))
        during = [size + unused for size in during]
    own_peak = max(during, default=fixed) - fixed
    next_windows = [*(size for _, _, size in ends), window][1:]
    checkpoints = {
        end: Checkpoint(drains, own_peak - int(size))
        for (end, drains, _), size in zip(ends, next_windows, strict=True)
    }
    for loop in loops:  # a turn's last window is followed by its first too
        before, end = (moving(reversed(range(edge))) for edge in (loop.start, loop.stop))
        checkpoints[end] = Checkpoint(True, min(checkpoints[x].room for x in (before, end)))
    return during, Waits(checkpoints, at_start=fixed + 2 * own_peak > ceiling)
