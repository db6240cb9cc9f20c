"""Finds all that a live model holds, and notices when any of it is replaced."""

from __future__ import annotations

import dis
import itertools
import operator
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from mlx_kiln.frontends.tracing.forms import PLAIN

_REACH = 4
"""How many globals and plain objects may lie between one module and the next."""
_LARGEST_TABLE = 256
"""A container of more values, none of them a tensor or a module, is taken for a vocabulary."""
_UNNAMED = ("_modules", "_parameters", "_buffers")
"""PyTorch's own containers, which are no part of a weight's name."""


class Compiling:
    """A compiled model. To the model that holds it, it is its `original`."""

    @property
    @abstractmethod
    def original(self) -> Any: ...


@dataclass(frozen=True)
class _Variable:
    """A function's global, or a cell of its closure, as a container of one value."""

    scope: dict[str, Any] | CellType
    name: str

    def __iter__(self) -> Iterator[Any]:
        with suppress(KeyError, ValueError):  # it is unbound
            scope = self.scope
            yield scope.cell_contents if isinstance(scope, CellType) else scope[self.name]

    def __setitem__(self, _: str, value: Any) -> None:
        if isinstance(self.scope, CellType):
            self.scope.cell_contents = value
        else:
            self.scope[self.name] = value


class Place(NamedTuple):
    """Where a tensor is held."""

    container: Any
    key: Any
    tensor: Any


class _Snapshot(NamedTuple):
    container: Any
    live: Iterable[Any]
    items: dict[Any, Any]
    is_state: bool
    """Whether it belongs to a module, and not only to some function's scope."""

    @property
    def has_changed(self) -> bool:
        now = list(self.live)
        return len(now) != len(self.items) or not all(map(_is_same, now, self.items.values()))

    def restore(self) -> None:
        if isinstance(self.container, list):
            self.container[:] = self.items.values()
            return
        if isinstance(self.container, dict):
            self.container.clear()
        for key, value in self.items.items():
            self.container[key] = value


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and repr(a) == repr(b))


class Watch:
    """The containers that can be reached from some roots, with what they held at one moment."""

    def __init__(self, roots: Iterable[tuple[str, Any]], tensor: type, module: type) -> None:
        self.places: dict[str, Place] = {}
        """By the tensor's name, which is its path from a root."""
        self.modules: dict[int, str] = {}
        """Each module's path, by its `id`."""
        self._tensor, self._module = tensor, module
        self._snapshots: list[_Snapshot] = []
        self._seen: dict[int, Any] = {}
        for name, root in roots:
            self._visit(root, name, _REACH, is_state=not isinstance(root, FunctionType))
        self._settle(self._snapshots)

    def _settle(self, snapshots: list[_Snapshot]) -> None:
        self._snapshots = snapshots
        self._live = [each.live for each in snapshots]
        self._values = [value for each in snapshots for value in each.items.values()]

    @property
    def is_current(self) -> bool:
        """It runs for every call, so the usual case makes no call of Python code."""
        now = list(itertools.chain.from_iterable(self._live))
        is_identical = len(now) == len(self._values) and all(map(operator.is_, now, self._values))
        return is_identical or not any(each.has_changed for each in self._snapshots)

    def undo_changes(self) -> bool:
        """After a trace: put the model's state back, and say whether it had changed.

        A change that only a function's scope shows, and that stores no tensor, is a side effect
        such as a log. It stays, as it does under `mx.compile`, and is not watched from here on.
        """
        changed = [each for each in self._snapshots if each.has_changed]
        undone = [x for x in changed if x.is_state or self._gains_a_tensor(x)]
        for each in undone:
            each.restore()
        effects = {id(each) for each in changed} - {id(each) for each in undone}
        self._settle([each for each in self._snapshots if id(each) not in effects])
        return bool(undone)

    def _gains_a_tensor(self, snapshot: _Snapshot) -> bool:
        old = set(map(id, snapshot.items.values()))
        new = [value for value in snapshot.live if id(value) not in old]
        return bool(Watch([("", new)], self._tensor, self._module).places)

    def _visit(self, value: Any, path: str, reach: int, is_state: bool) -> None:
        if isinstance(value, Compiling):
            value = value.original
        if isinstance(value, (*PLAIN, type, ModuleType)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, self._module):
            self.modules[id(value)], reach, is_state = path, _REACH, True
        visit = partial(self._visit, path=path, reach=reach, is_state=is_state)
        enter = partial(self._enter, path=path, is_state=is_state)
        if isinstance(value, dict):
            enter(value, value.values(), dict(value), reach=reach)
        elif isinstance(value, list | tuple):
            enter(value, value, dict(enumerate(value)), reach=reach)
        if isinstance(value, MethodType):
            visit(value.__self__)
            visit(value.__func__)
        elif isinstance(value, partial):
            for part in (value.func, value.args, value.keywords):
                visit(part)
        elif isinstance(value, FunctionType) and reach:
            self._enter_scope(value, path, reach)
        elif isinstance(attributes := getattr(value, "__dict__", None), dict) and reach:
            inner = reach if isinstance(value, self._module) else reach - 1
            enter(attributes, attributes.values(), dict(attributes), reach=inner)

    def _enter_scope(self, function: FunctionType, path: str, reach: int) -> None:
        code, scope = function.__code__, function.__globals__
        cells = map(_Variable, function.__closure__ or (), code.co_freevars)
        for variable in (*cells, *(_Variable(scope, name) for name in _globals_read(code))):
            for value in variable:
                is_foreign = getattr(value, "__globals__", scope) is not scope
                if (is_cell := variable.scope is not scope) or not is_foreign:
                    inner = reach if is_cell else reach - 1
                    self._enter(variable, variable, {variable.name: value}, path, inner, False)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._visit(defaults, path, reach - 1, is_state=False)

    def _enter(
        self,
        container: Any,
        live: Iterable[Any],
        items: dict[Any, Any],
        path: str,
        reach: int,
        is_state: bool,
    ) -> None:
        kinds = (self._tensor, self._module)
        if len(items) > _LARGEST_TABLE and not any(isinstance(x, kinds) for x in items.values()):
            return
        if not isinstance(container, tuple):
            self._snapshots.append(_Snapshot(container, live, items, is_state))
        for key, value in items.items():
            name = path if key in _UNNAMED else f"{path}.{key}".removeprefix(".")
            if isinstance(value, self._tensor):
                while name in self.places:
                    name += "'"
                self.places[name] = Place(container, key, value)
            else:
                self._visit(value, name, reach, is_state)


def _globals_read(code: CodeType) -> list[str]:
    names = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return list(dict.fromkeys(itertools.chain(names, *map(_globals_read, inner))))
