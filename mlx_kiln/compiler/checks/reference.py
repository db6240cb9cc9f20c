"""The unoptimised graph as a yardstick, and how far a result is from it."""

from __future__ import annotations

import math
from collections.abc import Iterable

import mlx.core as mx

from mlx_kiln.ir import Builder, DType, Graph, Node, TensorType
from mlx_kiln.ir.graph import input_node

_TOLERANCES = {DType.bf16: 5e-2, DType.f16: 1e-2}


def in_float32(graph: Graph) -> Graph:
    """The same graph with no half-precision value, so that it neither rounds nor overflows."""

    def wide(value: object) -> object:
        if isinstance(value, Graph):
            return in_float32(value)
        return DType.f32 if isinstance(value, DType) and value.is_half else value

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        if node.is_constant:
            return build.cast(node, DType.f32) if node.dtype.is_half else node
        return build.rebuild(node, operands, **{k: wide(v) for k, v in node.attrs.items()})

    build = Builder()
    inputs = (
        input_node(x.attrs["name"], TensorType(DType.f32, x.shape)) if x.dtype.is_half else x
        for x in graph.inputs
    )
    return graph.mapped(rebuild, inputs)


def tolerance(values: Iterable[Node]) -> float:
    """The error that the narrowest of these types explains."""
    return max((_TOLERANCES.get(value.dtype, 1e-4) for value in values), default=1e-4)


def relative_error(result: mx.array, expected: mx.array) -> float:
    """The largest error over the largest value. A NaN or infinity must be matched exactly."""
    if result.shape != expected.shape:
        return math.inf
    with mx.stream(mx.cpu if expected.dtype == mx.float64 else mx.default_device()):
        if not mx.issubdtype(expected.dtype, mx.floating) or not expected.size:
            return 0.0 if mx.array_equal(result, expected) else math.inf
        result, expected = result.astype(mx.float32), expected.astype(mx.float32)
        same = (result == expected) | (mx.isnan(result) & mx.isnan(expected))
        gap = mx.nan_to_num(mx.abs(result - expected), math.inf, math.inf)
        error = float(mx.where(same, 0, gap).max())
        largest = float(mx.where(mx.isfinite(expected), mx.abs(expected), 0).max())
    return error / largest if largest else math.inf if error else 0.0
