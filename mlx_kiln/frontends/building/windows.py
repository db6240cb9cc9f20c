"""The path of a sliding window, for convolutions and pools."""

from __future__ import annotations

from dataclasses import dataclass

from mlx_kiln.frontends.building.basics import positions
from mlx_kiln.ir import Array
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.types import ceil_div


@dataclass(frozen=True)
class Slide:
    """A window's path along one axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, ceil_mode: bool = False) -> int:
        room = self.size + self.low + self.high - self.span
        if not ceil_mode:
            return room // self.stride + 1
        count = ceil_div(room, self.stride) + 1
        return count - ((count - 1) * self.stride >= self.size + self.low)  # none starts in padding

    def reads(self, ceil_mode: bool = False) -> Array:
        """The position under each tap of each window, as [windows, taps]. Padding lies outside."""
        check_table(self.count(ceil_mode), self.taps)
        starts = positions(self.count(ceil_mode)) * self.stride - self.low
        table: Array = starts[:, None] + positions(self.taps) * self.dilation
        return table
