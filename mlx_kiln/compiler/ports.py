"""A graph run as a port by hand would run it: in MLX's own layers, with no kernel of ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_kiln.ir import Constant, DType, Graph, Node
from mlx_kiln.ir.interpret import evaluate, stock_function


def port_of(graph: Graph) -> Callable[[Sequence[mx.array]], list[mx.array]]:
    """Return the graph as a function of its inputs, with its weights loaded."""
    constants = [node for node in graph.nodes if node.is_constant]
    weights = [_held(node.constant) for node in constants]
    opened = Graph((*graph.inputs, *constants), graph.outputs)
    return lambda arrays: evaluate(
        opened, [*arrays, *(weight() for weight in weights)], function_of=layer_of
    )


def _held(constant: Constant) -> Callable[[], mx.array]:
    """What follows from a module's weight is made on each call, so that no copy is kept."""
    if constant.shared:
        return constant.make
    array = constant.resident
    return lambda: array


def layer_of(node: Node) -> Callable[..., Any]:
    """Return a node as `mlx.nn` would run it. The norms' own meanings are exact, but far slower."""
    if node.op == "fusion":
        return lambda *operands: evaluate(node.attrs["body"], operands, function_of=layer_of)
    if node.op in _NORMS and node.dtype is not DType.f64:
        return partial(_norm, node)
    return stock_function(node)


def _norm(node: Node, x: mx.array, *affine: mx.array) -> mx.array:
    return _NORMS[node.op](x, *(vector.astype(x.dtype) for vector in affine), **node.attrs)


def _group_norm(
    x: mx.array, scale: mx.array, shift: mx.array, *, groups: int, eps: float
) -> mx.array:
    by_group = x.reshape(x.shape[0], -1, groups, x.shape[-1] // groups).swapaxes(1, 2)
    normal = mx.fast.layer_norm(by_group.flatten(2), None, None, eps)
    return scale * normal.reshape(by_group.shape).swapaxes(1, 2).reshape(x.shape) + shift


_NORMS: dict[str, Callable[..., mx.array]] = {
    "group_norm": _group_norm,
    "layer_norm": mx.fast.layer_norm,
    "rms_norm": mx.fast.rms_norm,
}
