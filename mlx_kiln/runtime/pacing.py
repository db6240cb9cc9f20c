"""Holds a run back at its checkpoints, until MLX has freed enough for the next window of work."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Iterator, Set
from contextlib import contextmanager
from contextvars import ContextVar

import mlx.core as mx

from mlx_kiln.runtime.batches import Checkpoint

progress: ContextVar[Callable[[int, int], None] | None] = ContextVar("progress", default=None)
"""Is told, at each checkpoint, how many have been passed and how many there are."""

_WATCHING_SECONDS = 0.005
_RELEASE_SECONDS = 0.001
"""MLX frees on another thread, a moment after a wait for the work has ended."""
_NEGLIGIBLE_BYTES = 256
"""A change in MLX's count that is not worth a wait, such as a few scalars of work in flight."""


@contextmanager
def reporting_to(report: Callable[[int, int], None] | None) -> Iterator[None]:
    """For one run. What follows its last checkpoint is one more part, so it ends with all done."""
    if report is None:
        yield
        return
    parts = 1

    def passed(done: int, checkpoints: int) -> None:
        nonlocal parts
        report(done, parts := checkpoints + 1)

    token = progress.set(passed)
    try:
        yield
    finally:
        progress.reset(token)
    report(parts, parts)


class Ceiling:
    """Keeps MLX's buffers, the cached ones too, within what the runs in progress may take.

    MLX reuses a freed buffer only for a like size, and trims its cache only at its memory limit.
    That limit is one for the process, so this is too.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rooms: list[int] = []
        self._before = self._callers_limit = 0

    @contextmanager
    def leaving(self, room: int) -> Iterator[None]:
        """Surrounds a run that may allocate so many bytes."""
        with self._lock:
            if not self._rooms:
                self._before, self._callers_limit = mx.get_active_memory(), mx.get_memory_limit()
            self._rooms.append(room)
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                self._rooms.remove(room)
                self._apply()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """In here, MLX has the limit that the caller gave it."""
        with self._lock:
            if self._rooms:
                mx.set_memory_limit(self._callers_limit)
            try:
                yield
            finally:
                if self._rooms:
                    self._apply()

    def _apply(self) -> None:
        needed = self._before + sum(self._rooms) if self._rooms else self._callers_limit
        mx.set_memory_limit(min(needed, self._callers_limit))


CEILING = Ceiling()


class Clearance:
    """Waits until MLX has freed what a program's earlier runs left behind."""

    def __init__(self) -> None:
        self._idle_bytes = 0

    def wait(self) -> None:
        """A wait for an idle device takes as long as a dozen launches, so the count comes first."""
        if abs(mx.get_active_memory() - self._idle_bytes) > _NEGLIGIBLE_BYTES:
            mx.synchronize()
        self._idle_bytes = mx.get_active_memory()


class Pacer:
    """Paces one run.

    While windows are short it only watches MLX's count of memory, since a thread that sleeps wakes
    too late to keep the device busy. From the first long one on, it waits for the work itself.
    """

    def __init__(self, checkpoints: int, *, is_lazy: bool) -> None:
        self._total, self._passed = checkpoints, 0
        self._before = mx.get_active_memory()
        self._is_lazy = self._watches = is_lazy
        self._reached: Checkpoint | None = None
        self._latest: list[mx.array] = []
        self._window_before: list[mx.array] = []
        self._held: set[Hashable] = set()

    def reach(self, checkpoint: Checkpoint, latest: list[mx.array]) -> None:
        """A window has been submitted, which ends in these arrays."""
        self._reached, self._latest = checkpoint, latest

    def release(self, tensors: Set[Hashable]) -> None:
        """Let the next work write into these tensors in place.

        MLX holds what was submitted until it is done, and meanwhile a write would copy it all.
        """
        if not self._held.isdisjoint(tensors):
            mx.synchronize()
            self._held.clear()
        self._held |= tensors

    @contextmanager
    def building(self) -> Iterator[None]:
        """Surrounds the making of a batch. A lazy one takes no memory, so it is made first."""
        if not self._is_lazy:
            self._wait()
        yield
        self._wait()

    def _wait(self) -> None:
        if not (checkpoint := self._reached):
            return
        ceiling = self._before + checkpoint.room
        self._watches = self._watches and _falls_to(ceiling, _WATCHING_SECONDS)
        if not self._watches:
            mx.eval(self._latest if checkpoint.drains else self._window_before)
            self._window_before = [] if checkpoint.drains else self._latest
            if not _falls_to(ceiling, _RELEASE_SECONDS):
                mx.synchronize()  # surer, but it leaves the device idle
        self._reached, self._latest = None, []
        self._passed += 1
        if report := progress.get():
            report(self._passed, self._total)


def _falls_to(ceiling: int, seconds: float) -> bool:
    deadline = time.perf_counter() + seconds
    while mx.get_active_memory() > ceiling:
        if time.perf_counter() > deadline:
            return False
    return True
