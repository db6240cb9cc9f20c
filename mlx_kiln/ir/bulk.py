"""For code that makes a whole graph's nodes."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def building_in_bulk() -> Iterator[None]:
    """Pauses Python's cycle collector, which would spend a third of the time scanning nodes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
