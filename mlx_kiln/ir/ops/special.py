"""Rare ops that cannot be put together from the others. All run on stock MLX."""

from __future__ import annotations

from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.rows import Part, Rows
from mlx_kiln.ir.table import op, temporaries
from mlx_kiln.ir.types import DType, Shape, TensorType, require, to_numpy


@op("random", lambda *, shape, **_: TensorType(DType.f32, shape))
def random(
    *,
    distribution: Literal["normal", "uniform", "gumbel"],
    shape: Shape,
    seed: int | None,
    draw: int,
) -> mx.array:
    """`draw` tells apart nodes that would otherwise be equal, and so be merged."""
    key = None if seed is None else mx.random.key(seed << 32 | draw)
    if distribution == "normal":
        return mx.random.normal(shape, key=key)
    return (mx.random.gumbel if distribution == "gumbel" else mx.random.uniform)(
        shape=shape, key=key
    )


def _fft_part(node: Node, rows: Rows) -> Part | None:
    return Part({0: rows}) if rows.axis < node.rank - 2 else None


@op("fft", lambda x, **_: x, part=_fft_part, scratch=temporaries(6, widens=True))
def fft(x: mx.array, *, inverse: bool) -> mx.array:
    """Of [..., samples, 2], whose last axis holds the real and imaginary parts."""
    signal = widened(x[..., 0]) + 1j * widened(x[..., 1])
    spectrum = (mx.fft.ifft if inverse else mx.fft.fft)(signal)
    return mx.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype)


def _determinant_type(x: TensorType) -> TensorType:
    require(len(x.shape) >= 2 and x.shape[-1] == x.shape[-2], f"{x} is not square")
    return TensorType(x.dtype, x.shape[:-2])


@op("determinant", _determinant_type)
def determinant(x: mx.array) -> mx.array:
    return mx.linalg.det(widened(x), stream=mx.cpu).astype(x.dtype)


@op("suppress", lambda corners, order, eligible, **_: eligible)
def suppress(
    corners: mx.array, order: mx.array, eligible: mx.array, *, overlap: float, limit: int
) -> mx.array:
    """Greedy non-maximum suppression, which is sequential and so runs on the CPU.

    `order` ranks the boxes for each image and class. The result says which ranks are kept.
    """
    boxes, ranking, waiting = (to_numpy(x) for x in (widened(corners), order, eligible))
    kept = np.zeros_like(waiting)
    for group in np.ndindex(ranking.shape[:2]):
        low, high = np.split(boxes[group[0], ranking[group]], 2, axis=1)
        areas = (high - low).prod(1)
        left = np.flatnonzero(waiting[group])
        for _ in range(min(limit, left.size)):
            if left.size == 0:
                break
            best, left = left[0], left[1:]
            kept[(*group, best)] = True
            sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
            shared = sides.clip(0).prod(1)
            with np.errstate(invalid="ignore"):
                left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]
    return mx.array(kept)
