"""A graph's weights by name: the source's own, and PyTorch's where an exporter renamed them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mlx_kiln.ir import Array, Constant, Graph, Node, TensorType
from mlx_kiln.ir.graph import constant_node, constants_of
from mlx_kiln.ir.substitution import Substitution

_PRODUCTS = ("onnx.MatMul", "onnx.Gemm", "mlx.Matmul", "mlx.AddMM")
_GROUP_NORM = ("onnx.Add", "onnx.Mul", "onnx.Reshape", "onnx.InstanceNormalization")
"""As it is exported, from its last node back."""


@dataclass(frozen=True)
class Weight:
    """What one name stands for."""

    constant: Constant
    type: TensorType
    """As its values are given."""
    is_transposed: bool = False
    """Whether they are stored the other way round."""
    readers: tuple[Node, ...] = ()
    """The nodes that it is for, if an exporter has let others share it because theirs was equal."""

    def stored(self, values: Array) -> Array:
        in_order = np.ascontiguousarray(values.T) if self.is_transposed else values
        return in_order.reshape(self.constant.type.shape)


def own_weights(graphs: Iterable[Graph]) -> dict[str, Weight]:
    constants = (x for graph in graphs for x in constants_of(graph))
    return {x.name: Weight(x, x.type) for x in constants if x.name}


def torch_weights(graph: Graph) -> dict[str, Weight]:
    """Those that PyTorch knows by other names. A name that fits two weights is left out."""
    found: dict[str, dict[Node, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for reader in graph.nodes:
        for name, operand in _torch_names(graph, reader):
            found[name][operand].append(reader)
    own, weights = own_weights([graph]), {}
    for name, by_operand in found.items():
        (operand, readers), *others = by_operand.items()
        if others or name in own:
            continue
        is_transposed, shape = is_by_inputs(readers[0], operand), operand.shape
        shape = shape[::-1] if is_transposed else shape
        shape = (operand.size,) if readers[0].op in _GROUP_NORM else shape
        is_shared = len(graph.users[operand]) > len(readers)
        type_ = TensorType(operand.dtype, shape)
        weights[name] = Weight(operand.constant, type_, is_transposed, (*readers,) * is_shared)
    return weights


def _torch_names(graph: Graph, reader: Node) -> Iterator[tuple[str, Node]]:
    """A renamed convolution's weight is not among them, since a batch norm is folded into it."""
    weights = [x for x in reader.inputs if x.is_constant and x.constant.name and x.dtype.is_float]
    if not (weights and reader.sources and reader.op.startswith("onnx.")):
        return
    if reader.op == "onnx.Identity":
        if name := graph.notes.torch_names.get(reader.sources[0]):
            yield name, weights[0]
        return
    roles: Mapping[int, str] = {}
    if reader.op == "onnx.LayerNormalization" or reader.op == "onnx.Gemm":
        roles = {1: "weight", 2: "bias"}
    elif reader.op == "onnx.MatMul" and reader.inputs[1] in weights and reader.inputs[1].rank == 2:
        roles = {1: "weight"}
    elif _ends_a_group_norm(reader):
        roles = {1: "bias" if reader.op == "onnx.Add" else "weight"}
    if path := module_of(graph, reader):
        for index, operand in enumerate(reader.inputs):
            if index in roles and operand in weights:
                yield f"{path}.{roles[index]}", operand


def _ends_a_group_norm(node: Node) -> bool:
    for op in _GROUP_NORM[node.op == "onnx.Mul" :]:
        if node.op != op:
            return False
        node = node.inputs[0]
    return True


def module_of(graph: Graph, node: Node) -> str:
    """The older exporter calls a node "/mlp/mlp.0/Gemm", for the module `mlp.0`."""
    if path := graph.notes.torch_names.get(node.sources[0]):
        return path
    scopes = pairwise(node.sources[0].strip("/").split("/"))
    return ".".join(outer for outer, inner in scopes if not inner.startswith(f"{outer}."))


def is_by_inputs(reader: Node, weight: Node) -> bool:
    """Whether a layer stores its weight as [inputs, outputs], unlike PyTorch's and MLX's."""
    is_factor = reader.op in _PRODUCTS and reader.inputs[1] is weight
    return is_factor and not reader.attrs.get("transB")


def with_weights(graph: Graph, new: Mapping[Weight, Constant]) -> Graph:
    """A weight that was shared gets a name of its own."""
    apart = {(x, weight.constant): value for weight, value in new.items() for x in weight.readers}

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        own = (x.is_constant and apart.get((node, x.constant)) for x in node.inputs)
        pairs = zip(own, operands, strict=True)
        return replace(node, inputs=tuple(constant_node(x) if x else old for x, old in pairs))

    if apart:
        graph = replace(graph.mapped(rebuild), notes=graph.notes)
    whole = {(x.constant.name, x.constant.type): value for x, value in new.items() if not x.readers}
    same = {x: whole[x.name, x.type] for x in constants_of(graph) if (x.name, x.type) in whole}
    return Substitution(same).graph(graph)


def name_for(weight: Weight, name: str) -> str:
    """What the constant that replaces a weight is called."""
    return f"{weight.constant.name} for {name}" if weight.readers else weight.constant.name
