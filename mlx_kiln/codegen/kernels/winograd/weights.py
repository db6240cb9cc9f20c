"""A convolution's weights at Winograd's points."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.snippet import Size
from mlx_kiln.codegen.kernels.winograd.ranges import HEADROOM, WEIGHT_SUM
from mlx_kiln.codegen.kernels.winograd.tiling import FINITE_POINTS, POINTS, tiled_axes
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.ir import Array, Builder, DType, Node, TensorType


@dataclass(frozen=True)
class PointWeights:
    values: Node
    """[point, 1, depth tap and input channel, output channel]."""
    balance: Node | None = None
    """In float16: what each input channel's weights were divided by, and so its values need."""
    scales: Node | None = None
    """In float16: for each output channel, what restores a product of a tile whose range is 1."""


def weights_at_points(step: BoundStep, dtype: DType) -> PointWeights:
    """Transform the weights. A large layer's, at four times the size, are made at each call."""
    build, weight = Builder(), step.stored[step.anchor.inputs[1]]
    depth, *planar = tiled_axes(step.anchor)
    shares = _planar_shares(*(axis.taps for axis in planar))
    (points, taps), outputs, channels = shares.shape, weight.shape[0], weight.shape[-1]
    split = build.reshape(weight, (outputs, depth.taps, taps, channels))
    by_tap = build.reshape(build.transpose(split, (2, 1, 3, 0)), (taps, weight.size // taps))
    flat = build.emit("matmul", build.constant(shares, DType.f32), build.cast(by_tap, DType.f32))
    type_ = TensorType(dtype, (points, 1, depth.taps * channels, outputs))
    is_kept = type_.nbytes <= step.device.threshold("conv.resident_bytes")
    if not dtype.is_half:
        kept = build.reshape(flat, type_.shape)
        return PointWeights(kept if is_kept else _made_each_time(step, by_tap, shares, type_))

    balance = build.emit("channel_balance", weight)
    by_channel = build.reshape(flat, (points * depth.taps, channels, outputs))
    balanced = build.reshape(build.emit("div", by_channel, balance), type_.shape)
    divisors = _divisors(build, balanced)
    if is_kept:
        values = build.cast(build.emit("div", balanced, divisors), dtype)
    else:
        values = _made_each_time(step, by_tap, shares, type_, balance, divisors)
    scales = build.emit("div", divisors, build.scalar(HEADROOM, divisors))
    return PointWeights(values, balance, scales)


@cache
def _planar_shares(*taps: int) -> Array:
    return reduce(np.kron, map(_shares, taps))


def _shares(taps: int) -> Array:
    """[point, tap]. It takes every scale, which leaves the kernels' transforms fewer multiplies."""
    if taps == 1:
        return np.ones((1, 1))
    gaps = FINITE_POINTS[:, None] - FINITE_POINTS + np.eye(POINTS - 1)
    finite = np.vander(FINITE_POINTS, taps, increasing=True) / gaps.prod(1, keepdims=True)
    return np.vstack([finite, np.eye(taps)[-1]])


def _divisors(build: Builder, weights: Node) -> Node:
    sums = build.emit("reduce", build.emit("abs", weights), how="sum", axes=(2,))
    largest = build.emit("reduce", sums, how="max", axes=(0,))
    largest = build.emit("maximum", largest, build.scalar(1e-30, largest))
    return build.emit("div", largest, build.scalar(WEIGHT_SUM, largest))


def _made_each_time(
    step: BoundStep,
    by_tap: Node,
    shares: Array,
    type_: TensorType,
    balance: Node | None = None,
    divisors: Node | None = None,
) -> Node:
    draft = Draft(step)
    return draft.launch_each(
        "winograd_weights",
        by_tap.shape[1],
        {"count": by_tap.shape[1]},
        shares=shares.tolist(),
        outputs=Size(type_.shape[-1], "outputs"),
        dtype=type_.dtype,
        by_tap=draft.input(by_tap),
        channels=Size(step.anchor.inputs[1].shape[-1], "channels"),
        balance=balance and draft.input(balance),
        divisors=divisors and draft.input(divisors),
        points=draft.output("points", type_),
    )["points"]
