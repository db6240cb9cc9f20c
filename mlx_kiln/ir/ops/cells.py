"""Sets of voxels, and the maps between them. A cell is a row of (batch, x, y, z).

A set is searched through its sorted keys. A key reads a cell as a four-digit number, and wraps
around, so a scene may lie anywhere. Cells that are very far apart can share a key: `find_repeats`
reports that within a set, and `neighbours` compares the cells themselves.

A mask of live rows is a column, since the length of a last axis is written into kernels' text.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import DType, Shape, TensorType, require

RADIX = 2**17 + 29
"""Not a power of two, so that scenes a round number of cells apart do not share keys."""

NO_KEY = 2**62
"""The key of an inactive row. Every cell's key is below it."""

ROW_BITS = 27
"""A fault's code is its kind, above this many bits that hold its row."""


class Fault(enum.IntEnum):
    """What can be wrong with the data. Of several, the highest is reported."""

    EMPTY_BATCH = enum.auto()
    SHARED_KEY = enum.auto()
    DUPLICATE = enum.auto()
    OVERFLOW = enum.auto()
    INDIVISIBLE = enum.auto()
    POINT = enum.auto()
    ACTIVE = enum.auto()


class Window(NamedTuple):
    """Along each axis, tap u takes cell c to (c * scale + start + u * gap) / divisor."""

    taps: Shape = (1, 1, 1)
    scale: Shape = (1, 1, 1)
    start: Shape = (0, 0, 0)
    gap: Shape = (1, 1, 1)
    divisor: Shape = (1, 1, 1)

    @property
    def volume(self) -> int:
        return math.prod(self.taps)

    def reach(self, cells: mx.array) -> tuple[mx.array, mx.array]:
        """The int64 cells [rows, taps, 4], rounded down, and where no rounding was needed."""
        offsets = np.indices(self.taps).reshape(3, -1).T * self.gap + self.start
        moved = cells[:, None].astype(mx.int64) * mx.array((1, *self.scale))
        moved += mx.array(np.pad(offsets, ((0, 0), (1, 0))))
        divisor = mx.array((1, *self.divisor))
        excess = mx.remainder(moved, divisor)
        return (moved - excess) // divisor, (excess == 0).all(-1)


def cell_limits(stride: Shape) -> tuple[Shape, Shape]:
    """The lowest and highest cell whose physical coordinates fit int32."""
    return tuple(-(2**31 // t) for t in (1, *stride)), tuple((2**31 - 1) // t for t in (1, *stride))


def _keys(cells: mx.array) -> mx.array:
    digits = cells.astype(mx.uint64) * mx.array([RADIX**3, RADIX**2, RADIX, 1], mx.uint64)
    total = digits[..., 0] + digits[..., 1] + digits[..., 2] + digits[..., 3]
    return (total & mx.array(NO_KEY - 1, mx.uint64)).astype(mx.int64)


def _rows_of(cells: TensorType) -> int:
    require(cells.dtype is DType.i32 and cells.shape[1:] == (4,), f"{cells} holds no cells")
    return cells.shape[0]


def _spread_type(
    cells: TensorType, live: TensorType, *, exact: bool, stride: Shape, **window: Shape
) -> tuple[TensorType, ...]:
    require(live == TensorType(DType.bool, (_rows_of(cells), 1)), f"{live} does not mask {cells}")
    rows = live.size * Window(**window).volume
    return (
        TensorType(DType.i32, (rows, 4)),
        TensorType(DType.bool, (rows, 1)),
        TensorType(DType.i64, (rows,)),
    )


@op("spread_cells", _spread_type)
def spread_cells(
    cells: mx.array, live: mx.array, *, exact: bool, stride: Shape, **window: Shape
) -> list[mx.array]:
    """Every cell that the window reaches, whether it is live, and its key.

    The key is minus a `Fault` if the cell times `stride` leaves int32, or if an `exact` one was
    rounded. Such a cell, and one that is not live, is stored as zeros.
    """
    reached, whole = Window(**window).reach(cells)
    low, high = map(mx.array, cell_limits(stride))
    inside = ((reached >= low) & (reached <= high)).all(-1)
    keys = mx.where(inside, _keys(reached), -int(Fault.OVERFLOW))
    if exact:
        keys = mx.where(whole, keys, -int(Fault.INDIVISIBLE))
    live = mx.broadcast_to(live, keys.shape)
    kept = mx.where((live & (keys >= 0))[..., None], reached, 0).astype(mx.int32)
    keys = mx.where(live, keys, mx.array(NO_KEY, mx.int64))
    return [kept.reshape(-1, 4), live.reshape(-1, 1), keys.flatten()]


@op("sort_order", lambda keys: TensorType(DType.i32, keys.shape))
def sort_order(keys: mx.array) -> mx.array:
    """The positions of a vector's elements, from the lowest up. Equal ones keep their order."""
    return mx.argsort(keys).view(mx.int32)


@op("count_below", lambda ascending, values: TensorType(DType.i32, values.shape))
def count_below(ascending: mx.array, values: mx.array) -> mx.array:
    """For each value, how many elements of a sorted vector are less."""
    return mx.searchsorted(ascending, values).view(mx.int32)


def _repeats_type(
    cells: TensorType, keys: TensorType, order: TensorType, *, unique: bool
) -> tuple[TensorType, ...]:
    require(keys.shape == order.shape == (_rows_of(cells),), f"{keys} does not index {cells}")
    return keys, order, order


@op("find_repeats", _repeats_type)
def find_repeats(
    cells: mx.array, keys: mx.array, order: mx.array, *, unique: bool
) -> list[mx.array]:
    """The sorted keys; 1 for each row that is its cell's first; and the codes of any faults."""
    ascending, ordered = keys[order], cells[order]
    live = ascending < mx.array(NO_KEY, mx.int64)
    repeats = live & mx.pad(ascending[1:] == ascending[:-1], (1, 0))
    same = mx.pad((ordered[1:] == ordered[:-1]).all(-1), (1, 0))
    first = mx.zeros_like(order)
    first[order] = (live & ~repeats).astype(mx.int32)
    kind = repeats * mx.where(same, Fault.DUPLICATE * unique, int(Fault.SHARED_KEY))
    kind = mx.where(ascending < 0, -ascending, kind).astype(mx.int32)
    code = (kind << ROW_BITS) + mx.minimum(order, 2**ROW_BITS - 1)
    return [ascending, first, mx.where(kind > 0, code, 0)]


def _neighbours_type(
    centres: TensorType, cells: TensorType, keys: TensorType, rows: TensorType, **window: Shape
) -> TensorType:
    require(_rows_of(cells) and keys.size and keys.shape == rows.shape, "the set has no index")
    return TensorType(DType.i32, (_rows_of(centres), Window(**window).volume))


@op("neighbours", _neighbours_type)
def neighbours(
    centres: mx.array, cells: mx.array, keys: mx.array, rows: mx.array, **window: Shape
) -> mx.array:
    """For each centre and tap, the row of `cells` that the window reaches exactly, or -1.

    `keys` are the set's, sorted and perhaps repeated, and `rows` says whose each one is.
    """
    wanted, whole = Window(**window).reach(centres)
    key = _keys(wanted)
    place = mx.minimum(count_below(keys, key), keys.size - 1)
    found = whole & (keys[place] == key)
    row = mx.where(found, rows[place], 0)
    return mx.where(found & (cells[row] == wanted).all(-1), row, -1)
