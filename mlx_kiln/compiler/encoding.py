"""Turns graphs, programs and the recipes of their constants into plain JSON data, and back.

The data is a table in which each entry refers only to earlier ones. It can name a record type that
the caller lists, or a function of the compiler's stages, which touch no file. It holds no code.
"""

from __future__ import annotations

import base64
import enum
import importlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np

from mlx_kiln.ir import Constant, Node
from mlx_kiln.ir.constant import SMALL
from mlx_kiln.ir.graph import ancestors, constant_node

_STAGES = ("mlx_kiln.ir.", "mlx_kiln.passes.", "mlx_kiln.codegen.")
_PLAIN = {str, int, float, bool, type(None)}


class UnstorableError(Exception):
    """A value has no form as data."""


class Encoder:
    """Builds the table. The `given` objects are its first entries, which the reader supplies."""

    def __init__(self, given: Sequence[object], records: Sequence[type]) -> None:
        self.entries: list[Any] = []
        self._parts = {kind: attrgetter(*_part_names(kind)) for kind in records}
        self._objects = list(given)
        """By number. They are kept alive, so that no id is used twice."""
        self._by_id = {id(x): number for number, x in enumerate(given)}
        self._by_value: dict[Hashable, int] = {}
        self._nodes = {x: number for number, x in enumerate(given) if isinstance(x, Node)}

    def data(self, value: Any) -> Any:
        """Return a value as JSON: itself, a list for a tuple, or a reference to the table."""
        if (kind := type(value)) is tuple:
            is_flat = _PLAIN.issuperset(map(type, value))
            return value if is_flat else [x if type(x) in _PLAIN else self.data(x) for x in value]
        if kind is Node:
            return {"@": self._nodes.get(value) or self._node(value)}
        if kind in _PLAIN:
            return value
        return value.item() if isinstance(value, np.generic) else {"@": self._number(value)}

    def _number(self, value: Any) -> int:
        """Return a value's place in the table, adding it if it is new."""
        if (number := self._by_id.get(id(value))) is None:
            number = self._by_id[id(value)] = self._add(value, self._entry(value))
        return number

    def _shared(self, value: object, key: Hashable) -> int:
        """Return the place of a value, or of an earlier one with the same key."""
        if (number := self._by_value.get(key)) is None:
            number = self._by_value[key] = self._add(value, ["value", self.data(value)])
        return number

    def _add(self, value: object, entry: Any) -> int:
        self.entries.append(entry)
        self._objects.append(value)
        return len(self._objects) - 1

    def _node(self, root: Node) -> int:
        numbers, shared = self._nodes, self._shared
        for x in ancestors([root], numbers):
            if x.is_constant and not x.sources:
                entry = ["constant", self._number(x.constant)]
            else:
                # A repr tells 1 from 1.0, but a launch's holds all its text.
                key = id(x.attrs["launch"]) if x.op == "launch" else repr(x.attrs)
                others = shared(x.attrs, key), shared(x.types, x.types), shared(x.choice, x.choice)
                entry = ["node", x.op, [numbers[y] for y in x.inputs], x.sources, *others]
            numbers[x] = self._add(x, entry)
        return numbers[root]

    def _entry(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, enum.Enum) and kind in self._parts:
            return ["member", kind.__name__, value.name]
        if kind in self._parts:
            return ["record", kind.__name__, self.data(self._parts[kind](value))]
        if kind is dict:
            return ["dict", self.data(tuple(value)), self.data(tuple(value.values()))]
        if isinstance(value, Constant):
            return self._constant(value)
        if kind is FunctionType and _function(*(name := (value.__module__, value.__qualname__))):
            return ["function", *name]
        raise UnstorableError(kind)

    def _constant(self, value: Constant) -> list[Any]:
        if value.lineage and isinstance(derive := value.lineage.derive, partial):
            return ["derived", self.data((derive.func, *derive.args, *value.lineage.operands))]
        if not value.is_known or (value.name and value.type.size > SMALL):  # it may be a weight
            raise UnstorableError(value.name)
        content = base64.b64encode(value.numpy().tobytes()).decode()
        return ["table", self.data(value.type), value.name, content]


class Decoder:
    """Rebuilds a table's objects. Malformed data raises ValueError, TypeError or LookupError."""

    def __init__(
        self, entries: list[Any], given: Sequence[object], records: Sequence[type]
    ) -> None:
        self._records: dict[str, Any] = {kind.__name__: kind for kind in records}
        self._objects: list[Any] = list(given)
        made = self._objects
        for entry in entries:
            if entry[0] == "node":
                _, op, inputs, sources, attrs, types, choice = entry
                operands = tuple([made[x] for x in inputs])
                made.append(Node(op, operands, made[attrs], made[types], (*sources,), made[choice]))
            else:
                made.append(self._object(entry))

    def value(self, data: Any) -> Any:
        if type(data) is list:
            return tuple([x if type(x) in _PLAIN else self.value(x) for x in data])
        return self._objects[data["@"]] if type(data) is dict else data

    def _object(self, entry: list[Any]) -> Any:
        match entry:
            case ["constant", number]:
                return constant_node(self._objects[number])
            case ["value", data]:
                return self.value(data)
            case ["dict", keys, values]:
                return dict(zip(self.value(keys), self.value(values), strict=True))
            case ["record", name, parts]:
                return self._records[name](*self.value(parts))
            case ["member", name, member]:
                return self._records[name][member]
            case ["derived", parts]:
                return partial(*self.value(parts))()
            case ["function", module, name] if function := _function(module, name):
                return function
            case ["table", data, name, content]:
                type_ = self.value(data)
                array = np.frombuffer(base64.b64decode(content), type_.dtype.numpy)
                return Constant.of(array.reshape(type_.shape), name)
        raise ValueError(f"unknown entry {entry[0]!r}")


def _part_names(kind: Any) -> Sequence[str]:
    """Return the fields from which a record is made again. A graph's notes are a frontend's."""
    if not is_dataclass(kind):
        return getattr(kind, "_fields", ["name"])
    return [x.name for x in fields(kind) if x.init and x.name != "notes"]


def _function(module: str, name: str) -> Callable[..., Any] | None:
    """Return a function that one of the compiler's stages defines at the top of a module."""
    found = module.startswith(_STAGES) and getattr(importlib.import_module(module), name, None)
    return found if isinstance(found, FunctionType) and found.__module__ == module else None
