"""Ops that have no converter of their own, and expand into the bodies that `onnx.defs` supplies."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from onnx import FunctionProto, TypeProto, defs, helper

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.building.basics import widen
from mlx_kiln.frontends.onnx.importer import import_call
from mlx_kiln.frontends.onnx.registry import (
    NOTED,
    SIGNATURES,
    Floats,
    Ints,
    Signature,
    check_kinds,
    defer,
    dialect_name,
    later,
)
from mlx_kiln.frontends.onnx.tensors import ONNX_CODES
from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.table import DIALECT_OPS

_ANNOTATIONS = {"INT": int, "FLOAT": float, "STRING": str, "INTS": Ints, "FLOATS": Floats}
_IN_FLOAT32 = ("Celu", "NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
"""Their bodies overflow half precision on the way to a result that fits it."""


def register_standard_functions() -> None:
    schemas: Sequence[Any] = defs.get_all_schemas()
    for schema in schemas:
        name = dialect_name(schema.domain, schema.name)
        has_body = schema.has_function or schema.has_context_dependent_function
        if has_body and not schema.domain and name not in SIGNATURES:
            SIGNATURES[name] = partial(_signature, schema.name)
            DIALECT_OPS[name] = expand_body


def _schema(op_type: str, opset: int) -> Any:
    """Untyped, as onnx's stubs leave out all that concerns function bodies."""
    if not defs.has(op_type, opset):
        raise UnsupportedError(f"opset {opset}, which does not have it")
    return defs.get_schema(op_type, opset)


@cache
def _signature(op_type: str, opset: int) -> Signature:
    attributes = _schema(op_type, opset).attributes
    return Signature(
        {name: _ANNOTATIONS.get(item.type.name, Graph) for name, item in attributes.items()},
        frozenset(name for name, item in attributes.items() if item.required),
        known=None,
    )


def expand_body(b: Builder, node: Node, operands: Sequence[Node]) -> Sequence[Node]:
    """The standard's own definition of the node, as further dialect nodes."""
    check_kinds(node, operands)
    half = next((x.dtype for x in operands if x.types and x.dtype.is_half), None)
    if half is None or node.op.removeprefix("onnx.") not in _IN_FLOAT32:
        return _body_results(b, node, operands)
    results = _body_results(b, node, [widen(b, x) if x.types else x for x in operands])
    return [defer(b, _narrow, result, dtype=half)[0] for result in results]


@later
def _narrow(b: Builder, x: Node, *, dtype: DType) -> Node:
    return b.cast(x, dtype)


def _body_results(b: Builder, node: Node, operands: Sequence[Node]) -> Sequence[Node]:
    op_type, opset = node.op.removeprefix("onnx."), node.attrs["opset"]
    schema = _schema(op_type, opset)
    call = helper.make_node(
        op_type,
        [f"in{index}" if operand.types else "" for index, operand in enumerate(operands)],
        [f"out{index}" for index in range(node.attrs["outputs"])],
    )
    for name, item in schema.attributes.items():
        if name in node.attrs and name not in NOTED:
            value = node.attrs[name]
            plain = ONNX_CODES[value] if isinstance(value, DType) else value
            call.attribute.append(helper.make_attribute(name, plain, attr_type=item.type.value))
        elif item.default_value.name:
            call.attribute.append(item.default_value)

    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_function:
        body = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
    elif schema.has_context_dependent_function:
        types = [
            helper.make_tensor_type_proto(ONNX_CODES[x.dtype], x.shape) if x.types else TypeProto()
            for x in operands
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            call.SerializeToString(),
            [type_.SerializeToString() for type_ in types],
        )
    else:
        body = b""
    if not body:
        raise UnsupportedError(f"onnx has no definition of it for these inputs in opset {opset}")
    results = import_call(FunctionProto.FromString(body), call, operands, b.sources)
    return results[: node.attrs["outputs"]]
