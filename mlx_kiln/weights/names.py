"""A graph's weights by name: the source's own, and PyTorch's where an exporter renamed them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir import Array, Constant, Graph, Node, TensorType
from mlx_kiln.ir.graph import constant_node, constants_of
from mlx_kiln.ir.notes import COMPUTED, UNPROVED, module_in
from mlx_kiln.ir.substitution import Substitution
from mlx_kiln.weights.layouts import takes_by_inputs

_GROUP_NORM = ("onnx.Add", "onnx.Mul", "onnx.Reshape", "onnx.InstanceNormalization")
"""As it is exported, from its last node back."""
_FOLDED = " (folded)"

Place = tuple[Node, int]
"""A node, and which of its operands."""


@dataclass(frozen=True)
class Weight:
    """What one name stands for."""

    constant: Constant
    type: TensorType
    """As its values are given."""
    is_transposed: bool = False
    """Whether they are stored the other way round."""
    places: tuple[Place, ...] = ()
    """The operands that it is for, if an exporter lets others share it because theirs was equal."""
    is_folded: bool = False
    """Whether the file holds something computed from the values that the name stands for."""
    unproved: tuple[str, ...] = ()
    """The nodes that read it, if the file does not show that it is not folded."""

    def stored(self, values: Array) -> Array:
        in_order = np.ascontiguousarray(values.T) if self.is_transposed else values
        return in_order.reshape(self.constant.type.shape)


def own_weights(graphs: Iterable[Graph]) -> dict[str, Weight]:
    """By the names that the source gives them. One with a norm folded into it says so."""
    return {
        x.name + _FOLDED * (x.name in graph.notes.folded): Weight(x, x.type)
        for graph in graphs
        for x in constants_of(graph)
        if x.name
    }


def weights_by_any_name(graph: Graph) -> dict[str, Weight]:
    return _torch_weights(graph) | own_weights([graph])


def check_not_folded(weight: Weight, name: str) -> None:
    if weight.is_folded:
        raise folded_error(name)


def folded_error(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name!r} cannot be changed, since the exporter folded a batch norm or other arithmetic "
        "into it. Export with do_constant_folding=False, or with dynamo=True and optimize=False, "
        "or compile the module"
    )


def _torch_weights(graph: Graph) -> dict[str, Weight]:
    """Those that PyTorch knows by other names. A name that fits two weights is left out."""
    found: dict[str, list[Place]] = defaultdict(list)
    for reader in (x for x in graph.nodes if x.op.startswith("onnx.") and x.sources):
        for index, name in _torch_names(graph, reader).items():
            if index < len(reader.inputs) and _is_float_weight(_copied(reader.inputs[index])):
                found[name].append((reader, index))
    own, weights = own_weights([graph]), {}
    real = {*own, *graph.notes.torch_names.values()}
    for name, places in list(found.items()):
        first = found.get(first_call(name), []) if name not in real else []
        if first and first is not places and _stored(first) == _stored(places):
            first += [x for x in places if x[0].sources[0] not in graph.notes.torch_names]
    for name, places in found.items():
        stored, *others = _stored(places)
        if others or name in own:
            continue
        reader, index = places[0]
        is_transposed = bool(takes_by_inputs(reader, index))
        shape = stored.shape[::-1] if is_transposed else stored.shape
        type_ = TensorType(stored.dtype, (stored.size,) if reader.op in _GROUP_NORM else shape)
        reads = {(x, i) for x in graph.users[stored] for i, y in enumerate(x.inputs) if y is stored}
        is_shared = reads != {*places}
        doubts = {x.sources[0]: graph.notes.doubtful.get(x.sources[0]) for x, _ in places}
        weights[name] = Weight(
            stored.constant,
            type_,
            is_transposed,
            (*places,) * is_shared,
            is_folded=COMPUTED in doubts.values() or stored.constant.name in graph.notes.folded,
            unproved=tuple(node for node, doubt in doubts.items() if doubt == UNPROVED),
        )
    folded = (x for x in constants_of(graph) if x.name in graph.notes.folded)
    return weights | {x.name: Weight(x, x.type, is_folded=True) for x in folded}


def first_call(path: str) -> str:
    """The older exporter calls a module `norm` the first time that it runs, and then `norm_1`."""
    return re.sub(r"_\d+(?=(\.weight|\.bias)?$)", "", path)


def _stored(places: Iterable[Place]) -> set[Node]:
    return {_copied(reader.inputs[index]) for reader, index in places}


def _copied(node: Node) -> Node:
    return node.inputs[0] if node.op == "onnx.Identity" else node


def _is_float_weight(node: Node) -> bool:
    return node.is_constant and bool(node.constant.name) and node.dtype.is_float


def _torch_names(graph: Graph, reader: Node) -> dict[int, str]:
    """By operand."""
    if reader.op == "onnx.Identity":
        name = graph.notes.torch_names.get(reader.sources[0])
        return {0: name} if name else {}
    roles = {}
    is_computed = graph.notes.doubtful.get(reader.sources[0]) == COMPUTED
    if reader.op in ("onnx.LayerNormalization", "onnx.Gemm") or (
        is_computed and "Conv" in reader.op
    ):
        roles = {1: "weight", 2: "bias"}
    elif reader.op == "onnx.MatMul" and _copied(reader.inputs[1]).types:
        roles = {1: "weight"} if _copied(reader.inputs[1]).rank == 2 else {}
    elif _ends_a_group_norm(reader):
        roles = {1: "bias" if reader.op == "onnx.Add" else "weight"}
    path = roles and module_of(graph, reader)
    return {index: f"{path}.{role}" for index, role in roles.items() if path}


def _ends_a_group_norm(node: Node) -> bool:
    for op in _GROUP_NORM[node.op == "onnx.Mul" :]:
        if node.op != op:
            return False
        node = node.inputs[0]
    return True


def module_of(graph: Graph, node: Node) -> str:
    return graph.notes.torch_names.get(node.sources[0]) or module_in(node.sources[0])


def with_weights(graph: Graph, new: Mapping[Weight, Constant]) -> Graph:
    """A weight that was shared gets a name of its own."""
    widest_first = sorted(new, key=lambda weight: -len(weight.places))
    apart = {place: constant_node(new[x]) for x in widest_first for place in x.places}

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        return replace(node, inputs=tuple(apart.get((node, i), x) for i, x in enumerate(operands)))

    if apart:
        graph = replace(graph.mapped(rebuild), notes=graph.notes)
    whole = {(x.constant.name, x.constant.type): value for x, value in new.items() if not x.places}
    same = {x: whole[x.name, x.type] for x in constants_of(graph) if (x.name, x.type) in whole}
    return Substitution(same).graph(graph)


def name_for(weight: Weight, name: str) -> str:
    """What the constant that replaces a weight is called."""
    return f"{weight.constant.name} for {name}" if weight.places else weight.constant.name
