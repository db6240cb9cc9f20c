"""Finds the arrays that an MLX module or function holds. Missing one costs only speed."""

from __future__ import annotations

import gc
import inspect
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain, compress, repeat
from types import CellType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from types import SimpleNamespace as Namespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.optimizers import Optimizer

_LIBRARIES = {"mlx", "mlx_kiln", "numpy", "torch", *sys.stdlib_module_names}
"""Their globals, classes and objects hold nothing of a model's."""
_CONTAINERS = (dict, list, tuple, deque)
_HOLDERS = (*_CONTAINERS, Optimizer, CellType, GeneratorType, MethodType, Namespace, partial)
_KEYS = (str, int)
_LONGEST, _MOST_OBJECTS = 2**12, 2**16
"""A longer container is taken for a vocabulary or a data set, and a larger walk is cut short."""
_REACH = 6
"""How many plain objects may lie between one module and the next. A function counts as two."""


def is_a_library(name: Any) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def _may_hold_data(kind: type) -> bool:
    is_code = issubclass(kind, type | ModuleType)
    return issubclass(kind, _HOLDERS) or not (is_code or is_a_library(kind.__module__))


_holds_data: Callable[[type], bool] = lru_cache(2**10)(_may_hold_data)


class Walk:
    """The arrays that some objects lead to, nearest first, once for each holder. No code runs."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.arrays: list[mx.array] = []
        self._opened: list[Any] = []
        self._met: list[Any] = []
        seen: set[int] = set()
        # It runs on every call, so the loops are left to C. What is not tracked holds no array.
        level = list(filter(gc.is_tracked, roots))
        while level and len(seen) < _MOST_OBJECTS:
            self._met += level
            kinds = list(map(type, level))
            self.arrays += compress(level, map(operator.is_, kinds, repeat(mx.array)))
            holders = compress(level, map(_holds_data, kinds))
            new = {key: x for x in holders if (key := id(x)) not in seen}
            seen.update(new)
            short = [x for x in new.values() if type(x) not in _CONTAINERS or len(x) <= _LONGEST]
            self._opened += short
            level = list(filter(gc.is_tracked, gc.get_referents(*short)))

    def still_holds(self, roots: Iterable[Any]) -> bool:
        """Whether a walk from these would meet the very same objects. It takes far less time."""
        met = list(filter(gc.is_tracked, chain(roots, gc.get_referents(*self._opened))))
        return len(met) == len(self._met) and all(map(operator.is_, met, self._met))


def arrays_within(roots: Iterable[Any]) -> list[mx.array]:
    return Walk(roots).arrays


def locals_above(outermost: FrameType | None) -> Iterator[Any]:
    """The variables of the functions that are running inside a frame."""
    frame: FrameType | None = sys._getframe()
    while frame and frame is not outermost:
        code = frame.f_code
        if code.co_flags & inspect.CO_OPTIMIZED and not is_a_library(
            frame.f_globals.get("__name__")
        ):
            variables = frame.f_locals
            yield from list(variables.values())
            # Before Python 3.13 this is a copy, and the frame keeps it, with all that it holds.
            if type(variables) is dict and "locals" not in code.co_names:
                variables.clear()
        frame = frame.f_back


class Place(NamedTuple):
    """Where an array is held."""

    array: mx.array
    put: Callable[[mx.array], None]
    module: Module | None
    """The nearest module on the way to it."""


class Holdings:
    """The arrays and modules that some objects lead to, each under its path."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.places: dict[str, Place] = {}
        self.modules: dict[str, Module] = {}
        self.variables: list[Callable[[], Any]] = []
        """Readers of the closures, globals and class attributes, which `arrays_within` skips."""
        self._seen: dict[int, Any] = {}
        for path, root in roots.items():
            self.enter(root, path)
        # What only methods name has no path, but may be state.
        kinds = filter(_holds_data, dict.fromkeys(map(type, self._seen.values())))
        for kind in dict.fromkeys(base for each in kinds for base in each.__mro__):
            if not is_a_library(kind.__module__):
                self._enter_scope(kind, vars(kind), None, _REACH)

    def enter(self, root: Any, path: str) -> None:
        self._visit(root, path, _REACH, None)

    def _visit(self, value: Any, path: str | None, reach: int, module: Module | None) -> None:
        kind = type(value)
        if reach < 0 or id(value) in self._seen:
            return
        if "__wrapped__" in (attributes := _attributes(value)):
            self._seen[id(value)] = value
            self._enter_scope(value, ["__wrapped__"], path, reach)
        if kind is FunctionType:
            self._seen[id(value)] = value
            self._enter_function(value, path, reach - 2)
        elif kind is MethodType:
            self._visit(value.__self__, path, reach, module)
            self._visit(value.__func__, None, reach, module)
        elif kind is partial:
            for part in (value.func, value.keywords, value.args):
                self._visit(part, path, reach, module)
        elif _holds_data(kind):
            self._seen[id(value)] = value
            if issubclass(kind, Module):
                module, reach = value, _REACH
                self.modules |= {} if path is None else {path: value}
            if issubclass(kind, _CONTAINERS) and len(value) <= _LONGEST:
                put = operator.setitem if kind is not tuple else _overwrite
                items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
                for key, x in _tracked(items):
                    self._enter(x, partial(put, value, key), _joined(path, key), reach, module)
            for key, x in _tracked(attributes.items()):
                self._enter(x, partial(setattr, value, key), _joined(path, key), reach - 1, module)

    def _enter(self, value: Any, put: Any, path: str | None, reach: int, module: Any) -> None:
        if type(value) is not mx.array:
            self._visit(value, path, reach, module)
        elif path is not None:
            self.places.setdefault(path, Place(value, put, module))

    def _enter_function(self, function: FunctionType, path: str | None, reach: int) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.variables.append(partial(_itself, cell))
            for value in gc.get_referents(cell):  # none, if the variable has no value yet
                put = partial(setattr, cell, "cell_contents")
                self._enter(value, put, _joined(path, name), reach, None)
        if not is_a_library(function.__globals__.get("__name__")):
            self._enter_scope(function.__globals__, code.co_names, path, reach)
        for name in ("__defaults__", "__kwdefaults__"):
            self.variables.append(partial(getattr, function, name))
            self._visit(getattr(function, name), path, reach, None)

    def _enter_scope(self, owner: Any, names: Iterable[str], path: str | None, reach: int) -> None:
        """Of globals, a Python module, a class or a wrapper: the variables with these names."""
        scope = owner if type(owner) is dict else vars(owner)
        for name in [x for x in names if x in scope and reach >= 0]:
            value, inner = scope[name], path if name == "__wrapped__" else _joined(path, name)
            if issubclass(type(value), type | ModuleType):
                if not is_a_library(getattr(value, "__module__", value.__name__)):
                    self._enter_scope(value, names, inner, reach - 2)
                continue
            if type(value) is mx.array or value is None or _holds_data(type(value)):
                self.variables.append(partial(scope.get, name))
            put = partial(operator.setitem if scope is owner else setattr, owner, name)
            self._enter(value, put, inner, reach, None)


