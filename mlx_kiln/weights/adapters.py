"""Applies adapters to a graph.

A float weight is merged with the change. One that is packed, or tied to another layer's, stays as
it is, and its layer gains a narrow branch.
"""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_kiln.errors import InputError, UnsupportedError
from mlx_kiln.ir import Array, Constant, Graph, Node, Shape
from mlx_kiln.ir.constant import Lineage
from mlx_kiln.ir.graph import constant_node
from mlx_kiln.ir.notes import COMPUTED
from mlx_kiln.ir.ops.packed import WORD_BITS
from mlx_kiln.weights.adapter_files import Factors
from mlx_kiln.weights.layouts import readings_by_inputs, weight_holders
from mlx_kiln.weights.names import (
    Weight,
    check_not_folded,
    first_call,
    folded_error,
    module_of,
    name_for,
    weights_by_any_name,
    with_weights,
)

SUFFIX = ".weight"
_PACKED_PRODUCTS = ("com.microsoft.MatMulNBits", "mlx.QuantizedMatmul")
_LAYERS = ("onnx.MatMul", "onnx.Gemm", "onnx.Conv", "mlx.Matmul", "mlx.AddMM", "aten.linear")
_OTHER_PRODUCTS = tuple(
    f"onnx.{op}" for op in ("MatMulInteger", "QLinearMatMul", "ConvInteger", "QLinearConv")
)
_VIEWS = ("onnx.Transpose", "mlx.Transpose", "onnx.Cast", "mlx.AsType", "aten._to_copy")
_OPSET = 15


@dataclass(frozen=True)
class Adapter:
    layers: Mapping[str, Factors]
    """By the path of the model's layer."""
    scale: float


def layer_paths(names: Iterable[str], graphs: Iterable[Graph]) -> set[str]:
    """Of the layers that have a weight of one of these names, or a product in a graph."""
    named = {name.removesuffix(SUFFIX) for name in names if name.endswith(SUFFIX)}
    return named.union(*({*_branching_layers(x), *_modules_without_weights(x)} for x in graphs))


def _modules_without_weights(graph: Graph) -> set[str]:
    """Those whose product reads no named weight. A weight's name is the surer path."""

    def reads_one(node: Node, depth: int = 3) -> bool:
        if node.is_constant:
            return node.constant.name.endswith(SUFFIX)
        return depth > 0 and any(reads_one(x, depth - 1) for x in node.inputs)

    products = (x for x in graph.nodes if x.op in (*_LAYERS, *_OTHER_PRODUCTS) and x.sources)
    return {module_of(graph, x) for x in products if not reads_one(x.inputs[1])} - {""}


def check_shape(path: str, factors: Factors, shape: Shape) -> None:
    """As far as it can be told without knowing the layout."""
    if math.prod(factors.shape) != math.prod(shape) or factors.shape[0] not in shape[:2]:
        raise _misfit(path, factors, shape)


def _misfit(path: str, factors: Factors, shape: Sequence[int]) -> InputError:
    return InputError(
        f"the adapter is for a weight of {list(factors.shape)}, and {path!r} has {list(shape)}"
    )


def adapted(graph: Graph, adapters: Collection[Adapter]) -> Graph:
    """A layer that the graph does not run is passed over: another trace of its model does."""
    if not adapters:
        return graph
    changes = changes_by_layer(adapters)
    weights, branching = weights_by_any_name(graph), _branching_layers(graph)
    holders, merged = dict(weight_holders(graph)), {}
    unnamed = _modules_without_weights(graph)
    for path in (x for x in changes if x not in branching):
        if not (weight := weights.get(path + SUFFIX)):
            if path in unnamed:
                raise UnsupportedError(
                    f"an adapter cannot act on {path!r}, whose weight is computed or of integers"
                )
            continue
        check_not_folded(weight, path + SUFFIX)
        holder, node = holders.get(weight.constant, (graph, None))
        layout = _layout(holder, node, weight, path, changes[path])
        name = name_for(weight, path + SUFFIX)
        merged[weight] = _merged(name, layout, tuple(changes[path]), weight.constant)
    graph = with_weights(graph, merged)
    branches = {
        x: path for path, own in _branching_layers(graph).items() for x in own if path in changes
    }
    for node, path in branches.items():
        if graph.notes.doubtful.get(node.sources[0]) == COMPUTED:
            raise folded_error(path + SUFFIX)
        check_fit(path, changes[path], _weight_shape(graph, node))

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        layer = total = replace(node, inputs=operands)
        for number, change in enumerate(changes[branches[node]] if node in branches else ()):
            total = _with_branch(total, layer, change, f"{branches[node]}/lora_{number}")
        return total

    return replace(graph.mapped(rebuild), notes=graph.notes) if branches else graph


Change = tuple[Factors, float]
"""One adapter's factors for a layer, and their whole scale."""


def changes_by_layer(adapters: Iterable[Adapter]) -> dict[str, list[Change]]:
    changes = defaultdict(list)
    for adapter in adapters:
        for path, factors in adapter.layers.items():
            changes[path].append((factors, adapter.scale * factors.scale))
    return dict(changes)


