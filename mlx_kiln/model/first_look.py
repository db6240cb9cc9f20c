"""Leaves a call exactly as MLX would run it, for as long as it looks too small for a plan.

A graph can be read only if `mx.compile` was off while it was built, and MLX then runs other kernels
than it would without us. The code runs once, so the choice is made as it goes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import mlx.core as mx

from mlx_kiln.codegen.devices import Device
from mlx_kiln.frontends.mlx.tape import frozen
from mlx_kiln.ir.tracing import submit
from mlx_kiln.model.appraisal import Glance
from mlx_kiln.model.prospects import room_on

_HIDDEN_SHARE = 0.25
"""Of a plan's cost: the most that it would have saved on the part of a segment that MLX is left."""


class FirstLook:
    """A call of which nothing sure is known, and the values in it that no tape can show."""

    def __init__(self, device: Device) -> None:
        self.glance, self._room = Glance(device), room_on(device)
        self.is_large = self.has_hidden = False
        self.hidden: deque[mx.array] = deque()
        """Those of the segment that is being built, in order."""
        self._earlier_saving = 0.0

    def add(self, op: str, operands: Sequence[mx.array], result: mx.array) -> None:
        """Count an op. A call is large once it may repay a plan, or pass the working set."""
        self.glance.add(op, operands, result)
        if not self.is_large:
            _, saving, planning, building, peak, *_ = self.glance.appraised()
            cost = planning + building
            has_large_segment = saving - self._earlier_saving >= _HIDDEN_SHARE * cost
            self.is_large = has_large_segment or saving >= cost or peak > self._room

    def hide(self, arrays: Sequence[mx.array]) -> None:
        self.hidden += map(frozen, arrays)
        self.has_hidden = True

    def reveal(self) -> None:
        """Have MLX make the hidden values, so that a tape takes them as leaves."""
        while self.hidden:  # one by one, or all of them would be in memory at once
            submit([self.hidden.popleft()])

    def end_segment(self) -> bool:
        """Return whether the segment has hidden values."""
        has_any = bool(self.hidden)
        self.hidden.clear()
        self._earlier_saving = self.glance.appraised().saving
        return has_any
