"""Keeps float16 scratch in range, whatever the values and the weights.

The input is scaled by a bound on it, and each output channel's weights by their sum. Then no point
and no product can pass float16's largest value, and usual ones stay far above its smallest.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from mlx_kiln.codegen.emit.writer import THREADS, KernelWriter
from mlx_kiln.codegen.variant import BoundStep
from mlx_kiln.ir import Array, Builder, Constant, DType, Kind, Node, TensorType, kind_of, traits
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.graph import ancestors, constant_node
from mlx_kiln.ir.ops.movement import fill_of
from mlx_kiln.ir.types import ceil_div

HEADROOM = 128
"""The input's bound, once scaled. The transform can make a value 29.4 times as large."""
WEIGHT_SUM = 16
"""Of one output channel's absolute weights at a point, once scaled."""
_LOOSEST = 2**16
"""A larger bound is likely to be loose, and would squeeze the usual values."""
_PEAK_STEPS = 16


def known_peaks(x: Node) -> Node | None:
    """For each image, a bound on a kernel's operand, if its prologue gives a useful one.

    It is a derived weight, so it follows a norm's scale when that is replaced.
    """
    norms = [node for node in ancestors([x]) if node.op == "normalise"]

    def peaks(*bounds: Array) -> Array:
        bound = _bound(x, dict(zip(norms, map(float, bounds), strict=True)))
        return np.full(x.shape[:1], min(bound, 2 * _LOOSEST), np.float32)

    table = Constant.computed(peaks, *(norm.attrs["bound"] for norm in norms))
    return constant_node(table) if ask(_is_useful, table) else None


def _is_useful(peaks: Constant) -> bool:
    return peaks.largest <= _LOOSEST


def _bound(x: Node, of_norms: Mapping[Node, float]) -> float:
    bounds: dict[Node, float] = {}
    for node in ancestors([x]):
        operands, rule = [bounds[operand] for operand in node.inputs], traits(node).magnitude
        if node.scalar is not None:
            bounds[node] = abs(node.scalar)
        elif node in of_norms:
            bounds[node] = of_norms[node]
        elif kind_of(node) is Kind.INDEX_MAP:
            data = operands[:1] if traits(node).side_operands else operands
            bounds[node] = max(abs(fill_of(node)), *data)
        else:
            bounds[node] = rule(*operands) if rule else math.inf
        bounds[node] = math.inf if math.isnan(bounds[node]) else bounds[node]
    return bounds[x]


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