def _layout(
    graph: Graph, node: Node | None, weight: Weight, path: str, changes: Sequence[Change]
) -> Shape:
    """The order in which the graph stores the axes of PyTorch's weight."""
    stored, readers = weight.constant.type, graph.users[node] if node else ()
    if not stored.dtype.is_float or (rank := len(stored.shape)) < 2:
        raise UnsupportedError(f"an adapter cannot be applied to {path!r}, a weight of {stored}")
    order = tuple(range(rank))
    by_inputs = set(readings_by_inputs(graph, node)) if node and rank == 2 else {False}
    if not by_inputs and not weight.is_transposed and stored.shape[0] == stored.shape[1]:
        message = f"no product shows the layout of {path!r}, so it is taken as [outputs, inputs]"
        warnings.warn(message, stacklevel=2)
    if weight.is_transposed or True in by_inputs:
        order = (1, 0)
    elif any(reader.op.startswith("mlx.") for reader in readers):
        order = (0, *range(2, rank), 1)
    check_fit(path, changes, [stored.shape[order.index(axis)] for axis in range(rank)])
    return order


def check_fit(path: str, changes: Sequence[Change], shape: Sequence[int]) -> None:
    """`shape` is in PyTorch's layout. A pointwise convolution and a linear layer are alike."""
    for factors, _ in changes:
        if [n for n in factors.shape if n > 1] != [n for n in shape if n > 1]:
            raise _misfit(path, factors, shape)


def merged_into(weight: mx.array, order: Shape, changes: Iterable[Change]) -> mx.array:
    """The changed weight. `order` is that in which it stores the axes of PyTorch's."""
    shape = [weight.shape[order.index(axis)] for axis in range(len(order))]
    total = weight.astype(mx.float32)
    for factors, scale in changes:
        product = mx.array(factors.up) @ mx.array(factors.down).flatten(1)
        total = total + scale * product.reshape(shape).transpose(order)
    return total.astype(weight.dtype)


def _merged(name: str, order: Shape, changes: tuple[Change, ...], weight: Constant) -> Constant:
    def make() -> mx.array:
        return merged_into(weight.make(), order, changes)

    lineage = Lineage(partial(_merged, name, order, changes), (weight,))
    merged = Constant.derived((name, order, changes, weight), weight.type, make, name, lineage)
    merged.making_bytes = (2 + 3 * len(changes)) * weight.type.wide_bytes
    return merged


def _branching_layers(graph: Graph) -> dict[str, list[Node]]:
    found = defaultdict(list)
    for node in graph.nodes:
        if weight := _packed_weight(node):
            path, is_named, _ = weight.name.rpartition(SUFFIX)
            found[path if is_named else module_of(graph, node)].append(node)
        elif _is_plain_layer(node) and _is_tied(graph, _beneath_views(node.inputs[1])):
            found[module_of(graph, node)].append(node)
    return {path: nodes for path, nodes in found.items() if path}


def _packed_weight(node: Node) -> Constant | None:
    if node.op in _PACKED_PRODUCTS:
        weight = node.inputs[1]
    elif _is_plain_layer(node) and _beneath_views(node.inputs[1]).op.endswith(".DequantizeLinear"):
        weight = _beneath_views(node.inputs[1]).inputs[0]
    else:
        return None
    return weight.constant if weight.is_constant else None


def _is_plain_layer(node: Node) -> bool:
    has_no_factor = all(node.attrs.get(x, 1) == 1 for x in ("alpha", "group"))
    return node.op in _LAYERS and has_no_factor and not node.attrs.get("transA")


def _beneath_views(node: Node) -> Node:
    return _beneath_views(node.inputs[0]) if node.op in _VIEWS else node


def _is_tied(graph: Graph, weight: Node) -> bool:
    """Whether several modules read it, as an embedding and a language model's head do."""

    def modules(node: Node) -> Iterator[str]:
        for reader in (x for x in graph.users[node] if x.sources):
            yield from modules(reader) if reader.op in _VIEWS else [module_of(graph, reader)]

    is_named = weight.is_constant and weight.constant.name.endswith(SUFFIX)
    return is_named and len(set(map(first_call, modules(weight)))) > 1


def _weight_shape(graph: Graph, layer: Node) -> Shape:
    """Of a layer that takes a branch, in PyTorch's layout."""
    if layer.op == "mlx.QuantizedMatmul":
        _, bits, _, is_by_outputs = layer.attrs["arguments"]
        *rows, words = layer.inputs[1].shape
        return (*rows, words * WORD_BITS // bits)[:: 1 if is_by_outputs else -1]
    if layer.op in _PACKED_PRODUCTS:
        return layer.attrs["N"], layer.attrs["K"]
    weight = _beneath_views(layer.inputs[1])
    shape = (_packed_weight(layer) or weight.constant).type.shape
    return shape[::-1] if any(readings_by_inputs(graph, weight)) else shape


def _with_branch(total: Node, layer: Node, change: Change, name: str) -> Node:
    def onnx(op: str, *operands: Node, **attrs: Any) -> Node:
        attrs = {"opset": _OPSET, "outputs": 1} | attrs
        return Node(f"onnx.{op}", operands, attrs, sources=(f"{name}/{op}",))

    def weight(values: Array, role: str) -> Node:
        return onnx("CastLike", constant_node(Constant.of(values.copy(), f"{name}.{role}")), x)

    (factors, scale), x = change, layer.inputs[0]
    down, up = factors.down, scale * factors.up
    if layer.op == "onnx.Conv":
        narrow = onnx("Conv", x, weight(down, "down"), **layer.attrs)
        branch = onnx("Conv", narrow, weight(up.reshape(up.shape + (1,) * (down.ndim - 2)), "up"))
    else:
        narrow = onnx("MatMul", x, weight(down.reshape(len(down), -1).T, "down"))
        branch = onnx("MatMul", narrow, weight(up.T, "up"))
    return onnx("Add", total, branch)
