"""A rough price for a segment, from its primitives alone: planning it would cost far more."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.work import Unit, Work
from mlx_kiln.frontends.mlx.outline import LEAF, Op, Outline
from mlx_kiln.frontends.mlx.tape import MOVES, multiplies_of
from mlx_kiln.ir import DType, Shape
from mlx_kiln.ir.graph import last_uses

_VIEWS = MOVES - {"Concatenate", "Full", "Pad", "SliceUpdate"} | {LEAF}
_ACROSS_ELEMENTS = {*MOVES, "Softmax"}
_SAVED_OF_PASSES, _SAVED_OF_WINDOWS = 0.6, 0.3
"""The shares that plans save, of the passes over memory and of convolutions with a window."""
_CHAINED = 0.5
"""The share of an elementwise chain's later ops that `mlx.nn` runs apart; it compiles the rest."""
_STOCK_WINOGRAD_GAIN, _STOCK_WINOGRAD_CHANNELS = 2, 256
_OP_SECONDS, _KERNEL_SECONDS = 0.0008, 0.1
"""To plan one primitive, and to build and check one kernel."""
_READING_SECONDS = 8e-6
_SCRATCH = 3
"""MLX's peak over that of the live values, since its convolutions have scratch."""


class Appraisal(NamedTuple):
    seconds: float
    """On plain MLX."""
    saving: float
    """By a plan, on each run."""
    planning: float
    building: float
    peak_bytes: float
    """What plain MLX allocates."""
    reading: float = 0
    """What each run by a plan first spends on reading the graph, whatever its sizes."""

    def grown(self, factor: float) -> Appraisal:
        return self._replace(
            seconds=factor * self.seconds,
            saving=factor * self.saving,
            peak_bytes=factor * self.peak_bytes,
        )


def appraised(outline: Outline, device: Device, is_fused: bool = False) -> Appraisal:
    """With `is_fused`, MLX's side is under the caller's `mx.compile`."""
    sizes, products, windows = _sizes(outline), list[Work](), list[Work]()
    first_passes, later_passes = list[int](), list[int]()
    elementwise, kernels = set[int](), set[tuple[str, Shape]]()
    for index, op in enumerate(outline.ops):
        if op.name in _VIEWS and not _copies(outline, op):
            continue
        shapes, (shape, _) = [outline.type_of(x)[0] for x in op.operands], op.results[0]
        moved = sizes[index] + sum([sizes[source] for source, _ in op.operands])
        kernels.add((op.name, shape[-1:]))
        if multiplies := multiplies_of(op.name, shapes, shape):
            has_window = op.name == "Convolution" and math.prod(shapes[1][1:-1]) > 1
            (windows if has_window else products).append(
                _product(op, shapes[1], moved, multiplies, device)
            )
            continue
        # MLX broadcasts the operands of an elementwise op first.
        if {*shapes} == {shape} and op.name not in _ACROSS_ELEMENTS:
            elementwise.add(index)
        follows = index in elementwise and any(x in elementwise for x, _ in op.operands)
        (later_passes if follows else first_passes).append(moved)
    seconds = device.chip.seconds
    passes, chained = (
        seconds([Work(sum(x), launches=len(x))]) for x in (first_passes, later_passes)
    )
    chained *= 0 if is_fused else _CHAINED
    saving = _SAVED_OF_PASSES * passes + chained + _SAVED_OF_WINDOWS * seconds(windows)
    whole = seconds(products) + seconds(windows) + passes + chained
    costs = _OP_SECONDS * len(outline.kinds), _KERNEL_SECONDS * len(kernels)
    reading = 0 if is_fused else _READING_SECONDS * len(outline.kinds)
    return Appraisal(whole, saving, *costs, _peak_bytes(outline, sizes, device), reading)


@cache
def _dtype(name: str) -> DType:
    return DType.__members__.get(name, DType.f64)  # complex64 is as wide


def _sizes(outline: Outline) -> list[int]:
    """Return the bytes of each op's first result."""
    sizes: list[int] = []
    for op in outline.ops:
        (shape, dtype), is_spread = op.results[0], op.name == "Broadcast"
        sizes.append(
            sizes[op.operands[0][0]] if is_spread else math.prod(shape) * _dtype(dtype).itemsize
        )
    return sizes


def _copies(outline: Outline, view: Op) -> bool:
    is_reshape = view.name in ("Reshape", "Flatten")
    return is_reshape and outline.ops[view.operands[0][0]].name in ("Transpose", "Broadcast")


def _product(op: Op, weight: Shape, moved: int, multiplies: float, device: Device) -> Work:
    unit = Unit.STOCK_MATMUL
    if op.name == "Convolution":
        unit, is_wide = Unit.STOCK_CONV, weight[0] + weight[-1] >= _STOCK_WINOGRAD_CHANNELS
        if device.has_stock_winograd and is_wide and weight[1:-1] == (3, 3):
            multiplies /= _STOCK_WINOGRAD_GAIN
    work = Work(moved, multiplies, unit, _dtype(op.results[0][1]))
    return device.chip.shortened(work) if device.settings.allows_tf32 else work


def _peak_bytes(outline: Outline, sizes: list[int], device: Device) -> int:
    """A view is counted as a copy, which stands for the buffer that it keeps alive."""
    reads = [[source for source, _ in op.operands] for op in outline.ops]
    dying = last_uses(reads, [source for source, _ in outline.outputs.values()])
    held, live, peak = list[int](), 0, 0
    for op, size, dead in zip(outline.ops, sizes, dying, strict=True):
        is_given = op.name == LEAF or (op.name in _VIEWS and not held[op.operands[0][0]])
        held.append(0 if is_given else size)
        live += held[-1]
        peak = max(peak, _SCRATCH * live + _score_bytes(outline, op, device))
        live -= sum([held[source] for source in dead])
    return peak


def _score_bytes(outline: Outline, op: Op, device: Device) -> int:
    if op.name != "ScaledDotProductAttention":
        return 0
    (q, dtype), (k, _) = (outline.type_of(x) for x in op.operands[:2])
    size = math.prod(q[:-1]) * k[-2] * _dtype(dtype).itemsize
    return 0 if q[-1] in device.attention_heads else 2 * size
