"""PyTorch's `interpolate`, as tables of taps."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from mlx_kiln.errors import InputError
from mlx_kiln.ir import Shape
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.taps import LANCZOS, LINEAR, Taps, cubic

Mode = Literal[
    "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic", "lanczos"
]
_FILTERED_AXES = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "lanczos": 2}
_ANTIALIASED = {"bilinear": LINEAR, "bicubic": cubic(-0.5), "lanczos": LANCZOS}


@dataclass(frozen=True)
class Interpolation:
    """`scales` holds, for each spatial axis, the inputs for one output."""

    shape: Shape
    sizes: Shape
    scales: tuple[float, ...]
    mode: Mode
    align_corners: bool
    antialias: bool

    @staticmethod
    def checked(
        shape: Shape,
        size: int | Sequence[int] | None,
        scale_factor: float | Sequence[float] | None,
        mode: Mode,
        align_corners: bool | None,
        recompute_scale_factor: bool | None,
        antialias: bool,
    ) -> Interpolation:
        spatial = shape[2:]
        _check_mode(mode, shape, align_corners, antialias)
        if (size is None) == (scale_factor is None):
            raise InputError("give either size or scale_factor")
        if size is not None:
            if recompute_scale_factor:
                raise InputError("recompute_scale_factor needs a scale_factor, not a size")
            sizes = tuple(map(int, _each_axis("size", size, len(spatial), numbers.Integral)))
        else:
            factors = _each_axis("scale_factor", scale_factor, len(spatial), numbers.Real)
            sizes = tuple(int(n * float(f)) for n, f in zip(spatial, factors, strict=True))
        if 0 in spatial or 0 in sizes:
            raise InputError(f"cannot resize {list(spatial)} to {list(sizes)}: an axis is empty")
        if size is None and not recompute_scale_factor:
            scales = tuple(1 / float(factor) for factor in factors)
        else:
            scales = tuple(n / m for n, m in zip(spatial, sizes, strict=True))
        return Interpolation(shape, sizes, scales, mode, bool(align_corners), bool(antialias))

    def taps(self) -> dict[int, Taps]:
        """By axis, leaving out those that stay as they are."""
        axes = enumerate(zip(self.shape[2:], self.sizes, self.scales, strict=True), 2)
        tables = {axis: self._along(n, m, scale) for axis, (n, m, scale) in axes}
        return {axis: taps for axis, taps in tables.items() if not _is_identity(taps)}

    def _along(self, inputs: int, outputs: int, scale: float) -> Taps:
        check_table(outputs)
        at = np.arange(outputs)
        if inputs == outputs and (self.antialias or self.mode.endswith("linear")):
            return Taps.picking(at, inputs)
        if self.mode == "nearest" and outputs in (inputs, 2 * inputs) and self._is_small_image():
            scale = inputs / outputs
        if self.mode == "area":
            return _averaging(inputs, outputs)
        if self.mode in ("nearest", "nearest-exact"):
            centres = (at + 0.5 * (self.mode == "nearest-exact")).astype(np.float32)
            picks = (centres * np.float32(scale)).astype(np.int64)  # float32 decides near ties
            return Taps.picking(picks.clip(0, inputs - 1), inputs)
        if self.align_corners:
            scale = (inputs - 1) / (outputs - 1) if outputs > 1 else 0
        centred = scale * (at + 0.5) - 0.5
        if self.antialias:
            return _ANTIALIASED[self.mode].taps(centred, inputs, 1 / max(scale, 1), True)
        filter_ = cubic(-0.75) if self.mode == "bicubic" else LINEAR
        return filter_.taps(scale * at if self.align_corners else centred, inputs, 1, False)

    def _is_small_image(self) -> bool:
        """PyTorch's CPU kernel for these takes a size that is kept or doubled at its word."""
        return len(self.sizes) == 2 and sum(self.sizes) <= 128


def _check_mode(mode: Mode, shape: Shape, align_corners: bool | None, antialias: bool) -> None:
    if mode not in get_args(Mode):
        raise InputError(f"mode must be one of {', '.join(get_args(Mode))}; not {mode!r}")
    counts = [_FILTERED_AXES[mode]] if mode in _FILTERED_AXES else [1, 2, 3]
    if len(shape) - 2 not in counts:
        raise InputError(
            f"mode {mode!r} takes a batch, channels and {' or '.join(map(str, counts))} "
            f"spatial axes, not shape {list(shape)}"
        )
    if align_corners is not None and mode not in _FILTERED_AXES:
        raise InputError(f"mode {mode!r} takes no align_corners")
    if antialias and mode not in _ANTIALIASED:
        raise InputError(f"antialias needs one of {', '.join(_ANTIALIASED)}; not {mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise InputError("mode 'lanczos' needs antialias=True, and takes no align_corners")


def _each_axis(name: str, given: Any, count: int, kind: type) -> Sequence[Any]:
    values: Sequence[Any] = given if isinstance(given, list | tuple) else (given,) * count
    if len(values) != count or not all(isinstance(v, kind) for v in values):
        what = "whole number" if kind is numbers.Integral else "number"
        raise InputError(f"{name} must be a {what}, or {count} of them; not {given!r}")
    if not all(0 < value < math.inf for value in values):
        raise InputError(f"{name} must be positive and finite, not {given!r}")
    return values


def _averaging(inputs: int, outputs: int) -> Taps:
    """The windows of adaptive average pooling."""
    edges = np.arange(outputs + 1) * inputs
    start, stop = edges[:-1] // outputs, -(-edges[1:] // outputs)
    indices = start + np.arange((stop - start).max())[:, None]
    return Taps(np.minimum(indices, stop - 1), (indices < stop) / (stop - start), inputs)


def _is_identity(taps: Taps) -> bool:
    return np.array_equal(taps.indices, [np.arange(taps.inputs)])
