"""Checks a parsed module against the format, and turns it into a graph."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lark import Token

from mlx_kiln.errors import ModelError
from mlx_kiln.frontends.lattice.schema import SCHEMAS, OpSchema, kind_and_dtype
from mlx_kiln.frontends.lattice.scope import Scope, Sparse, Tensor, Weight, agree
from mlx_kiln.frontends.lattice.syntax import Operation, Region, Signature, Type, error_at
from mlx_kiln.frontends.lattice.weights import WEIGHT_FILE, WeightFile
from mlx_kiln.ir import Graph, Node, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.types import require

DIGEST = "1380f1e819fc0eb1af587202ecec3c14ec2c981d249333c5061f0263f82072ad"

_FIXED = {"ir_version": 2, "schema_digest": DIGEST, "weight_file": WEIGHT_FILE}
_ROLES = {
    "input": ("tensor", "sparse_coords", "sparse_features", "sparse_active"),
    "output": ("tensor", "sparse_tensor"),
}

Value = Tensor | Sparse | Weight


@contextmanager
def _blaming(place: Token, subject: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise error_at(place, f"{subject}: {error}") from error


def import_module(operations: list[Operation], weights: WeightFile) -> Graph:
    if [operation.name for operation in operations] != ["builtin.module"]:
        raise ModelError("the text must hold exactly one module")
    module = operations[0]
    with _blaming(module.place, "the module"):
        for key, wanted in _FIXED.items():
            found = _module_attribute(module, key)
            require(isinstance(found, int | str), f"lattice.{key} must be {wanted!r}")
            require(found == wanted, f"lattice.{key} is {found!r}, but only {wanted!r} is read")
        functions = _body(module).operations
        names = [(function.name, function.attrs.get("sym_name")) for function in functions]
        require(names == [("func.func", "forward")], "it must hold just one function, @forward")
        body, signature = _body(functions[0]), functions[0].attrs.get("function_type")
        if not isinstance(signature, Signature):
            raise ValueError("@forward has no function_type")
        require(signature.operands == [t for _, t in body.arguments], "@forward's arguments differ")
        inputs = _names(module, "input", len(signature.operands))
        outputs = _names(module, "output", len(signature.results))
        ends = body.operations and body.operations[-1].name == "func.return"
        require(ends and outputs, "@forward must end by returning a value")

    importer = _Importer(Scope(weights))
    parameters = tuple(map(importer.parameter, inputs, body.arguments))
    for operation in body.operations[:-1]:
        with _blaming(operation.place, operation.name):
            importer.operation(operation)
    with _blaming(body.operations[-1].place, "return"):
        results = importer.results(body.operations[-1], signature.results, outputs)
    for dispute, nodes in importer.scope.disputes.items():
        warnings.warn(
            f"{', '.join(map(repr, nodes))}: torch-lattice's {dispute}. "
            "mlx-kiln follows mlx-lattice's runtime, so results may differ from those in training",
            stacklevel=2,
        )
    return Graph(parameters, tuple(results.values()), tuple(results))


def _module_attribute(module: Operation, key: str) -> Any:
    require(f"lattice.{key}" in module.attrs, f"the attribute lattice.{key} is missing")
    return module.attrs[f"lattice.{key}"]


def _body(operation: Operation) -> Region:
    require(len(operation.regions) == 1, f"{operation.name} must have one region")
    return operation.regions[0]


def _names(module: Operation, side: str, count: int) -> list[str]:
    names, roles = (_module_attribute(module, f"{side}_{part}") for part in ("names", "roles"))
    for part, items in (("names", names), ("roles", roles)):
        are_strings = isinstance(items, list) and all(isinstance(item, str) for item in items)
        require(
            are_strings and len(items) == count, f"lattice.{side}_{part} must be {count} strings"
        )
    require(all(names) and len(set(names)) == count, f"an {side} name is empty or repeated")
    require(
        set(roles) <= set(_ROLES[side]), f"an {side}'s role is one of {', '.join(_ROLES[side])}"
    )
    return list(names)


def _require_type(value: Value, declared: Type, subject: str) -> None:
    kind, dtype = kind_and_dtype(declared)
    if isinstance(value, Weight):
        actual = f"{value.family} weight of {value.node.dtype}"
        fits = actual == f"{kind} of {dtype}"
    elif isinstance(value, Sparse):
        actual = f"sparse tensor of {value.features.type.dtype}"
        fits = (kind, dtype) == ("sparse", value.features.type.dtype)
    else:
        actual = f"tensor of {value.type}"
        same_shape = isinstance(declared, TensorType) and agree(declared.shape, value.type.shape)
        fits = same_shape and dtype is value.type.dtype
    require(fits, f"{subject} is declared as {declared}, but is a {actual}")


def _attributes(operation: Operation, schema: OpSchema) -> dict[str, Any]:
    missing = [key for key in schema.attributes if key not in operation.attrs]
    require(not missing, f"it lacks the attribute {', '.join(missing)}")
    values = {}
    for key, value in operation.attrs.items():
        place = key if isinstance(key, Token) else operation.place
        if key not in schema.attributes:
            raise error_at(place, f"{operation.name} has no attribute {str(key)!r}")
        try:
            values[str(key)] = schema.attributes[key](value)
        except ValueError as error:
            raise error_at(place, f"{operation.name}: {key} must be {error}") from error
    return values


class _Importer:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._values: dict[str, Sequence[Value]] = {}

    def parameter(self, name: str, argument: tuple[Token, Type]) -> Node:
        token, type_ = argument
        if not isinstance(type_, TensorType):
            raise error_at(token, f"an input must be a tensor, not {type_}")
        node = input_node(name, type_)
        self._define(token, [Tensor(node, type_)])
        return node

    def operation(self, operation: Operation) -> None:
        require(operation.name in SCHEMAS and not operation.regions, "there is no such op")
        schema, declared = SCHEMAS[operation.name], operation.signature.results
        operands = self._operands(operation)
        kinds = [kind_and_dtype(type_)[0] for type_ in operation.signature.operands]
        full = [kind.removesuffix("?") for kind in schema.operands]
        least = [kind for kind in schema.operands if not kind.endswith("?")]
        problem = f"it takes ({', '.join(schema.operands)}), not ({', '.join(kinds)})"
        require(kinds in (full, least), problem)
        named = sum(count for _, count in operation.results)
        require(0 < named == len(declared), f"it names {named} results, of {len(declared)} types")

        self.scope.name = operation.results[0][0][1:]
        self.scope.dtype = kind_and_dtype(declared[0])[1]
        made = schema.function(self.scope, *operands, **_attributes(operation, schema))
        results = list(made) if isinstance(made, tuple) else [made]
        require(len(results) == named, f"it has {len(results)} results, not {named}")
        for value, type_ in zip(results, declared, strict=True):
            _require_type(value, type_, "a result")
        for token, count in operation.results:
            self._define(token, results[:count])
            del results[:count]

    def results(self, give: Operation, declared: list[Type], names: list[str]) -> dict[str, Node]:
        values = self._operands(give)
        require(len(values) == len(declared), f"@forward declares {len(declared)} results")
        outputs: list[tuple[str, Node]] = []
        for name, value, type_ in zip(names, values, declared, strict=True):
            _require_type(value, type_, f"the output {name!r}")
            if isinstance(value, Weight):
                raise ValueError("a weight cannot be an output")
            if isinstance(value, Tensor):
                outputs.append((name, value.node))
            else:
                outputs.append((f"{name}.coords", value.sites.cells))
                outputs.append((f"{name}.features", value.features.node))
                outputs.append((f"{name}.active", value.sites.active))
        require(len(dict(outputs)) == len(outputs), "two outputs have the same name")
        (name, first), *others = outputs
        if self.scope.checks:
            self.scope.name = name
            first = self.scope.emit("after", first, *self.scope.checks)
        return {name: first, **dict(others)}

    def _operands(self, operation: Operation) -> list[Value]:
        tokens, types = operation.operands, operation.signature.operands
        require(len(tokens) == len(types), f"it has {len(tokens)} operands, of {len(types)} types")
        values = []
        for token, type_ in zip(tokens, types, strict=True):
            name, _, index = token.partition("#")
            group = self._values.get(name, ())
            if int(index or 0) >= len(group):
                raise error_at(token, f"{token} is not defined")
            values.append(group[int(index or 0)])
            _require_type(values[-1], type_, token)
        return values

    def _define(self, token: Token, values: Sequence[Value]) -> None:
        if token in self._values:
            raise error_at(token, f"{token} is defined twice")
        self._values[token] = values
