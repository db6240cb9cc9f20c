"""Notes which module makes each array of a call, so that nodes can be named by their module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_kiln.frontends.mlx.outline import Outline, outline_of
from mlx_kiln.frontends.mlx.stand_ins import Listener, arrays_in, stand_in_for
from mlx_kiln.frontends.mlx.tape import Tape, frozen
from mlx_kiln.ir.graph import ancestors


class ModuleListener(Listener):
    """A listener that can also follow the calls of modules' methods."""

    def __init__(self) -> None:
        self.paths: dict[int, tuple[str, Module]] = {}
        """The modules that are followed, by id."""
        self.is_following = False
        self.used: set[int] = set()
        self.running = [""]
        self.handed: list[tuple[str, mx.array]] = []
        """Each array that has entered or left a method, with the path of its giver."""

    def follow(self, modules: Mapping[str, Module]) -> None:
        self.paths = {id(x): (path, x) for path, x in modules.items()} | self.paths
        self.is_following = True
        stand_in_for(Module, "__getattr__", _attribute_read)
        kinds = {kind for x in modules.values() for kind in type(x).__mro__ if kind is not Module}
        for kind in kinds:
            for name, value in list(vars(kind).items()):
                if type(value) is FunctionType and (name == "__call__" or name[:2] != "__"):
                    stand_in_for(kind, name, _method_called)

    def meet(self, module: Module) -> None:
        """A module that is not followed is in use."""

    def enter(self, path: str) -> None:
        """A method of the module at this path begins."""
        self.running.append(path)

    def hand_on(self, values: Sequence[Any], taker: str) -> None:
        self.handed += [(self.running[-1], frozen(x)) for x in data_in(values)]

    def owners(
        self, arrays: Sequence[mx.array], cuts: Sequence[mx.array], own: Outline
    ) -> dict[int, str]:
        """The module of each op in the arrays' outline: the first that hands on its result."""
        tape = Tape([*arrays, *(x for _, x in self.handed)], cuts)
        reads = {y: [x for x, *_ in r["inputs"]] for r in tape.primitives for y, *_ in r["outputs"]}
        paths = dict.fromkeys(tape.leaves, "")
        for (path, _), name in zip(self.handed, tape.outputs[len(arrays) :], strict=False):
            paths |= dict.fromkeys(list(ancestors([name], paths, reads.__getitem__)), path)
        del tape.outputs[len(arrays) :]
        twin = outline_of(tape, is_window=lambda index, _: index in own.windows)
        names = twin.names if twin.key == own.key else []
        return {index: paths.get(name, self.running[-1]) for index, name in enumerate(names)}


def _attribute_read(listener: Any, real: Callable[..., Any], module: Module, name: str) -> Any:
    if listener.is_following and id(module) not in listener.paths:
        listener.meet(module)
    listener.used.add(id(module))
    return real(module, name)


def _method_called(listener: Any, real: Callable[..., Any], *args: Any, **named: Any) -> Any:
    if not args or id(args[0]) not in listener.paths:
        return real(*args, **named)
    path, _ = listener.paths[id(args[0])]
    listener.used.add(id(args[0]))
    listener.hand_on((*args[1:], *named.values()), path)
    listener.enter(path)
    try:
        result = real(*args, **named)
        listener.hand_on((result,), listener.running[-2])
        return result
    finally:
        listener.running.pop()


def data_in(values: Sequence[Any]) -> list[mx.array]:
    """Return the arrays in a method's arguments or results, but for those of modules."""
    return [array for x in values if not isinstance(x, Module) for array in arrays_in(x)]
