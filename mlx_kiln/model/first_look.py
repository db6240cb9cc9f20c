"""Leaves a call exactly as MLX would run it, for as long as it looks too small for a plan.

A graph can be read only if `mx.compile` was off while it was built, and MLX then runs other kernels
than it would without us. The code runs once, so the choice is made as it goes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_kiln.codegen.devices import Device
from mlx_kiln.frontends.mlx.stand_ins import arrays_in, heard_by
from mlx_kiln.frontends.mlx.tape import frozen
from mlx_kiln.ir.tracing import is_under_a_transform, submit
from mlx_kiln.model.appraisal import Glance
from mlx_kiln.model.prospects import room_on

_HIDDEN_SHARE = 0.25
"""Of a plan's cost: the most that it would have saved on the part of a segment that MLX is left."""
_MANY_OPS = 32
"""A segment with fewer in its glance is read if it can be, as that takes little time."""


class FirstLook:
    """A call of which nothing sure is known, and the values in it that no tape can show."""

    def __init__(self, device: Device) -> None:
        self.glance, self._room = Glance(device), room_on(device)
        self.hidden: deque[mx.array] = deque()
        """Those of the segment that is being built, in order."""
        self.is_partly_unread = self._is_large = False
        self._earlier_ops, self._earlier_saving = 0, 0.0

    def note(self, op: str, operands: Sequence[mx.array], results: Any) -> None:
        """Count an op. Once a plan may be due, MLX makes the hidden values, to be leaves."""
        for result in arrays_in(results):
            self.glance.add(op, operands, result)
        self._is_large = self._is_large or self._looks_large()
        while self._is_large and self.hidden and not is_under_a_transform():
            submit([self.hidden.popleft()])  # one by one, or all would be in memory at once

    def _looks_large(self) -> bool:
        seen = self.glance.appraised()
        cost = seen.planning + seen.building
        has_large_segment = seen.saving - self._earlier_saving >= _HIDDEN_SHARE * cost
        return has_large_segment or seen.saving >= cost or seen.peak_bytes > self._room

    def built(
        self, hidden: Callable[[], Any], shown: Callable[[], Any], operands: Sequence[mx.array]
    ) -> Any:
        """Build a value as MLX would, unless the call is large. Neither way has any effect."""
        if self._is_large or is_under_a_transform():
            self.note("", operands, result := shown())
            return result
        with heard_by(None):
            result = hidden()
        self.note("", operands, result)
        if self._is_large:
            return shown()
        self.hidden += map(frozen, arrays_in(result))
        self.is_partly_unread = True
        return result

    def leaves_unread(self, results: Sequence[mx.array]) -> bool:
        """End a segment, and return whether MLX is to run it without its being read."""
        if results:
            self.note("", (), max(results, key=lambda x: x.nbytes))
        is_long = self.glance.ops - self._earlier_ops >= _MANY_OPS
        is_unread = bool(self.hidden) or (is_long and not self._is_large)
        self.is_partly_unread |= is_unread
        self.hidden.clear()
        self._earlier_ops, self._earlier_saving = self.glance.ops, self.glance.appraised().saving
        return is_unread
