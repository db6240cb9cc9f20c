"""Tables of taps: the one description of every way to resample an axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from mlx_kiln.ir.builder import Builder
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.types import Array, DType


@dataclass(frozen=True)
class Taps:
    """A sparse matrix. Output o is the sum over t of weights[t, o] * input[indices[t, o]]."""

    indices: Array
    weights: Array
    inputs: int

    @staticmethod
    def picking(indices: Array, inputs: int) -> Taps:
        return Taps(indices[None], np.ones((1, len(indices))), inputs)

    @property
    def outputs(self) -> int:
        return int(self.indices.shape[1])

    def compacted(self) -> Taps:
        """The same matrix, in as few taps as can be."""
        return _packed(
            np.arange(self.outputs), self.indices, self.weights, self.outputs, self.inputs
        )

    def transposed(self) -> Taps:
        """For each input, the outputs that read it. That makes the gradient a gather too."""
        return _packed(
            self.indices, np.arange(self.outputs), self.weights, self.inputs, self.outputs
        )


def _packed(rows: Array, columns: Array, values: Array, outputs: int, inputs: int) -> Taps:
    """From a matrix's entries, of which several may lie at one place."""
    entries = (rows.astype(np.int64) * inputs + columns.astype(np.int64))[values != 0]
    places, which = np.unique(entries, return_inverse=True)
    rows, columns = np.divmod(places, inputs)
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    shape = (int(slots.max(initial=0)) + 1, outputs)
    check_table(*shape)
    indices, weights = np.zeros(shape, np.int64), np.zeros(shape)
    indices[:, rows] = columns  # a spare tap repeats a real one, so it brings in no stranger's NaN
    indices[slots, rows] = columns
    weights[slots, rows] = np.bincount(which, values[values != 0])
    return Taps(indices, weights, inputs)


@dataclass(frozen=True)
class Filter:
    reach: int
    weight_at: Callable[[Array], Array]
    """For distances below `reach`."""

    def taps(self, at: Array, inputs: int, squeeze: float, exclude_outside: bool) -> Taps:
        """For outputs that lie `at` these places. A `squeeze` below 1 widens the filter.

        Taps beyond the ends read the nearest end, or else are excluded.
        """
        reach = math.ceil(self.reach / squeeze)
        check_table(2 * reach, len(at))
        indices = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
        distance = np.abs(indices - at) * squeeze
        weights = np.where(distance < self.reach, self.weight_at(distance), 0)
        if exclude_outside:
            weights = weights * ((indices >= 0) & (indices < inputs))
        total = weights.sum(0)
        weights = weights / np.where(total == 0, 1, total)
        return Taps(indices.clip(0, inputs - 1), weights, inputs).compacted()


LINEAR = Filter(1, lambda distance: 1 - distance)
LANCZOS = Filter(3, lambda distance: np.sinc(distance) * np.sinc(distance / 3))


def cubic_pieces(a: float) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Keys' filter as polynomials, from the highest power: up to a distance of 1, and beyond."""
    return (a + 2, -a - 3, 0.0, 1.0), (a, -5 * a, 8 * a, -4 * a)


def cubic(a: float) -> Filter:
    """Keys' filter."""

    def weight_at(distance: Array) -> Array:
        near, far = (np.polyval(piece, distance) for piece in cubic_pieces(a))
        weights: Array = np.where(distance <= 1, near, far)
        return weights

    return Filter(2, weight_at)


def resampled(build: Builder, x: Node, by_axis: Mapping[int, Taps]) -> Node:
    if not by_axis:
        return x
    # Shrinking axes go first, which keeps what lies between the passes small.
    axes = tuple(sorted(by_axis, key=lambda axis: by_axis[axis].outputs / by_axis[axis].inputs))
    precision = DType.f64 if x.dtype is DType.f64 else DType.f32
    tables = (
        table
        for taps in (by_axis[axis] for axis in axes)
        for table in (
            build.constant(taps.indices, DType.i32),
            build.constant(taps.weights, precision),
        )
    )
    return build.emit("resample", x, *tables, axes=axes)


def taps_of(node: Node) -> dict[int, Taps] | None:
    """The tables of a node that resizes floats, by whichever op a frontend said that."""
    if not (node.inputs and node.size and node.dtype.is_float):
        return None
    x, *tables = node.inputs
    if node.op == "upsample":
        return {
            axis: Taps.picking(np.arange(node.shape[axis]) // factor, x.shape[axis])
            for axis, factor in enumerate(node.attrs["factors"])
            if factor > 1
        }
    if node.op not in ("resample", "take") or not all(table.is_constant for table in tables):
        return None
    arrays = [table.constant.numpy() for table in tables]
    if node.op == "resample":
        triples = zip(node.attrs["axes"], arrays[::2], arrays[1::2], strict=True)
        return {axis: Taps(indices, weights, x.shape[axis]) for axis, indices, weights in triples}
    (picks,), axis = arrays, node.attrs["axis"]
    rises = picks.ndim == 1 and picks[0] >= 0 and (picks[1:] >= picks[:-1]).all()
    return {axis: Taps.picking(picks, x.shape[axis])} if rises else None
