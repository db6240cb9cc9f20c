"""Tables of indices that slide a window along an axis, and how to know one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.types import Array


class Windows(NamedTuple):
    """The table whose entry [i, j] is start + i * hop + j."""

    start: int
    frames: int
    hop: int
    length: int

    @property
    def span(self) -> int:
        return (self.frames - 1) * self.hop + self.length


def _stride(values: Array) -> int | None:
    """The step between neighbours, if it is always the same and is positive."""
    steps = np.diff(values.reshape(-1).astype(np.int64))
    return int(steps[0]) if steps.size and steps[0] > 0 and (steps == steps[0]).all() else None


def _windows(starts: Array, offsets: Array) -> Windows | None:
    hop = _stride(starts)
    if hop is None or _stride(offsets) != 1:
        return None
    return Windows(int(starts.flat[0]) + int(offsets.flat[0]), starts.size, hop, offsets.size)


def windows_of_sum(node: Node) -> Windows | None:
    """Those of a node that adds a constant column of starts to a constant row of offsets."""
    if node.op != "add" or node.dtype.is_float or not all(x.is_constant for x in node.inputs):
        return None
    column, row = sorted(node.inputs, key=lambda x: x.shape[-1:])
    is_grid = column.shape[-1:] == (1,) and row.size == node.shape[-1]
    return _windows(column.constant.numpy(), row.constant.numpy()) if is_grid else None


def windows_of_table(table: Array) -> Windows | None:
    """Those that a table of any shape runs through in order."""
    values = table.reshape(-1)
    length = int(np.argmax(np.diff(values) != 1)) + 1
    if length == 1 or values.size % length:
        return None
    rows = values.reshape(-1, length)
    return _windows(rows[:, 0], np.arange(length)) if (np.diff(rows) == 1).all() else None
