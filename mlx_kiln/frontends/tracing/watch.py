"""Finds all that a live model holds, and notices when any of it is replaced."""

from __future__ import annotations

import dis
import itertools
import sys
from collections import deque
from collections.abc import Iterable
from functools import partial
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from mlx_kiln.frontends.tracing.forms import PLAIN
from mlx_kiln.frontends.tracing.snapshots import Attribute, Snapshot, Unchanged, Variable

_REACH = 4
"""How many globals and plain objects may lie between one module and the next."""
_LARGEST_DICT, _LONGEST_LIST = 256, 4096
"""A container of more values, none of them a tensor or a module, is taken for a vocabulary."""
_LIBRARIES = {"mlx", "mlx_kiln", "numpy", "torch", *sys.stdlib_module_names}
"""Their globals and classes hold nothing of a model's."""
_UNNAMED = ("_modules", "_parameters", "_buffers")
"""PyTorch's own containers, which are no part of a weight's name."""


class Compiling:
    """A compiled model. To the model that holds it, it is its adapters and any `original`."""

    _runner: Any


class Place(NamedTuple):
    """Where a tensor is held."""

    container: Any
    key: Any
    tensor: Any


class Watch:
    """The containers that can be reached from some roots, with what they held at one moment."""

    def __init__(self, roots: Iterable[tuple[str, Any]], tensor: type, module: type) -> None:
        self.places: dict[str, Place] = {}
        """By the tensor's name, which is its path from a root."""
        self.modules: dict[int, str] = {}
        """Each module's path, by its `id`."""
        self._tensor, self._module = tensor, module
        self._snapshots: list[Snapshot] = []
        self._seen: dict[int, Any] = {}
        self._read: set[tuple[int, Any]] = set()
        for name, root in roots:
            self._visit(root, name, _REACH, is_state=not isinstance(root, FunctionType))
        self._settle(self._snapshots)

    def _settle(self, snapshots: list[Snapshot]) -> None:
        self._snapshots = snapshots
        self._is_unchanged = Unchanged(snapshots)

    @property
    def is_current(self) -> bool:
        return self._is_unchanged()

    def changes(self) -> list[tuple[str, Any, Any]]:
        """The path, the old value and the new one, for each part of its state that was replaced."""
        return [change for each in self._snapshots if each.is_state for change in each.changes()]

    def meet(self, frame: FrameType, first: Any) -> None:
        """During a trace: follow what some code is about to read, with `first` as its `self`."""
        code, scope = frame.f_code, frame.f_globals
        if self._is_unread(type(first), code) and not is_a_library(scope.get("__name__")):
            for variable in _globals_read(code, scope):
                for value in variable:
                    self._enter_shared(variable, value, code, "", _REACH)
            self._enter_namespace(type(first), code, "", _REACH)
        if code.co_name == "__init__":
            self._seen[id(first)] = first  # it is made afresh by each call
        elif isinstance(first, self._module) and id(first) not in self._seen:
            self._visit(first, type(first).__name__, _REACH, is_state=True)

    def _is_unread(self, owner: Any, key: Any) -> bool:
        is_unread = (id(owner), key) not in self._read
        self._read.add((id(owner), key))
        return is_unread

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

    def _gains_a_tensor(self, snapshot: Snapshot) -> bool:
        old = set(map(id, snapshot.items.values()))
        new = [value for value in snapshot.live if id(value) not in old]
        return bool(Watch([("", new)], self._tensor, self._module).places)

    def _visit(self, value: Any, path: str, reach: int, is_state: bool) -> None:
        if isinstance(value, Compiling):
            if self._is_unread(value, "_adapters"):
                adapters = Attribute(value._runner, "adapters")
                self._snapshots.append(
                    Snapshot(adapters, adapters, {"": value._runner.adapters}, False)
                )
            value = getattr(value, "original", None)
        if isinstance(value, (*PLAIN, type, ModuleType)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, self._module):
            self.modules[id(value)], reach, is_state = path, _REACH, True
        visit = partial(self._visit, path=path, reach=reach, is_state=is_state)
        enter = partial(self._enter, path=path, is_state=is_state)
        if isinstance(value, dict):
            enter(value, value.values(), dict(value), reach=reach)
        elif isinstance(value, list | tuple | deque | set):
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
        for slot in _slots(value) if reach else ():
            for held in slot:
                enter(slot, slot, {slot.name: held}, reach=reach - 1)

    def _enter_scope(self, function: FunctionType, path: str, reach: int) -> None:
        code, scope = function.__code__, function.__globals__
        cells = map(Variable, function.__closure__ or (), code.co_freevars)
        for variable in (*cells, *_globals_read(code, scope)):
            for value in variable:
                self._enter_namespace(value, code, f"{path}.{variable.name}", reach)
                is_foreign = getattr(value, "__globals__", scope) is not scope
                if (is_cell := variable.scope is not scope) or not is_foreign:
                    inner = reach if is_cell else reach - 1
                    self._enter(variable, variable, {variable.name: value}, path, inner, False)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._visit(defaults, path, reach - 1, is_state=False)

    def _enter_shared(
        self, variable: Variable | Attribute, value: Any, code: CodeType, path: str, reach: int
    ) -> None:
        """Each costs a warm call time, so those that hold code are not themselves followed."""
        owner = variable.scope if isinstance(variable, Variable) else variable.owner
        if isinstance(value, type | ModuleType):
            self._enter_namespace(value, code, f"{path}.{variable.name}", reach - 1)
        elif self._is_unread(owner, variable.name) and not _is_code(value):
            self._enter(variable, variable, {variable.name: value}, path, reach - 1, False)

    def _enter_namespace(self, space: Any, code: CodeType, path: str, reach: int) -> None:
        """The attributes of a class or of a Python module that some code names."""
        if not (isinstance(space, type | ModuleType) and reach > 0):
            return
        for owner in space.__mro__ if isinstance(space, type) else (space,):
            if not is_a_library(owner.__module__ if isinstance(owner, type) else owner.__name__):
                for name in (x for x in code.co_names if x in vars(owner) and x[:2] != "__"):
                    variable = Attribute(owner, name)
                    self._enter_shared(variable, vars(owner)[name], code, path, reach)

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
        most = _LARGEST_DICT if isinstance(container, dict) else _LONGEST_LIST
        if len(items) > most and not any(isinstance(x, kinds) for x in items.values()):
            return
        if not isinstance(container, tuple):
            self._snapshots.append(Snapshot(container, live, items, is_state, path))
        for key, value in items.items():
            name = path if key in _UNNAMED else f"{path}.{key}".lstrip(".")
            if isinstance(value, self._tensor):
                while name in self.places:
                    name += "'"
                self.places[name] = Place(container, key, value)
            else:
                self._visit(value, name, reach, is_state)


def is_a_library(name: Any) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def _is_code(value: Any) -> bool:
    """A function, a property or the like."""
    return hasattr(type(value), "__get__") and not isinstance(value, Compiling)


def _slots(value: Any) -> list[Attribute]:
    kinds = (x for x in type(value).__mro__ if "__slots__" in vars(x))
    members = (pair for x in kinds if not is_a_library(x.__module__) for pair in vars(x).items())
    return [Attribute(value, name) for name, x in members if isinstance(x, MemberDescriptorType)]


def _globals_read(code: CodeType, scope: dict[str, Any]) -> list[Variable]:
    return [Variable(scope, name) for name in _global_names(code)]


def _global_names(code: CodeType) -> list[str]:
    names = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return list(dict.fromkeys(itertools.chain(names, *map(_global_names, inner))))
