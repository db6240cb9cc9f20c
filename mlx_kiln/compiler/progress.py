"""Tells the user on stderr how planning or tuning is getting on, once it has taken a while."""

from __future__ import annotations

import sys
import time

QUIET_SECONDS = 3.0
"""Before the first report, and between reports."""


class Progress:
    """Prints plain lines, which also pass through mlx.launch and into logs."""

    def __init__(self) -> None:
        self._start = self._shown = time.monotonic()

    def report(self, activity: str, *, at_once: bool = False) -> None:
        """Say what is under way, unless the start or the last report was a moment ago."""
        if (now := time.monotonic()) - self._shown >= QUIET_SECONDS or at_once:
            self._shown = now
            print(f"mlx-kiln, after {now - self._start:.0f} s: {activity}", file=sys.stderr)
