"""Resize and Upsample. Every mode is, for each axis, a table of indices and of weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import numpy as np

from mlx_kiln.frontends.building.basics import (
    along,
    axes_of,
    positions,
    saturate,
    take_each_axis,
    where,
)
from mlx_kiln.frontends.onnx.registry import Floats, Ints, converter
from mlx_kiln.ir import Array, Builder, DType, Node
from mlx_kiln.ir.taps import LINEAR, cubic, resampled
from mlx_kiln.ir.types import require

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]

_ROUNDINGS: dict[Rounding, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    size: int
    count: int
    scale: Fraction
    crop: tuple[float, float] = (0.0, 1.0)

    def sources(self, mode: Coordinates) -> Array:
        """Where each output lies among the inputs."""
        at, scale = positions(self.count), float(self.scale)
        centred = (at + 0.5) / scale - 0.5
        match mode:
            case "half_pixel":
                found = centred
            case "half_pixel_symmetric":
                found = centred + self.size / 2 * (1 - self.count / (scale * self.size))
            case "pytorch_half_pixel":
                found = centred * (self.count > 1)
            case "align_corners":
                found = at * (self.size - 1) / max(self.count - 1, 1)
            case "asymmetric":
                found = at / scale
            case "tf_half_pixel_for_nn":
                found = centred + 0.5
            case "tf_crop_and_resize":
                fraction = at / (self.count - 1) if self.count > 1 else at + 0.5
                found = (self.crop[0] + fraction * (self.crop[1] - self.crop[0])) * (self.size - 1)
        halves = np.round(found * 2) / 2  # rounding error must not decide a tie
        return np.where(np.abs(found - halves) < 1e-9, halves, found)


def _meant(scale: float) -> Fraction:
    """The simple ratio, such as 7/10, that a float32 scale was rounded from."""
    require(0 < scale < math.inf, f"{scale} is no scale")
    simple = Fraction(scale).limit_denominator(4096)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


def _geometry(
    shape: Ints, scales: Floats, sizes: Ints, policy: Policy
) -> list[tuple[int, Fraction]]:
    """The output's size and the scale, for each axis."""
    require(bool(scales) != bool(sizes), "it needs either scales or sizes")
    require(len(scales or sizes) == len(shape), f"it needs {len(shape)} scales or sizes")
    if scales:
        return [(int(n * s), s) for n, s in zip(shape, map(_meant, scales), strict=True)]
    require(all(n > 0 or m == 0 for n, m in zip(shape, sizes, strict=True)), "its input is empty")
    ratios = [Fraction(m, n) if n else Fraction(1) for n, m in zip(shape, sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(n * scale + Fraction(1, 2)), scale) for n in shape]


@converter("Resize")
def resize(
    b: Builder,
    x: Node,
    roi: Floats = (),
    scales: Floats = (),
    sizes: Ints = (),
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
    opset: int,
) -> Node:
    coordinates = coordinate_transformation_mode
    if opset < 11:  # the scales came second, and there was one way to place the outputs
        scales, coordinates = roi, "asymmetric"
    axes = axes_of(axes or range(x.rank), x.rank)
    cropping = coordinates == "tf_crop_and_resize"
    if not (cropping and roi):
        roi = (0.0,) * len(axes) + (1.0,) * len(axes)
    require(len(roi) == 2 * len(axes), f"its roi needs {2 * len(axes)} values")
    geometry = _geometry(
        tuple(x.shape[axis] for axis in axes), scales, sizes, keep_aspect_ratio_policy
    )
    plans = {
        axis: _Axis(x.shape[axis], count, scale, (roi[index], roi[index + len(axes)]))
        for index, (axis, (count, scale)) in enumerate(zip(axes, geometry, strict=True))
    }
    shape = tuple(plans[axis].count if axis in plans else n for axis, n in enumerate(x.shape))
    if 0 in shape:
        return b.full(shape, 0, x.dtype)

    # Shrinking axes go first, which keeps what lies between the passes small.
    changed = sorted(
        (axis for axis, plan in plans.items() if plan.scale != 1 or plan.crop != (0, 1)),
        key=lambda axis: (plans[axis].scale >= 1, -axis),
    )
    sources = {axis: plans[axis].sources(coordinates) for axis in changed}
    if mode == "nearest":
        tables = {}
        for axis, at in sources.items():
            if opset < 11:
                nearest_mode = "ceil" if plans[axis].scale < 1 else "floor"
            tables[axis] = _ROUNDINGS[nearest_mode](at).clip(0, x.shape[axis] - 1)
        y = take_each_axis(b, x, tables)
    else:
        y = x if x.dtype.is_float else b.cast(x, DType.f64 if x.dtype.itemsize > 2 else DType.f32)
        filter_ = cubic(cubic_coeff_a) if mode == "cubic" else LINEAR
        by_axis = {}
        for axis, at in sources.items():
            squeeze = min(float(plans[axis].scale), 1) if antialias else 1
            by_axis[axis] = filter_.taps(at, x.shape[axis], squeeze, exclude_outside)
        y = resampled(b, y, by_axis)
        if not x.dtype.is_float:
            y = saturate(b, y, x.dtype)
    for axis, at in sources.items() if cropping else ():
        if (outside := (at < 0) | (at > x.shape[axis] - 1)).any():
            y = where(
                b, along(b, b.constant(outside, DType.bool), axis, x.rank), extrapolation_value, y
            )
    return y


@converter("Upsample")
def upsample(
    b: Builder, x: Node, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest"
) -> Node:
    return resize(b, x, scales, mode=mode, opset=10)
