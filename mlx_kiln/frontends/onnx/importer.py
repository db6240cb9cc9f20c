"""Turns ONNX's protocol buffers into a graph of dialect nodes, and checks them on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs

from mlx_kiln.errors import ModelError, UnsupportedError
from mlx_kiln.frontends.onnx.notes import notes_of
from mlx_kiln.frontends.onnx.registry import NOTED, SIGNATURES, checked_attribute, dialect_name
from mlx_kiln.frontends.onnx.structure import (
    NAMES_SHOWN,
    captures_of,
    check_nesting,
    check_size,
    function_table,
    reads_of,
    running_order,
    weight_names,
)
from mlx_kiln.frontends.onnx.tensors import NIBBLES, TensorReader, type_of
from mlx_kiln.ir import Array, Constant, Graph, Node
from mlx_kiln.ir.graph import constant_node, input_node, result_node

OLDEST_OPSET, _NEWEST_OPSET = 7, defs.onnx_opset_version()

ABSENT = Node("absent")


def import_model(
    model: onnx.ModelProto, contents: Mapping[int, Array], folder: Path | None
) -> Graph:
    """`contents` has the `raw_data` that initializers have been stripped of, by their index."""
    if not model.graph.output:
        raise ModelError("the model has no outputs: it is empty, truncated or not an ONNX model")
    check_size(model)
    importer = _Importer(TensorReader(folder), model.functions)
    graph = importer.model(model.graph, _Frame(_opsets(model.opset_import)), contents)
    importer.report()
    return replace(graph, notes=notes_of(model.graph))


def import_call(
    function: FunctionProto, call: NodeProto, operands: Sequence[Node], sources: tuple[str, ...]
) -> list[Node]:
    """The results of a function's body, all of whose nodes stand for `sources`."""
    importer = _Importer(TensorReader(None), ())
    results = importer.call(function, call.attribute, operands, _Frame({}, sources=sources))
    importer.report()
    return results


@dataclass(frozen=True)
class _Frame:
    """What the nodes of one graph or function body have in common."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    prefix: str = ""
    sources: tuple[str, ...] = ()
    depth: int = 0

    def nested(self, name: str, **changes: Any) -> _Frame:
        check_nesting(self.depth + 1)
        return replace(self, prefix=f"{name}/", depth=self.depth + 1, **changes)

    def resolved(self, attributes: Iterable[AttributeProto]) -> dict[str, AttributeProto]:
        """The attributes, with those that refer to the enclosing function's filled in."""
        return {
            _text(item.name): self.arguments[item.ref_attr_name] if item.ref_attr_name else item
            for item in attributes
            if not item.ref_attr_name or item.ref_attr_name in self.arguments
        }


