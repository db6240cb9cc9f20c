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
from types import FunctionType
from typing import Any

import numpy as np

from mlx_kiln.ir import Constant, Graph, Node
from mlx_kiln.ir.constant import SMALL
from mlx_kiln.ir.graph import ancestors

_STAGES = ("mlx_kiln.ir.", "mlx_kiln.passes.", "mlx_kiln.codegen.")
_PLAIN = (str, int, float, bool, type(None))


class UnstorableError(Exception):
    """A value has no form as data."""


class Encoder:
    """Builds the table. The `given` objects are its first entries, which the reader supplies."""

    def __init__(self, given: Sequence[object], records: Sequence[type]) -> None:
        self.entries: list[Any] = []
        self._records, self._given = records, len(given)
        self._by_id = {id(x): number for number, x in enumerate(given)}
        self._by_value: dict[Hashable, int] = {}
        self._nodes = {x: number for number, x in enumerate(given) if isinstance(x, Node)}
        self._alive = list(given)  # so that no id is used twice

    def data(self, value: Any) -> Any:
        """Return a value as JSON: itself, a list for a tuple, or a reference to the table."""
        if type(value) in _PLAIN:
            return value
        if type(value) is tuple:
            return [x if type(x) is int else self.data(x) for x in value]
        return value.item() if isinstance(value, np.generic) else {"@": self.number(value)}

    def number(self, value: Any) -> int:
        """Return a value's place in the table, adding it if it is new."""
        if type(value) is Node:
            if value not in self._nodes:
                for x in ancestors([value], self._nodes):
                    self._nodes[x] = self._add(self._node(x))
            return self._nodes[value]
        if (number := self._by_id.get(id(value))) is None:
            number = self._by_id[id(value)] = self._add(self._entry(value))
            self._alive.append(value)
        return number

    def _add(self, entry: Any) -> int:
        self.entries.append(entry)
        return self._given + len(self.entries) - 1

    def _shared(self, value: Hashable) -> int:
        if (number := self._by_value.get(value)) is None:
            number = self._by_value[value] = self._add(["value", self.data(value)])
        return number

    def _node(self, x: Node) -> list[Any]:
        others = self.number(x.attrs), *map(self._shared, (x.types, x.sources, x.choice))
        return ["node", x.op, [self._nodes[y] for y in x.inputs], *others]

    def _entry(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is dict:
            return ["dict", self.data(tuple(value)), self.data(tuple(value.values()))]
        if kind is Graph:  # whose notes are a frontend's
            return ["record", "Graph", self.data((value.inputs, value.outputs, value.output_names))]
        if kind in self._records:
            if isinstance(value, enum.Enum):
                return ["member", kind.__name__, value.name]
            parts = (
                (getattr(value, x.name) for x in fields(value) if x.init)
                if is_dataclass(value)
                else value
            )
            return ["record", kind.__name__, self.data(tuple(parts))]
        if isinstance(value, Constant):
            return self._constant(value)
        if kind is partial and not value.keywords:
            return ["partial", self.data((value.func, *value.args))]
        if kind is FunctionType and _function(*(name := (value.__module__, value.__qualname__))):
            return ["function", *name]
        raise UnstorableError(kind)

    def _constant(self, value: Constant) -> list[Any]:
        if value.lineage:
            return ["derived", self.data((value.lineage.derive, *value.lineage.operands))]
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
                _, op, inputs, attrs, types, sources, choice = entry
                operands = tuple([made[x] for x in inputs])
                made.append(
                    Node(op, operands, made[attrs], made[types], made[sources], made[choice])
                )
            else:
                made.append(self._object(entry))

    def value(self, data: Any) -> Any:
        if type(data) is list:
            return tuple([x if type(x) is int else self.value(x) for x in data])
        return self._objects[data["@"]] if type(data) is dict else data

    def _object(self, entry: list[Any]) -> Any:
        match entry:
            case ["value", data]:
                return self.value(data)
            case ["dict", keys, values]:
                return dict(zip(self.value(keys), self.value(values), strict=True))
            case ["record", name, parts]:
                return self._records[name](*self.value(parts))
            case ["member", name, member]:
                return self._records[name][member]
            case ["partial", parts]:
                return partial(*self.value(parts))
            case ["derived", parts]:
                return partial(*self.value(parts))()
            case ["function", module, name] if function := _function(module, name):
                return function
            case ["table", data, name, content]:
                type_ = self.value(data)
                array = np.frombuffer(base64.b64decode(content), type_.dtype.numpy)
                return Constant.of(array.reshape(type_.shape), name)
        raise ValueError(f"unknown entry {entry[0]!r}")


def _function(module: str, name: str) -> Callable[..., Any] | None:
    """Return a function that one of the compiler's stages defines at the top of a module."""
    found = module.startswith(_STAGES) and getattr(importlib.import_module(module), name, None)
    return found if isinstance(found, FunctionType) and found.__module__ == module else None
