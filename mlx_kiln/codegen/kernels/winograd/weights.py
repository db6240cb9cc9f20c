"""A convolution's weights at Winograd's points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.kernels.winograd.ranges import WEIGHT_SUM, Ranges
from mlx_kiln.codegen.kernels.winograd.tiling import FINITE_POINTS, TiledAxis, tiled_axes
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.ir import Array, Builder, DType, Node, TensorType


@dataclass(frozen=True)
class PointWeights:
    parts: Sequence[Node]
    """Each is [point, 1, summed tap and input channel, output channel], for some of the points."""
    balance: Node | None = None
    """In float16: what each input channel's weights were divided by, and so its values need."""
    scales: Node | None = None
    """In float16: for each output channel, what restores a product of a tile whose range is 1."""


def weights_at_points(
    step: BoundStep, axes: Sequence[TiledAxis], ranges: Ranges | None
) -> PointWeights:
    """Transform the weights. A large layer's, at 4 to 8 times the size, are made at each call."""
    weight = step.stored[step.anchor.inputs[1]]
    tiled = tuple((x.taps, x.points) for x in axes if x.points > 1)
    shape = (len(_shares_of(*tiled)), 1, axes[0].summed_taps * weight.shape[-1], weight.shape[0])
    type_ = TensorType(DType.f16 if ranges else DType.f32, shape)
    is_kept = type_.nbytes <= step.device.threshold("conv.resident_bytes")
    headroom = ranges and ranges.headroom
    kept, balance, divisors, scales = step.once(_recipes, weight, tiled, is_kept, headroom)
    parts = [kept] if kept else _made_each_time(step, axes, type_, balance, divisors)
    return PointWeights(parts, balance, scales)


def _recipes(
    weight: Node, tiled: tuple[tuple[int, int], ...], is_kept: bool, headroom: float | None
) -> tuple[Node | None, ...]:
    """Build the weights that are kept; in float16, also their balance, divisors and scales."""
    build, shares = Builder(), _shares_of(*tiled)
    balance = build.emit("channel_balance", weight) if headroom else None
    values = _transformed(build, weight, shares, balance) if is_kept else None
    if not (balance and headroom):
        return values, None, None, None
    sums = _sums(build, values, 2) if values else _bounds_on_sums(build, weight, shares, balance)
    divisors = _divisors(build, sums)
    kept = values and build.cast(build.emit("div", values, divisors), DType.f16)
    return kept, balance, divisors, build.emit("div", divisors, build.scalar(headroom, divisors))


def least_made_bytes(conv: Node, depth_points: int, device: Device) -> int:
    """Return how much of a layer's transformed weights a call must make at once."""
    (x, weight), (depth, height, width) = conv.inputs, tiled_axes(conv, depth_points)
    itemsize = 2 if x.dtype.is_half and weight.dtype.is_half else 4
    terms = depth.summed_taps * weight.shape[-1]
    size = height.points * width.points * terms * weight.shape[0] * itemsize
    return size * (size * depth.points > device.threshold("conv.resident_bytes"))


@cache
def _shares_of(*axes: tuple[int, int]) -> Array:
    """Return [point, tap] for several axes, each given by its taps and its points."""
    return reduce(np.kron, (_shares(*axis) for axis in axes))


def _shares(taps: int, points: int) -> Array:
    """Return [point, tap]. It takes every scale, which leaves the transforms fewer multiplies."""
    places = np.array(FINITE_POINTS[points], float)
    gaps = places[:, None] - places + np.eye(points - 1)
    finite = np.vander(places, taps, increasing=True) / gaps.prod(1, keepdims=True)
    return np.vstack([finite, np.eye(taps)[-1]])


def _transformed(build: Builder, weight: Node, shares: Array, balance: Node | None) -> Node:
    (points, taps), outputs, channels = shares.shape, weight.shape[0], weight.shape[-1]
    summed = weight.size // (outputs * taps * channels)
    split = build.reshape(weight, (outputs, summed, taps, channels))
    by_tap = build.reshape(build.transpose(split, (2, 1, 3, 0)), (taps, weight.size // taps))
    values = build.emit("matmul", build.constant(shares, DType.f32), build.cast(by_tap, DType.f32))
    if balance:
        by_channel = build.reshape(values, (points * summed, channels, outputs))
        values = build.emit("div", by_channel, balance)
    return build.reshape(values, (points, 1, summed * channels, outputs))


def _sums(build: Builder, x: Node, axis: int) -> Node:
    return build.emit("reduce", build.emit("abs", x), how="sum", axes=(axis,))


def _bounds_on_sums(build: Builder, weight: Node, shares: Array, balance: Node) -> Node:
    """Bound each output's absolute weights at each point, without ever holding those weights."""
    (_, taps), outputs, channels = shares.shape, weight.shape[0], weight.shape[-1]
    rows = build.reshape(build.emit("abs", weight), (weight.size // channels, channels))
    factors = build.emit("div", build.scalar(1, balance), balance)
    sums = build.emit("matmul", build.cast(rows, DType.f32), factors)
    by_tap = _sums(build, build.reshape(sums, (outputs, sums.size // outputs // taps, taps)), 1)
    by_tap = build.transpose(build.reshape(by_tap, (outputs, taps)), (1, 0))
    return build.emit("matmul", build.constant(np.abs(shares), DType.f32), by_tap)


def _divisors(build: Builder, sums: Node) -> Node:
    largest = build.emit("reduce", sums, how="max", axes=(0,))
    largest = build.emit("maximum", largest, build.scalar(1e-30, largest))
    return build.emit("div", largest, build.scalar(WEIGHT_SUM, largest))


def _made_each_time(
    step: BoundStep,
    axes: Sequence[TiledAxis],
    type_: TensorType,
    balance: Node | None,
    divisors: Node | None,
) -> list[Node]:
    """Launch kernels that read the weights as they lie. The product reads a transposed view.

    Very large ones are made for one point of the depth at a time.
    """
    build, weight, (depth, *planar) = Builder(), step.stored[step.anchor.inputs[1]], axes
    shares = _shares_of(*((x.taps, x.points) for x in planar if x.points > 1))
    (*_, terms, outputs), lanes = type_.shape, math.gcd(2, weight.shape[-1])

    def made(mixes: Array | None) -> Node:
        draft, count = Draft(step, shares_widths=True), 1 if mixes is None else len(mixes)
        shape = (count * len(shares), 1, outputs, terms)
        held = draft.launch_each(
            "winograd_weights",
            outputs * terms // lanes,
            {"count": outputs * terms, "depth_points": count},
            shares=shares.tolist(),
            mixed_taps=depth.taps // depth.summed_taps,
            terms=draft.width(terms, "terms"),
            channels=draft.width(weight.shape[-1], "channels"),
            lanes=lanes,
            dtype=type_.dtype,
            weights=draft.input(weight),
            mixes=mixes is not None and draft.input(build.constant(mixes, DType.f32)),
            balance=balance and draft.input(balance),
            divisors=divisors and draft.input(divisors),
            points=draft.output("points", TensorType(type_.dtype, shape)),
        )
        return build.transpose(held["points"], (0, 1, 3, 2))

    if depth.points == 1:
        return [made(None)]
    is_small = type_.nbytes <= step.device.threshold("conv.transient_bytes")
    mixes = _shares(depth.taps, depth.points)
    return [made(x) for x in np.split(mixes, 1 if is_small else depth.points)]
