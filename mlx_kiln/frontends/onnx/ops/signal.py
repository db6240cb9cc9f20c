"""Fourier transforms. A complex number is a last axis of size 2."""

from __future__ import annotations

import numpy as np

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.building.basics import axis_of, part, positions, take, unsqueeze, where
from mlx_kiln.frontends.onnx.registry import converter
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require


def _fitted(b: Builder, x: Node, length: int) -> Node:
    """Cut or pad [..., samples, parts] to [..., length, 2]."""
    x = part(b, x, x.rank - 2, 0, min(length, x.shape[-2]))
    return b.pad(x, (0,) * x.rank, (*(0,) * (x.rank - 2), length - x.shape[-2], 2 - x.shape[-1]))


@converter("DFT")
def dft(
    b: Builder,
    x: Node,
    length: int | None = None,
    axis: int | None = None,
    *,
    inverse: bool = False,
    onesided: bool = False,
    opset: int,
) -> Node:
    if x.dtype is DType.f64:
        raise UnsupportedError("float64, for which MLX has no Fourier transform")
    axis = axis_of((-2 if opset >= 20 else 1) if axis is None else axis, x.rank)
    require(axis < x.rank - 1 and x.shape[-1] in (1, 2), f"{x.type} is no signal along axis {axis}")
    signal = b.move_axis(x, axis, -2)
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    require(length > 0, "its length is not positive")
    half = length // 2 + 1
    if inverse and onesided:  # the missing half of the spectrum is the conjugate of its mirror
        at = positions(length)
        signs = np.stack([np.ones(length), np.where(at < half, 1, -1)], 1)
        mirrored = take(b, _fitted(b, signal, half), np.minimum(at, length - at), x.rank - 2)
        signal = b.emit("mul", mirrored, b.constant(signs, x.dtype))
    y = b.emit("fft", _fitted(b, signal, length), inverse=bool(inverse))
    if onesided and not inverse:  # first, since a slice that came last would keep all of it alive
        y = part(b, y, x.rank - 2, 0, half)
    if x.shape[-1] == 1:  # a real signal's first and middle frequencies are exactly real
        real = (2 * positions(y.shape[-2]) % length == 0)[:, None] & [False, True]
        y = where(b, b.constant(real, DType.bool), 0, y)
    if onesided and inverse:
        y = part(b, y, x.rank - 1, 0, 1)
    return b.move_axis(y, -2, axis)


@converter("STFT")
def stft(
    b: Builder,
    signal: Node,
    step: int,
    window: Node | None = None,
    length: int | None = None,
    *,
    onesided: bool = True,
) -> Node:
    signal = unsqueeze(b, signal, 2) if signal.rank == 2 else signal
    length = length or (window.size if window else signal.shape[1])
    require(step > 0 and 0 < length <= signal.shape[1], f"its frames do not fit {signal.type}")
    frames = b.emit("frames", signal, length=length, hop=step)
    if window is not None:
        frames = b.emit("mul", frames, b.reshape(window, (length, 1)))
    return dft(b, frames, axis=2, onesided=onesided, opset=20)