class _Importer:
    def __init__(self, tensors: TensorReader, functions: Iterable[FunctionProto]) -> None:
        self._tensors = tensors
        self._functions = function_table(functions)
        self._unsupported: dict[str, list[str]] = defaultdict(list)
        self._widened: set[Constant] = set()

    def report(self) -> None:
        lines = []
        for problem, names in self._unsupported.items():
            more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
            lines.append(f"\n  {problem}: {', '.join(map(repr, names[:NAMES_SHOWN]))}{more}")
        if lines:
            raise UnsupportedError(
                f"the model uses what mlx-kiln does not support:{''.join(lines)}"
            )

    @contextmanager
    def _noting(self, subject: str, name: str) -> Iterator[None]:
        """Carry on past anything unsupported, so that one error can list it all."""
        try:
            yield
        except UnsupportedError as error:
            self._unsupported[f"{subject} with {error}"].append(name)

    def model(self, proto: GraphProto, frame: _Frame, contents: Mapping[int, Array]) -> Graph:
        weights = set(weight_names(proto))
        inputs: dict[str, Node] = {}
        for value in proto.input:
            if value.name not in weights:
                _define(inputs, value.name, ABSENT)
                with self._noting("input", value.name):
                    inputs[value.name] = input_node(_text(value.name), type_of(value))
        for value in proto.output:
            if value.type.WhichOneof("value") and not (
                value.type.HasField("tensor_type") and value.type.tensor_type.elem_type == 0
            ):
                with self._noting("output", value.name):
                    type_of(value)
        outputs = self._graph(proto, dict(inputs), frame, contents)
        names = tuple(_text(value.name) for value in proto.output)
        return Graph(tuple(inputs.values()), outputs, names)

    def call(
        self,
        function: FunctionProto,
        attributes: Iterable[AttributeProto],
        operands: Sequence[Node],
        frame: _Frame,
        name: str = "",
    ) -> list[Node]:
        if len(operands) > len(function.input):
            raise ModelError(f"function {function.name!r} is given too many inputs")
        scope = dict.fromkeys(function.input, ABSENT) | dict(
            zip(function.input, operands, strict=False)
        )
        arguments = {item.name: item for item in function.attribute_proto}
        arguments |= frame.resolved(attributes)
        opsets = {**frame.opsets, **_opsets(function.opset_import)}
        self._nodes(function.node, scope, frame.nested(name, opsets=opsets, arguments=arguments))
        return [scope.get(output, ABSENT) for output in function.output]

    def _graph(
        self,
        proto: GraphProto,
        scope: dict[str, Node],
        frame: _Frame,
        contents: Mapping[int, Array] | None = None,
    ) -> tuple[Node, ...]:
        for index, tensor in enumerate(proto.initializer):
            scope[tensor.name] = ABSENT
            with self._noting("initializer", tensor.name):
                weight = self._constant(tensor, tensor.name, (contents or {}).get(index))
                scope[tensor.name] = constant_node(weight)
        for sparse in proto.sparse_initializer:
            name = _text(sparse.values.name)
            scope[name] = ABSENT
            with self._noting("initializer", name):
                scope[name] = constant_node(self._tensors.read_sparse(sparse, name))
        self._nodes(proto.node, scope, frame)
        for value in proto.output:
            if value.name not in scope:
                raise ModelError(f"nothing defines the output {value.name!r}")
        return tuple(scope[value.name] for value in proto.output)

    def _constant(
        self, tensor: onnx.TensorProto, name: str, content: Array | None = None
    ) -> Constant:
        constant = self._tensors.read(tensor, _text(name), content)
        if tensor.data_type in NIBBLES:
            self._widened.add(constant)
        return constant

    def _nodes(self, protos: Sequence[NodeProto], scope: dict[str, Node], frame: _Frame) -> None:
        names = [
            frame.prefix + (_text(proto.name) or f"{proto.op_type}_{index}")
            for index, proto in enumerate(protos)
        ]
        protos, reads = list(protos), list(map(reads_of, protos))
        for index in running_order(protos, reads, names):
            proto, name = protos[index], names[index]
            for value in reads[index]:
                if value not in scope:
                    raise ModelError(f"node {name!r} reads {value!r}, which nothing defines")
            results = self._node(proto, name, scope, frame)
            outputs = _trimmed(proto.output)
            if len(results) < len(outputs):
                raise ModelError(f"node {name!r} has too many outputs")
            for value, result in zip(outputs, results, strict=False):
                if value:
                    _define(scope, value, result)

    def _node(
        self, proto: NodeProto, name: str, scope: dict[str, Node], frame: _Frame
    ) -> list[Node]:
        operands = [scope[value] if value else ABSENT for value in _trimmed(proto.input)]
        op = dialect_name(proto.domain, proto.op_type)
        function = self._functions.get((proto.domain, proto.op_type, proto.overload))
        if function is not None:
            return self.call(function, proto.attribute, operands, frame, name)

        count = max(len(_trimmed(proto.output)), 1)
        captures = captures_of(proto)
        attrs: dict[str, Any] = {}
        label = op.removeprefix("onnx.")
        if op not in SIGNATURES:
            self._unsupported[f"operator {label!r}"].append(name)
        for key, attribute in frame.resolved(proto.attribute).items():
            with self._noting(label, name):
                attrs[key] = None
                attrs[key] = self._attribute(attribute, proto, name, captures, frame)
        if op in SIGNATURES:
            with self._noting(label, name):
                opset = _opset(proto, name, frame)
                attrs = {**self._checked(op, opset, attrs, name), "opset": opset, "outputs": count}
        if op == "onnx.Constant" and attrs.get("value"):
            if attrs["value"] in self._widened:
                self._unsupported["Constant with a 4-bit value"].append(name)
            return [constant_node(attrs["value"])]
        operands += [scope[value] for value in captures]
        if captures:
            attrs["captures"] = len(captures)
        if proto.op_type not in ("DequantizeLinear", "GatherBlockQuantized") and any(
            operand.is_constant and operand.constant in self._widened for operand in operands
        ):
            self._unsupported[f"{label} with a 4-bit input"].append(name)
        node = Node(op, tuple(operands), attrs, sources=frame.sources or (name,))
        return [result_node(node, index) for index in range(count)]

    def _checked(self, op: str, opset: int, attrs: dict[str, Any], name: str) -> dict[str, Any]:
        signature, label = SIGNATURES[op](opset), op.removeprefix("onnx.")
        renamed = {key: f"own_{key}" for key in NOTED if f"own_{key}" in signature.attributes}
        attrs = {renamed.get(key, key): value for key, value in attrs.items()}
        if missing := signature.required - attrs.keys():
            lacked = min(missing).removeprefix("own_")
            raise ModelError(f"node {name!r} ({label}) lacks the attribute {lacked!r}")
        checked = {}
        for key, value in attrs.items():
            with self._noting(label, name):
                if key not in signature.attributes or not _is_standard(op, opset, key):
                    raise UnsupportedError(f"attribute {key!r}")
                try:
                    if value is not None:
                        checked[key] = checked_attribute(key, value, signature.attributes[key])
                except ModelError as error:
                    raise ModelError(f"node {name!r} ({label}): {error}") from error
        return {key: value for key, value in checked.items() if value is not None}

    def _attribute(
        self, item: AttributeProto, owner: NodeProto, name: str, captures: list[str], frame: _Frame
    ) -> Any:
        match item.type:
            case AttributeProto.INT | AttributeProto.FLOAT:
                return item.i if item.type == AttributeProto.INT else item.f
            case AttributeProto.INTS | AttributeProto.FLOATS:
                return tuple(item.ints if item.type == AttributeProto.INTS else item.floats)
            case AttributeProto.STRING:
                return item.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="replace") for text in item.strings)
            case AttributeProto.TENSOR:
                constant = self._constant(item.t, next(iter(owner.output), ""))
                # Only initializers are weights, and so have names.
                return constant if constant in self._widened else Constant.of(constant.numpy())
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.read_sparse(item.sparse_tensor, name)
            case AttributeProto.GRAPH:
                # Whatever the body reads from outside follows its own inputs.
                scope: dict[str, Node] = {}
                parameters = [*(value.name for value in item.g.input), *captures]
                inputs = [Node("input", attrs={"name": f"in{i}"}) for i in range(len(parameters))]
                own = {value for node in item.g.node for value in node.output}
                for value, parameter in zip(parameters, inputs, strict=True):
                    if value not in own:
                        scope.setdefault(value, parameter)
                return Graph(tuple(inputs), self._graph(item.g, scope, frame.nested(name)))
        raise UnsupportedError(f"an attribute of the kind of {item.name!r}")


