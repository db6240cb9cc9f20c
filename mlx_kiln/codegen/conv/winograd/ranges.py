"""Keeps float16 scratch in range, whatever the values and the weights.

The input is scaled by a bound on it, and each output channel's weights by their sum. Then no point
and no product can pass float16's largest value, and usual ones stay far above its smallest.
"""

from __future__ import annotations

import math

from mlx_kiln.codegen.emit.writer import THREADS, KernelWriter
from mlx_kiln.codegen.variant import BoundStep
from mlx_kiln.ir import Builder, DType, Kind, Node, TensorType, kind_of, traits
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.movement import fill_of
from mlx_kiln.ir.types import ceil_div

HEADROOM = 128
"""The input's bound, once scaled. The transform can make a value 29.4 times as large."""
WEIGHT_SUM = 16
"""Of one output channel's absolute weights at a point, once scaled."""
_LEAST_EXPONENT, _MOST_EXPONENT = -100, 16
"""A larger bound is likely to be loose, and would squeeze the usual values."""
_PEAK_STEPS = 16


def known_exponent(x: Node) -> int | None:
    """The power of two that bounds a kernel's operand, if its prologue gives a useful one."""
    bounds: dict[Node, float] = {}
    for node in ancestors([x]):
        operands, rule = [bounds[operand] for operand in node.inputs], traits(node).magnitude
        if node.scalar is not None:
            bounds[node] = abs(node.scalar)
        elif node.op == "normalise":
            bounds[node] = node.attrs["bound"]
        elif kind_of(node) is Kind.INDEX_MAP:
            data = operands[:1] if traits(node).side_operands else operands
            bounds[node] = max(abs(fill_of(node)), *data)
        else:
            bounds[node] = rule(*operands) if rule else math.inf
        bounds[node] = math.inf if math.isnan(bounds[node]) else bounds[node]
    if bounds[x] > 2**_MOST_EXPONENT:
        return None
    return math.ceil(math.log2(max(bounds[x], 2**_LEAST_EXPONENT)))


def measured_peaks(step: BoundStep, x: Node) -> Node:
    """For each image, the largest finite value of a kernel's operand."""
    writer = KernelWriter(step)
    lanes, work = writer.lanes((x,)), writer.expressions()
    work.define("x", x, work.code.at_row(x.shape, "row", "column", lanes))
    images, columns = x.shape[0], x.shape[-1] // lanes
    rows = x.size // images // x.shape[-1]
    blocks = ceil_div(rows * columns, THREADS * _PEAK_STEPS)
    partial = writer.launch(
        "partial_peaks",
        images * blocks,
        {"rows": rows, "blocks": blocks},
        headers=("peak.h",),
        columns=columns,
        lanes=lanes,
        steps=_PEAK_STEPS,
        operand=work.code,
        peaks=writer.output("peaks", TensorType(DType.f32, (images, blocks))),
    )["peaks"]
    return Builder().emit("reduce", partial, how="max", axes=(1,))
