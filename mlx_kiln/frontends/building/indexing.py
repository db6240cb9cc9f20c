"""Gathers and scatters. An index that is out of range is an error, never a wrong value."""

from __future__ import annotations

import math

import numpy as np

from mlx_kiln.frontends.building.basics import along, combine, iota, scaled, widen
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.dialect import MAX_FOLDED
from mlx_kiln.ir.types import require


def checked(b: Builder, indices: Node, size: int, wraps: bool = True) -> Node:
    """Indices into an axis of this size. If it `wraps`, negative ones count from its end."""
    require(not indices.dtype.is_float, f"indices must be integers, not {indices.type}")
    if not indices.is_constant or indices.size > MAX_FOLDED:
        return b.emit("checked_index", indices, size=size, user=", ".join(b.sources), wraps=wraps)
    values = indices.constant.numpy().astype(np.int64)
    for extreme in (values.min(), values.max()) if values.size else ():
        require(
            -size * wraps <= extreme < size, f"index {extreme} is out of range for a size of {size}"
        )
    return b.constant(np.where(values < 0, values + size, values), DType.i32)


def flat_index(b: Builder, coordinates: list[Node], shape: Shape) -> Node:
    """The row-major position of valid coordinates, which broadcast together."""
    dtype = DType.i32 if math.prod(shape) < 2**31 else DType.i64
    terms = (
        scaled(b, b.cast(coordinate, dtype), math.prod(shape[axis + 1 :]))
        for axis, coordinate in enumerate(coordinates)
    )
    return combine(b, "add", terms)


def element_index(b: Builder, x: Node, indices: Node, axis: int) -> Node:
    """For valid indices along one axis, which leave each element's other coordinates alone."""
    fits = indices.rank == x.rank and all(
        other == axis or indices.shape[other] <= size for other, size in enumerate(x.shape)
    )
    require(fits, f"{indices.type} cannot index {x.type}")
    coordinates = [
        indices if other == axis else iota(b, size, axis=other, rank=x.rank)
        for other, size in enumerate(indices.shape)
    ]
    return flat_index(b, coordinates, x.shape)


def take_along(b: Builder, x: Node, indices: Node, axis: int) -> Node:
    return b.emit("take", b.reshape(x, (x.size,)), element_index(b, x, indices, axis), axis=0)


def scatter_rows(b: Builder, table: Node, rows: Node, updates: Node, how: str) -> Node:
    if how == "mean":  # of the updates and the old value
        wide = DType.i64 if not table.dtype.is_float else widen(b, table).dtype
        total = scatter_rows(b, b.cast(table, wide), rows, b.cast(updates, wide), "add")
        ones = b.full(table.shape[:1], 1, wide), rows, b.full(rows.shape, 1, wide)
        count = along(b, scatter_rows(b, *ones, "add"), 0, table.rank)
        if not wide.is_float:  # round down, where `div` would round towards zero
            total = b.emit("sub", total, b.emit("mod", total, count))
        return b.cast(b.emit("div", total, count), table.dtype)
    flat = b.reshape(updates, (rows.size, *table.shape[1:]))
    return b.emit("scatter", table, b.reshape(rows, (rows.size,)), flat, how=how)