class Original:
    """The module, method or function that was compiled, and where its arrays have been found."""

    def __init__(self, code: Any) -> None:
        self.code = code
        self.opaque_modules: set[str] = set()
        """The paths of the modules whose own code makes primitives that cannot be imported."""
        self._variables: list[Callable[[], Any]] = []
        self._adopted = WeakValueDictionary[str, Module]()

    def roots(self) -> list[Any]:
        """What `arrays_within` needs, to find the arrays of the last `holdings`."""
        return [self.code, *self._adopted.values(), *(read() for read in self._variables)]

    def holdings(self, arguments: Mapping[str, Any] | None = None) -> Holdings:
        """With the modules among a call's arguments."""
        own = Holdings({"": self.code, **self._adopted})
        self._variables = own.variables.copy()
        for path, module in Holdings(arguments or {}).modules.items():
            own.enter(module, path)
        return own

    def adopt(self, module: Module) -> str:
        """Take in a module that a call has used, though nothing led to it. Returns its path."""
        path = type(module).__name__
        while path in self._adopted:
            path += "'"
        self._adopted[path] = module
        return path


def _itself(value: Any) -> Any:
    return value


def _tracked(items: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """What the collector does not track, such as a number or a tuple of them, holds no array."""
    return [(key, x) for key, x in list(items) if gc.is_tracked(x)]


def _joined(path: str | None, key: Any) -> str | None:
    name = key if isinstance(key, _KEYS) else type(key).__name__  # whose text may be code
    return None if path is None else f"{path}.{name}".lstrip(".")


def _overwrite(values: tuple[Any, ...], index: int, array: mx.array) -> None:
    values[index][()] = array


def _attributes(value: Any) -> dict[str, Any]:
    """An object's own attributes, in its dict and its slots, without running its code."""
    found: dict[str, Any] = {}
    kind: Any = type(value)
    for name in _stores_of(kind):
        try:
            held = object.__getattribute__(value, name)
        except AttributeError:
            continue
        found |= held if name == "__dict__" else {name: held}
    return {name: x for name, x in found.items() if name[:2] != "__" or name == "__wrapped__"}


@lru_cache(2**10)
def _stores_of(kind: type) -> tuple[str, ...]:
    if issubclass(kind, type | ModuleType) or kind in (*_CONTAINERS, set):
        return ()
    return ("__dict__", *getattr(kind, "__slots__", ()))
