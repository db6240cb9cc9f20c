"""Shows how far a long run has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mlx_kiln.runtime.pacing import progress

QUIET_SECONDS = 2.0
"""Before the first report, and between reports."""


@contextmanager
def showing_progress() -> Iterator[None]:
    """Plain lines on stderr, which also pass through mlx.launch and into logs."""
    start = shown = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown >= QUIET_SECONDS:
            shown = now
            print(f"{100 * done // (total + 1)}% after {now - start:.0f} s", file=sys.stderr)

    token = progress.set(report)
    try:
        yield
    finally:
        progress.reset(token)
