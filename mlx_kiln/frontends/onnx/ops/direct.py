"""Ops that have a function body in the standard, but one that fails on some valid inputs."""

from __future__ import annotations

import numpy as np

from mlx_kiln.frontends.building.basics import (
    apply,
    axes_of,
    combine,
    part,
    positions,
    reduced,
    select,
    where,
    widen,
)
from mlx_kiln.frontends.onnx.registry import Floats, Ints, converter
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require, with_size


@converter("MeanVarianceNormalization")
def standardise(b: Builder, x: Node, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Node:
    """The body's E[x^2] - E[x]^2 has no digits left when the mean is large."""
    over = axes_of(axes or range(x.rank), x.rank)
    if not x.size:
        return x
    wide = first = widen(b, x)
    for axis in over:
        first = part(b, first, axis, 0, 1)
    # Measured from one of them, equal values are exactly 0. A rounded mean would make them all 1.
    near = b.emit("sub", wide, first)
    centred = b.emit("sub", near, reduced(b, near, "mean", *over))
    deviation = b.emit("sqrt", reduced(b, b.emit("mul", centred, centred), "mean", *over))
    return b.cast(b.emit("div", centred, apply(b, "add", deviation, epsilon)), x.dtype)


@converter("AffineGrid")
def affine_grid(b: Builder, theta: Node, size: Ints, *, align_corners: bool = False) -> Node:
    """The body squeezes a batch of 1 away, and divides by 0 on an axis of 1."""
    rank = len(size) - 2
    fits = rank in (2, 3) and theta.shape == (size[0], rank, rank + 1)
    require(fits, f"{theta.type} is no transform for a size of {list(size)}")
    wide = b.reshape(widen(b, theta), (size[0], *(1,) * rank, rank, rank + 1))
    terms = [select(b, wide, rank + 2, rank)]
    for axis, count in enumerate(size[2:], 1):
        # A single pixel lies at the centre, as in PyTorch.
        line = (2 * positions(count) + 1 - count) / max(count - align_corners, 1)
        places = b.constant(line.reshape(with_size((1,) * (rank + 2), axis, count)), wide.dtype)
        terms.append(b.emit("mul", select(b, wide, rank + 2, rank - axis), places))
    return b.cast(combine(b, "add", terms), theta.dtype)


@converter("HannWindow", terms=(0.5, -0.5))
@converter("BlackmanWindow", terms=(0.42, -0.5, 0.08))
def cosine_window(
    b: Builder,
    length: int,
    *,
    output_datatype: DType = DType.f32,
    periodic: bool = True,
    terms: Floats,
) -> Node:
    """The body divides by 0 for a symmetric window of one point, which is 1 in NumPy."""
    period = length if periodic else length - 1
    angles = 2 * np.pi * positions(length) / period if period else np.full(length, np.pi)
    window = sum(term * np.cos(order * angles) for order, term in enumerate(terms))
    return b.constant(window, output_datatype)


@converter("HammingWindow")
def hamming_window(
    b: Builder,
    length: int,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: DType = DType.f32,
    periodic: bool = True,
    opset: int,
) -> Node:
    terms = (alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46)
    return cosine_window(b, length, output_datatype=output_datatype, periodic=periodic, terms=terms)


@converter("Shrink")
def shrink(b: Builder, x: Node, *, bias: float = 0.0, lambd: float = 0.5) -> Node:
    """The body rounds both attributes to the type of `x`, and negates one even if unsigned."""
    real = DType.f32 if x.dtype.itemsize < 4 else DType.f64
    wide = widen(b, x) if x.dtype.is_float else b.cast(x, real)
    above = where(b, apply(b, "less", lambd, wide), apply(b, "sub", wide, bias), 0)
    y = where(b, apply(b, "less", wide, -lambd), apply(b, "add", wide, bias), above)
    return b.cast(y, x.dtype)


@converter("Mish")
def mish(b: Builder, x: Node) -> Node:
    """The newest body works in float64, which would take the op off the GPU."""
    return b.emit("mul", x, b.emit("tanh", b.emit("softplus", x)))
