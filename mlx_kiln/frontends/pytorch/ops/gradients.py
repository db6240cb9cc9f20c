"""The backward ops of layers. PyTorch's own decompositions serve those of elementwise ops."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from mlx_kiln.frontends.building.basics import reduced
from mlx_kiln.frontends.building.convolutions import convolve, input_gradient
from mlx_kiln.frontends.pytorch.dialect import OPERAND, PREFIX, Result, converter, expand
from mlx_kiln.frontends.pytorch.ops.windows import path_of
from mlx_kiln.ir import Builder, DType, Graph, Node, Shape, TensorType
from mlx_kiln.ir.graph import input_node, result_node
from mlx_kiln.ir.types import require

NAMESPACE = "kiln"
"""Of the ops that we add to PyTorch's."""


def _built(
    b: Builder, name: str, arguments: Sequence[Any], operands: Sequence[Node], result: TensorType
) -> Node:
    """Return an op's first result. OPERAND stands among its arguments for each operand."""
    frozen = tuple(tuple(x) if isinstance(x, list) else x for x in arguments)
    attrs = {"arguments": frozen, "gives": (result.dtype,), "shapes": (result.shape,)}
    return expand(b, Node(PREFIX + name, (), attrs), operands)[0]


def _pulled(
    b: Builder,
    name: str,
    arguments: Sequence[Any],
    operands: Sequence[Node],
    dy: Node,
    wanted: Shape,
) -> list[Node]:
    """Return the gradients of that result, for the `wanted` operands."""
    require(dy.size and dy.dtype is not DType.f64, "it is empty, or in float64")
    inputs, inner = [input_node(f"in{i}", x.type) for i, x in enumerate(operands)], Builder()
    with inner.standing_for(b.sources):
        body = Graph(tuple(inputs), (_built(inner, name, arguments, inputs, dy.type),))
    pulled = b.emit("pullback", *operands, dy, body=body, wanted=wanted)
    return [result_node(pulled, index) for index in range(len(wanted))]


@converter("convolution_backward")
def convolution(
    b: Builder,
    out: Result,
    dy: Node,
    x: Node,
    weight: Node,
    bias_sizes: Shape | None,
    strides: Shape,
    padding: Shape,
    dilations: Shape,
    is_transposed: bool,
    output_padding: Shape,
    groups: int,
    wanted: tuple[bool, ...],
) -> list[Node]:
    """A transposed convolution is a plain one's gradient, so `x` and `dy` trade places."""
    require(x.size and x.dtype is not DType.f64 and x.rank <= 5, "no kernel takes these tensors")
    dy, x, weight = map(b.channels_last, (dy, x, weight))
    large, small = (dy, x) if is_transposed else (x, dy)
    path = path_of(large.shape[1:-1], weight.shape[1:-1], strides, padding, dilations)
    window, strides, dilations, low = zip(
        *((each.taps, each.stride, each.dilation, each.low) for each in path), strict=True
    )
    geometry: Any = {"strides": strides, "dilations": dilations, "low": low, "groups": groups}
    if is_transposed:
        dx = _cut(b, convolve(b, dy, weight, path, groups), x.shape)
    else:
        dx = input_gradient(b, dy, weight, x.shape[1:-1], **geometry)
    dw = b.emit("weight_gradient", large, small, window=window, dtype=x.dtype, **geometry)
    return [*map(b.channels_first, (dx, dw)), reduced(b, dy, "sum", *range(dy.rank - 1))]


def _cut(b: Builder, x: Node, shape: Shape) -> Node:
    """An output padding as wide as the stride leaves room for one more window."""
    for axis, size in enumerate(shape):
        x = b.slice(x, axis, 0, size) if size < x.shape[axis] else x
    return x


@converter("avg_pool2d_backward", name="avg_pool2d")
@converter("avg_pool3d_backward", name="avg_pool3d")
@converter("_adaptive_avg_pool2d_backward", name="_adaptive_avg_pool2d")
@converter("_adaptive_avg_pool3d_backward", name="_adaptive_avg_pool3d")
@converter("replication_pad1d_backward", name="replication_pad1d")
@converter("replication_pad2d_backward", name="replication_pad2d")
@converter("replication_pad3d_backward", name="replication_pad3d")
def pool_or_pad(b: Builder, out: Result, dy: Node, x: Node, *rest: Any, name: str) -> list[Node]:
    return _pulled(b, name, [OPERAND, *(rest or [()])], [x], dy, (0,))


@converter("layer", namespace=NAMESPACE)
def layer(b: Builder, out: Result, operands: Sequence[Node], call: str) -> Node:
    """A layer that tracing for a gradient has kept whole. `call` is its name and arguments."""
    name, arguments = json.loads(call)
    return _built(b, name, arguments, operands, TensorType(out.dtype, out.shape))


@converter("layer_backward", namespace=NAMESPACE)
def layer_backward(
    b: Builder, out: Result, operands: Sequence[Node], dy: Node, call: str, wanted: Shape
) -> list[Node]:
    name, arguments = json.loads(call)
    return _pulled(b, name, arguments, operands, dy, wanted)
