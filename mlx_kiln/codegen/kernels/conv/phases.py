"""A convolution of a nearest upsample, as a convolution of the small image.

Outputs that lie alike among the repeated pixels form a phase. Taps that read the same small pixel
merge, so after a doubling, each of a 3x3 kernel's four phases has 2x2 taps.

With no upsample, the same algebra makes each block of neighbouring outputs one position with more
channels, which suits a convolution that has too few to fill a tile.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np

from mlx_kiln.ir import Array, Builder, DType, Node, Shape, TensorType
from mlx_kiln.ir.graph import input_node, sources_of
from mlx_kiln.ir.ops.movement import phase_length

BY_PHASES = "by phases on the small image"


@dataclass(frozen=True, eq=False)
class _Axis:
    merging: Array
    """[phase, merged tap, tap]: one where the tap falls on that small pixel."""
    shifts: Shape
    stride: int
    low: int
    high: int


def _cuts_before(conv: Node) -> tuple[Node, Counter[int]]:
    """Return what a convolution reads a strip of, and by axis where that strip starts."""
    x, starts = conv.inputs[0], Counter[int]()
    while x.op == "slice" and x.attrs["step"] == 1 and 0 < (axis := x.attrs["axis"]) < x.rank - 1:
        before, after = x.attrs["start"], x.inputs[0].shape[axis] - x.attrs["start"] - x.shape[axis]
        if (before and conv.attrs["low"][axis - 1]) or (after and conv.attrs["high"][axis - 1]):
            break
        x, starts[axis] = x.inputs[0], starts[axis] + before
    return x, starts


def _upsample_before(conv: Node) -> Node | None:
    """Return the spatial upsample that a convolution reads, whole or as one strip."""
    x, _ = _cuts_before(conv)
    return (
        x if x.op == "upsample" and x.attrs["factors"][0] == x.attrs["factors"][-1] == 1 else None
    )


def can_be_rearranged(weight: Node) -> bool:
    """Whether it is a constant, or a weight in training, which a pass rearranges at each call."""
    return weight.is_constant or weight.op == "stored"


def has_phases(conv: Node) -> bool:
    is_real = conv.size and conv.inputs[0].size and conv.dtype is not DType.f64
    return bool(is_real and can_be_rearranged(conv.inputs[1]) and _upsample_before(conv))


def _axes(conv: Node, aligned: bool, block: Shape) -> list[_Axis]:
    (x, weight), upsample, found = conv.inputs, _upsample_before(conv), []
    for axis, outputs in enumerate((1,) * (conv.rank - 2 - len(block)) + block, 1):
        factor = upsample.attrs["factors"][axis] if upsample else 1
        stride, gap, low = (conv.attrs[key][axis - 1] for key in ("strides", "dilations", "low"))
        if upsample:
            low -= _cuts_before(conv)[1][axis]
        window = (weight.shape[axis], stride, gap, low)
        sizes = ((upsample or x).shape[axis] // factor, conv.shape[axis])
        found.append(_axis(factor, window, sizes, aligned and axis >= conv.rank - 3, outputs))
    return found


@lru_cache(1024)
def _axis(factor: int, window: Shape, sizes: Shape, aligned: bool, block: int) -> _Axis:
    (given_taps, stride, gap, low), (small, results) = window, sizes
    period = factor // math.gcd(factor, stride) * (block if given_taps > 1 else 1)
    small_stride = period * stride // factor
    reads = (np.arange(period)[:, None] * stride - low + np.arange(given_taps) * gap) // factor
    first = int(reads[0, 0])
    shifts = reads[:, 0] - first if small_stride == 1 and not aligned else np.zeros(period, int)
    merged = reads - first - shifts[:, None]
    taps = int(merged.max()) + 1
    whole_shifts = tuple(map(int, shifts))
    count = phase_length(whole_shifts, results)
    high = max(0, (count - 1) * small_stride + taps - small + first)
    merging = merged[:, None, :] == np.arange(taps)[:, None]
    return _Axis(merging, whole_shifts, small_stride, -first, high)


@dataclass(frozen=True)
class Phases:
    """A `conv` whose channels hold every phase, and the shifts by which to weave them."""

    conv: Node
    shifts: tuple[Shape, ...]
    original: Node

    def woven(
        self, build: Builder, how: str, prepare: Callable[[Node], Node] = lambda x: x
    ) -> Node:
        """Weave the phases into the original's result. `how` opens the reason for its choice."""
        original = self.original
        assert original.choice is not None
        choice = replace(original.choice, reason=f"{how}; {original.choice.reason}")
        sources = sources_of(filter(None, (_upsample_before(original), original)))
        small = prepare(replace(self.conv, sources=sources, choice=choice))
        return build.interleave(small, self.shifts, original.shape[1:-1], original.attrs["groups"])


def by_phases(build: Builder, conv: Node, *, aligned: bool = False, block: Shape = ()) -> Phases:
    """Rewrite a convolution by its phases. If `aligned`, they share a window in height and width.

    `block` is the outputs that share one along each of the last axes.
    """
    weight, axes = conv.inputs[1], _axes(conv, aligned, block)
    outputs, channels, groups = weight.shape[0], weight.shape[-1], conv.attrs["groups"]
    # One product, since a table of taps would take many times the weight's size to apply.
    shares = reduce(np.kron, (along.merging.reshape(-1, along.merging.shape[2]) for along in axes))
    given = weight if weight.is_constant else weight.inputs[0]
    taps = build.reshape(build.cast(given, DType.f32), (outputs, shares.shape[1], channels))
    merged = build.emit("matmul", build.constant(shares, DType.f32), taps)
    pairs = [n for along in axes for n in along.merging.shape[:2]]
    split = (groups, outputs // groups, *pairs, channels)
    last = len(split) - 1
    phases_first = (0, *range(2, last, 2), *range(1, last, 2), last)
    merged = build.transpose(build.reshape(merged, split), phases_first)
    stacked = build.cast(build.reshape(merged, _stacked_shape(weight, axes)), weight.dtype)
    stacked = stacked if weight.is_constant else build.emit("stored", stacked)
    return Phases(_on_phases(build, conv, axes, stacked), tuple(x.shifts for x in axes), conv)


def phase_outline(conv: Node, *, aligned: bool = False, block: Shape = ()) -> Node:
    """Return the convolution that `by_phases` would make, with a stand-in for its weight."""
    weight, axes = conv.inputs[1], _axes(conv, aligned, block)
    stand_in = input_node("", TensorType(weight.dtype, _stacked_shape(weight, axes)))
    return _on_phases(Builder(), conv, axes, stand_in)


def _stacked_shape(weight: Node, axes: list[_Axis]) -> Shape:
    phases, taps = zip(*(along.merging.shape[:2] for along in axes), strict=True)
    return (weight.shape[0] * math.prod(phases), *taps, weight.shape[-1])


def _on_phases(build: Builder, conv: Node, axes: list[_Axis], weight: Node) -> Node:
    upsample = _upsample_before(conv)
    image = upsample.inputs[0] if upsample else conv.inputs[0]
    for axis, along in enumerate(axes, 1):
        if along.low < 0:  # a strip that starts further in
            image = build.slice(image, axis, -along.low, image.shape[axis] + along.low)
    return build.emit(
        "conv",
        image,
        weight,
        strides=tuple(along.stride for along in axes),
        dilations=(1,) * len(axes),
        low=tuple(max(0, along.low) for along in axes),
        high=tuple(along.high for along in axes),
        groups=conv.attrs["groups"],
        dtype=conv.dtype,
    )
