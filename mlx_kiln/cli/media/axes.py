"""Finds the batch and the channels among a tensor's axes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_kiln.cli.media.medium import Medium
from mlx_kiln.cli.media.options import Layout
from mlx_kiln.ir import Array, Shape
from mlx_kiln.ir.types import DYNAMIC


@dataclass(frozen=True)
class Axes:
    """One reading of a tensor's shape. An axis that it lacks has the size 1."""

    shape: Shape
    rank: int
    """Of the medium."""
    layout: Layout

    @property
    def _full_shape(self) -> Shape:
        if len(self.shape) == self.rank:
            return (1, 1, *self.shape)
        batch, *own = (1, *self.shape)[-self.rank - 2 :]
        return (batch, *own) if self.layout is Layout.FIRST else (batch, own[-1], *own[:-1])

    @property
    def batch(self) -> int:
        return self._full_shape[0]

    @property
    def channels(self) -> int:
        return self._full_shape[1]

    @property
    def sizes(self) -> Shape:
        return self._full_shape[2:]

    def arranged(self, values: Array) -> Array:
        """The tensor, from values with a batch and then channels."""
        moved = values if self.layout is Layout.FIRST else np.moveaxis(values, 1, -1)
        if len(self.shape) == self.rank:
            return values[0, 0] if values.shape[1] == 1 else moved
        return moved if len(self.shape) > self.rank + 1 else moved[0]

    def channels_first(self, tensor: Array) -> Array:
        """The inverse of `arranged`."""
        has_to_move = self.layout is Layout.LAST and tensor.ndim > self.rank
        moved = np.moveaxis(tensor, -1, -self.rank - 1) if has_to_move else tensor
        return moved.reshape(self._full_shape)


def readings(shape: Shape, medium: Medium[Any], layout: Layout | None) -> list[Axes]:
    """The ways in which a shape could hold the medium, the likeliest first."""
    is_row = len(shape) == medium.rank > 1 and shape[0] == 1  # as a classifier's scores are
    if is_row or not medium.rank <= len(shape) <= medium.rank + 2:
        return []

    def is_possible(axes: Axes) -> bool:
        if axes.channels != DYNAMIC:
            return axes.channels in medium.channels
        # [?,8,?,?] has 8 channels, and is not 8 pixels high.
        return layout is not None or len({size == DYNAMIC for size in axes.sizes}) == 1

    found = (Axes(shape, medium.rank, each) for each in ([layout] if layout else Layout))
    possible = filter(is_possible, found)
    # Models fix their channels more often than their sizes, and have fewer of them.
    return sorted(possible, key=lambda axes: (axes.channels == DYNAMIC, axes.channels))
