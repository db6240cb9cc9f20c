"""The table of converters. A converter's signature is the whole declaration of its op.

- A parameter annotated `Node` is an operand, and one annotated `None` is not supported.
- Any other positional parameter is a value that must be known at compile time. It may come from
  an operand or, as in older opsets, from the attribute of the same name.
- A keyword-only parameter is an attribute, and a `Literal` lists the values that are supported.
- `opset`, `outputs` and `captures` are noted by the importer, and `node` is the node itself.
  An op's own attribute of such a name is `own_opset`, and so on.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from onnx import defs

from mlx_kiln.errors import ModelError, UnsupportedError
from mlx_kiln.frontends.onnx.tensors import dtype_of
from mlx_kiln.ir import Array, Builder, DType, Node
from mlx_kiln.ir.dialect import MAX_FOLDED, ValuesNeededError
from mlx_kiln.ir.graph import result_node
from mlx_kiln.ir.sequences import is_sequence
from mlx_kiln.ir.table import DIALECT_OPS
from mlx_kiln.ir.types import TypeMismatchError, require

Ints = tuple[int, ...]
Floats = tuple[float, ...]
Results = Node | Sequence[Node]
Function = TypeVar("Function", bound=Callable[..., Results])

MICROSOFT = "com.microsoft"
OWN_DOMAIN = "kiln"
"""For what a PyTorch module does and ONNX cannot say."""
NOTED = ("opset", "outputs", "captures")


@dataclass(frozen=True)
class Signature:
    """What the importer checks a node against."""

    attributes: Mapping[str, Any]
    """The annotation of each."""
    required: frozenset[str]
    known: tuple[str, ...] | None
    """The inputs that must be known at compile time; `None` if a function body decides."""


SIGNATURES: dict[str, Callable[[int], Signature]] = {}
"""By dialect name, and then by opset."""


def dialect_name(domain: str, op_type: str) -> str:
    return f"{'onnx' if domain in ('', 'ai.onnx') else domain}.{op_type}"


def converter(*op_types: str, domain: str = "", **bound: Any) -> Callable[[Function], Function]:
    """Declare the conversion of some ops. `bound` fixes keywords that tell similar ops apart."""

    def declare(function: Function) -> Function:
        for op_type in op_types:
            name = dialect_name(domain, op_type)
            DIALECT_OPS[name] = partial(_convert, function, bound)
            SIGNATURES[name] = lambda _: _signature(function, frozenset(bound))
        return function

    return declare


def later(function: Function) -> Function:
    """Declare a step that a converter leaves for when its operands are ready. No file names one."""
    DIALECT_OPS[f"later.{function.__name__.lstrip('_')}"] = partial(_convert, function, {})
    return function


def defer(
    b: Builder, step: Callable[..., Results], *operands: Node, outputs: int = 1, **attrs: Any
) -> list[Node]:
    """The results of a step declared with `later`. They have no types yet."""
    name = f"later.{step.__name__.lstrip('_')}"
    node = Node(name, operands, {**attrs, "outputs": outputs}, sources=b.sources)
    return [result_node(node, index) for index in range(outputs)]


def checked_attribute(name: str, value: Any, annotation: Any) -> Any:
    """The value as the converter takes it."""
    if get_origin(annotation) is tuple and isinstance(value, tuple):
        return tuple(checked_attribute(name, item, get_args(annotation)[0]) for item in value)
    if annotation is bool or get_origin(annotation) is Literal:
        if value not in (get_args(annotation) or (0, 1)):
            raise UnsupportedError(f"{name}={value!r}")
        return value
    if annotation is DType and isinstance(value, int):
        return dtype_of(value) if value else None  # zero is ONNX's "undefined"
    if get_origin(annotation) is None and isinstance(value, annotation):
        return value
    raise ModelError(f"attribute {name!r} has the wrong type")


class _Parameter(NamedTuple):
    """An `inspect.Parameter` whose fields are quick to read, as they are for every node."""

    name: str
    kind: object
    annotation: Any
    default: Any


_EMPTY, _KEYWORD = inspect.Parameter.empty, inspect.Parameter.KEYWORD_ONLY
_SINGLE, _VARIADIC = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.VAR_POSITIONAL


@cache
def _parameters(function: Callable[..., Results]) -> list[_Parameter]:
    """All but the builder, with evaluated annotations from which `| None` is dropped."""
    hints = get_type_hints(function)

    def optional(item: inspect.Parameter) -> bool:
        return NoneType in get_args(hints[item.name])

    def without_none(hint: Any) -> Any:
        if get_origin(hint) not in (Union, UnionType):
            return hint
        return next(option for option in get_args(hint) if option is not NoneType)

    parameters = list(inspect.signature(function).parameters.values())[1:]
    return [
        _Parameter(
            item.name,
            item.kind,
            without_none(hints[item.name]),
            None if item.default is _EMPTY and optional(item) else item.default,
        )
        for item in parameters
    ]


@cache
def _signature(function: Callable[..., Results], bound: frozenset[str]) -> Signature:
    attributes = [
        item
        for item in _parameters(function)
        if item.annotation not in (Node, Array, NoneType) and item.name not in (*NOTED, *bound)
    ]
    required = (x.name for x in attributes if x.kind is _KEYWORD and x.default is _EMPTY)
    known = (
        item.name
        for item in _parameters(function)
        if item.kind is _SINGLE and item.annotation not in (Node, NoneType)
    )
    return Signature({x.name: x.annotation for x in attributes}, frozenset(required), tuple(known))


@cache
def _kind(type_name: str) -> str:
    return next((kind for kind in ("seq", "bool", "int") if kind in type_name), "float")


@cache
def _allowed_kinds(op: str) -> list[set[str]]:
    """For each input of a standard op. Widths are not checked: exporters outrun the standard."""
    op_type = op.removeprefix("onnx.")
    inputs = defs.get_schema(op_type).inputs if defs.has(op_type) else []
    return [{_kind(name) for name in item.types if "string" not in name} for item in inputs]


def check_kinds(node: Node, operands: Sequence[Node]) -> None:
    """Refuse a float for an integer, a sequence for a tensor, and so on."""
    if node.op.startswith("later."):
        return
    allowed = _allowed_kinds(node.op)
    for index, operand in enumerate(operands[: len(operands) - node.attrs.get("captures", 0)]):
        if is_sequence(operand) and not (allowed and "seq" in allowed[: index + 1][-1]):
            raise ValueError(f"its input {index} cannot be a sequence")
        for type_ in operand.types[:1] if index < len(allowed) else ():
            if type_.size and _kind(type_.dtype.numpy_name) not in allowed[index]:
                raise ValueError(f"its input {index} cannot be {type_}")


def _convert(
    function: Callable[..., Results],
    bound: Mapping[str, Any],
    builder: Builder,
    node: Node,
    operands: Sequence[Node],
) -> Sequence[Node]:
    check_kinds(node, operands)
    given = {**node.attrs, **bound, "node": node}
    remaining = [None if operand.op == "absent" else operand for operand in operands]
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    needed: list[Node] = []
    for item in _parameters(function):
        if item.kind is _KEYWORD:
            if item.name in given:
                keywords[item.name] = given[item.name]
        elif item.kind is _VARIADIC:
            require(None not in remaining, "an input is missing")
            arguments += remaining
            remaining = []
        elif (operand := remaining.pop(0) if remaining else None) is None:
            arguments.append(given.get(item.name, item.default))
            require(arguments[-1] is not _EMPTY, f"its input {item.name!r} is missing")
        elif item.annotation is Node:
            arguments.append(operand)
        elif item.annotation is NoneType:
            raise UnsupportedError(f"the input {item.name!r}")
        elif operand.is_constant:
            arguments.append(_contents(operand, item))
        else:
            needed.append(operand)
    if any(remaining):
        raise UnsupportedError(f"more than {len(operands) - len(remaining)} inputs")
    if needed:
        raise ValuesNeededError(*needed)
    results = function(builder, *arguments, **keywords)
    results = [results] if isinstance(results, Node) else results
    if len(results) < node.attrs["outputs"]:
        raise UnsupportedError(f"more than {len(results)} output(s)")
    return results[: node.attrs["outputs"]]


def _contents(operand: Node, parameter: _Parameter) -> Any:
    wanted = parameter.annotation
    fits = operand.size <= MAX_FOLDED and (wanted not in (int, Ints) or not operand.dtype.is_float)
    if not fits or (wanted not in (Array, Ints, Floats) and operand.size != 1):
        raise TypeMismatchError(f"{operand.type} cannot be its {parameter.name!r}")
    array = operand.constant.numpy()
    if wanted in (Ints, Floats):
        return tuple(map(int if wanted == Ints else float, array.ravel().tolist()))
    return array if wanted == Array else wanted(array.item())