def _text(name: str | bytes) -> str:
    if isinstance(name, bytes):  # what protobuf gives for a string that is not UTF-8
        raise ModelError(f"the name {name!r} is not valid text")
    return name


def _define(scope: dict[str, Node], name: str, value: Node) -> None:
    if name in scope:
        raise ModelError(f"the value {name!r} is defined twice")
    scope[name] = value


def _trimmed(names: Sequence[str]) -> list[str]:
    kept = list(names[:])  # iterating over a repeated field is far slower
    while kept and not kept[-1]:
        kept.pop()
    return kept


@cache
def _is_standard(op: str, opset: int, attribute: str) -> bool:
    """False if the standard has the op, but not with this attribute in this opset."""
    op_type = op.removeprefix("onnx.")
    return not defs.has(op_type, opset) or attribute in defs.get_schema(op_type, opset).attributes


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {dialect_name(item.domain, ""): item.version for item in imports}


def _opset(proto: NodeProto, name: str, frame: _Frame) -> int:
    """The opset in force, if the node's op has a meaning there that the converters know."""
    domain = dialect_name(proto.domain, "")
    if domain != "onnx.":
        return frame.opsets.get(domain, 1)  # ONNX Runtime's optimisers do not declare their domain
    if (opset := frame.opsets.get(domain)) is None:
        raise ModelError(f"the model names no opset, so node {name!r} has no meaning")
    if opset > _NEWEST_OPSET:
        raise UnsupportedError(f"opset {opset} (the installed onnx knows {_NEWEST_OPSET})")
    if opset < OLDEST_OPSET and not (
        defs.has(proto.op_type, OLDEST_OPSET)
        and defs.get_schema(proto.op_type, OLDEST_OPSET).since_version <= opset
    ):
        raise UnsupportedError(f"opset {opset} (the oldest supported is {OLDEST_OPSET})")
    return opset
