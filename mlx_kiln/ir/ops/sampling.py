"""Reading an image at fractional positions that are computed at run time."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.rows import Part, Rows
from mlx_kiln.ir.table import op
from mlx_kiln.ir.taps import cubic_pieces
from mlx_kiln.ir.types import TensorType, require

Filter = Literal["nearest", "linear", "cubic"]
Padding = Literal["zeros", "border", "reflection"]

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
"""The pixels that each filter reads along an axis."""
_NEAR, _FAR = cubic_pieces(-0.75)
CUBICS = (_FAR, _NEAR, _NEAR, _FAR)
"""For each tap, its weight as a polynomial in its distance, from the highest power."""


def _sample_type(grid: TensorType, x: TensorType, **_: object) -> TensorType:
    rank = len(x.shape) - 2
    fits = rank > 0 and len(grid.shape) == rank + 2 and grid.dtype.is_float and x.dtype.is_float
    fits = fits and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank)
    require(fits, f"{grid} is no grid for {x}")
    require(all(x.shape[1:-1]), f"{x} has no pixel to sample")
    return TensorType(x.dtype, (*grid.shape[:-1], x.shape[-1]))


def _sample_part(node: Node, rows: Rows) -> Part:
    """Any position may read any pixel of its own image."""
    return Part({0: rows} if rows.axis else {0: rows, 1: rows})


def _sample_scratch(node: Node) -> int:
    grid, x = (operand.type for operand in node.inputs)
    taps = TAPS[node.attrs["mode"]]
    each_corner = 4 * node.type.wide_bytes + 3 * grid.wide_bytes
    return x.wide_bytes + 30 * taps * grid.wide_bytes + each_corner * int(taps ** grid.shape[-1])


def _taps(
    at: mx.array, last: int, mode: Filter, padding: Padding, margin: float
) -> list[tuple[mx.array, mx.array]]:
    """Return the whole-numbered positions that are read along one axis, with their weights."""

    def folded(at: mx.array) -> mx.array:
        if padding == "reflection" and (span := last + 2 * margin):
            at = span - margin - mx.abs((at + margin) % (2 * span) - span)
        # As in PyTorch, a position on the border has no gradient.
        return at if padding == "zeros" else mx.where(at <= 0, 0, mx.where(at >= last, last, at))

    if mode == "nearest":
        return [(mx.round(folded(at)), mx.ones((), at.dtype))]
    if mode == "linear":
        left = mx.floor(at := folded(at))
        return [(left, 1 - (at - left)), (left + 1, at - left)]
    taps = []
    for offset, (leading, *others) in enumerate(CUBICS, -1):
        place = mx.floor(at) + offset
        distance, weight = place - at if offset > 0 else at - place, mx.array(leading, at.dtype)
        for coefficient in others:
            weight = weight * distance + coefficient
        taps.append((folded(place), weight))
    return taps


@op(
    "sample",
    _sample_type,
    part=_sample_part,
    side_operands=True,
    needs_digits=True,
    smooth=False,
    costly=True,
    scratch=_sample_scratch,
)
def sample(
    grid: mx.array, x: mx.array, *, mode: Filter, padding: Padding, align_corners: bool
) -> mx.array:
    """PyTorch's `grid_sample` of a channels-last image, for any number of spatial axes.

    The grid's last axis has the coordinates, from -1 to 1, with the innermost first.
    """
    margin, by_axis = 0 if align_corners else 0.5, []
    for axis, size in enumerate(x.shape[1:-1]):
        at = (widened(grid[..., -1 - axis]) + 1) * ((size - 1) / 2 + margin) - margin
        taps = _taps(at, size - 1, mode, padding, margin)
        by_axis.append([(place, (place >= 0) & (place < size), weight) for place, weight in taps])
    images = mx.arange(x.shape[0]).reshape(-1, *(1,) * len(by_axis))
    pixels, total = widened(x), mx.array(0.0)
    for corner in itertools.product(*by_axis):
        places, insides, weights = zip(*corner, strict=True)
        is_inside = math.prod(insides, start=mx.array(True))
        index = (mx.stop_gradient(mx.where(is_inside, at, 0).astype(mx.int32)) for at in places)
        pixel = mx.where(is_inside[..., None], pixels[images, *index], 0)
        total = total + pixel * math.prod(weights[1:], start=weights[0])[..., None]
    return total.astype(x.dtype)
