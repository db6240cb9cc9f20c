"""Channels-last convolutions, and their transposes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_kiln.frontends.building.basics import concat, flip, part, take
from mlx_kiln.frontends.building.windows import Slide
from mlx_kiln.ir import Array, Builder, DType, Node, Shape
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.ops.movement import phase_length
from mlx_kiln.ir.types import require


def convolve_by_product(
    b: Builder, op: str, x: Node, weight: Node, path: list[Slide], groups: int
) -> Node:
    """A channels-last convolution as a matrix product, `op`, with the gathered windows."""
    fits = x.shape[-1] == weight.shape[-1] * groups and weight.shape[0] % groups == 0
    require(fits, f"cannot convolve {x.type} with {weight.type}, both channels-last")
    outer = (x.shape[0], *(slide.count() for slide in path))
    x = b.pad(x, (0, *(slide.low for slide in path), 0), (0, *(slide.high for slide in path), 0))
    views = []
    for taps in itertools.product(*(range(slide.taps) for slide in path)):
        view = x
        for axis, (tap, slide) in enumerate(zip(taps, path, strict=True), 1):
            view = part(b, view, axis, tap * slide.dilation, slide.count(), slide.stride)
        views.append(b.reshape(view, (math.prod(outer), groups, weight.shape[-1])))
    windows = b.transpose(concat(b, views, 2), (1, 0, 2))
    filters = b.reshape(weight, (groups, weight.shape[0] // groups, windows.shape[2]))
    y = b.emit(op, windows, b.transpose(filters, (0, 2, 1)))
    return b.reshape(b.transpose(y, (1, 0, 2)), (*outer, weight.shape[0]))


def convolve(b: Builder, x: Node, weight: Node, path: list[Slide], groups: int) -> Node:
    require(x.dtype is weight.dtype, f"{x.type} and its weight {weight.type} differ in type")
    if len(path) > 3 or x.dtype is DType.f64:  # MLX's convolution accumulates in float32
        return convolve_by_product(b, "matmul", x, weight, path, groups)
    return b.emit(
        "conv",
        x,
        weight,
        strides=tuple(slide.stride for slide in path),
        dilations=tuple(slide.dilation for slide in path),
        low=tuple(slide.low for slide in path),
        high=tuple(slide.high for slide in path),
        groups=groups,
        dtype=x.dtype,
    )


def biased(b: Builder, y: Node, bias: Node | None) -> Node:
    if bias is None:
        return y
    require(bias.shape == y.shape[-1:], f"{bias.type} is no bias for {y.shape[-1]} channels")
    return b.emit("add", y, bias)


@dataclass(frozen=True)
class _Phases:
    """One axis of a transposed convolution, as a plain one for each remainder of the stride."""

    taps: Array
    """[phases, window]: the kernel's tap at each position, or one past the last for none."""
    shifts: Shape
    slide: Slide

    @staticmethod
    def of(slide: Slide, size: int) -> _Phases:
        check_table(slide.stride, slide.span)
        # Output stride*q + phase takes tap k from input q + offset.
        offsets: list[dict[int, int]] = [{} for _ in range(slide.stride)]
        for tap in range(slide.taps):
            back, phase = divmod(tap * slide.dilation - slide.low, slide.stride)
            offsets[phase][-back] = tap
        earliest = min(min(found) for found in offsets if found)
        firsts = [min(found, default=earliest) for found in offsets]
        window = max(max(found) - min(found) + 1 for found in offsets if found)
        taps = [
            [found.get(first + step, slide.taps) for step in range(window)]
            for found, first in zip(offsets, firsts, strict=True)
        ]
        low = max(-earliest, 0)
        shifts = tuple(first + low for first in firsts)
        high = max(phase_length(shifts, size) + window - 1 - low - slide.size, 0)
        return _Phases(np.array(taps), shifts, Slide(slide.size, window, 1, 1, low, high))


def _phase_weight(b: Builder, weight: Node, axes: list[_Phases], groups: int) -> Node:
    """From [inputs, outputs, *kernel] to [groups * phases * outputs, *window, inputs]."""
    rank, (inputs, outputs, *kernel) = len(axes), weight.shape
    # One table for all axes, so that a weight in training is rearranged by one gather.
    numbers = np.arange(count := math.prod(kernel)).reshape(kernel)
    table = np.pad(numbers, (0, 1), constant_values=count)
    for axis in reversed(range(rank)):
        table = np.take(table, axes[axis].taps, axis)
    table = table.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    phases, window = math.prod(table.shape[:rank]), table.shape[rank:]
    flat = b.reshape(weight, (inputs, outputs, count))
    taken = take(b, b.pad(flat, (0, 0, 0), (0, 0, int(count in table))), table.ravel(), 2)
    taken = b.reshape(taken, (groups, inputs // groups, outputs, phases, math.prod(window)))
    ordered = b.transpose(taken, (0, 3, 2, 4, 1))
    return b.reshape(ordered, (groups * phases * outputs, *window, inputs // groups))


def convolve_transposed(
    b: Builder, x: Node, weight: Node, path: list[Slide], sizes: Sequence[int], groups: int
) -> Node:
    """The weight is [inputs, outputs, *kernel], and `sizes` are the result's spatial sizes."""
    axes = [_Phases.of(slide, size) for slide, size in zip(path, sizes, strict=True)]
    y = convolve(b, x, _phase_weight(b, weight, axes, groups), [a.slide for a in axes], groups)
    shifts = tuple(axis.shifts for axis in axes)
    if shifts != ((0,),) * len(axes) or y.shape[1:-1] != tuple(sizes):
        y = b.interleave(y, shifts, tuple(sizes), groups)
    return y


def input_gradient(
    b: Builder,
    dy: Node,
    weight: Node,
    sizes: Shape,
    *,
    strides: Shape,
    dilations: Shape,
    low: Shape,
    groups: int,
) -> Node:
    """The gradient of a `conv` for its input of these `sizes`: its transposed convolution."""
    along = list(zip(dy.shape[1:-1], weight.shape[1:-1], strides, dilations, low, strict=True))
    reaches = [(taps - 1) * gap - before for _, taps, _, gap, before in along]
    ends = [size + before - count for size, (count, *_, before) in zip(sizes, along, strict=True)]
    if max(strides) > 1 or min(*reaches, *ends) < 0:
        path = [Slide(*each, 0) for each in along]
        return convolve_transposed(b, dy, b.channels_first(weight), path, sizes, groups)
    for axis in range(1, weight.rank - 1):
        weight = flip(b, weight, axis)
    split = b.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    swapped = b.transpose(split, (0, weight.rank, *range(2, weight.rank), 1))
    weight = b.reshape(swapped, (groups * swapped.shape[1], *swapped.shape[2:]))
    path = [Slide(*each[:4], *pads) for each, *pads in zip(along, reaches, ends, strict=True)]
    return convolve(b, dy, weight, path, groups)
