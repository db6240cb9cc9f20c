"""One call of a live model, and its trace."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, takewhile
from typing import Any

from mlx_kiln.errors import InputError
from mlx_kiln.frontends.tracing.forms import Form, put_together, spelling, taken_apart
from mlx_kiln.ir import Graph, TensorType

RESULT = "output"
"""What the names of a trace's outputs start with."""


@dataclass(frozen=True)
class Call:
    """Arguments, by their parameters' names, with the arrays taken out."""

    forms: Mapping[str, Form]
    positional: int
    """How many of them, from the first, are passed by position."""
    arrays: Mapping[str, Any]

    @property
    def key(self) -> Hashable:
        types = tuple((x.shape, x.dtype) for x in self.arrays.values())
        return tuple(self.forms.items()), types

    @property
    def spelling(self) -> dict[str, str]:
        return {name: spelling(form) for name, form in self.forms.items()}

    def arguments(self, arrays: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the named arguments, around other arrays."""
        remaining = iter(arrays)
        given = [(name, put_together(form, remaining)) for name, form in self.forms.items()]
        return [value for _, value in given[: self.positional]], dict(given[self.positional :])


@dataclass(frozen=True)
class Parameters:
    """How a model takes its arguments."""

    positional: tuple[str, ...]
    static: frozenset[str]
    """Those whose arrays are read while tracing, and so are part of the trace."""

    @staticmethod
    def of(function: Callable[..., Any], static: Collection[str | int]) -> Parameters:
        found: Collection[inspect.Parameter] = ()
        is_open = True
        with suppress(ValueError, TypeError):  # a built-in function has no signature
            found = inspect.signature(function).parameters.values()
            is_open = any(x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in found)
        positional = tuple(x.name for x in found if x.kind < x.VAR_POSITIONAL)
        names = [_name_at(positional, x) if isinstance(x, int) else x for x in static]
        known = [x.name for x in found]
        if not is_open and (unknown := [name for name in names if name not in known]):
            raise InputError(f"static: there is no argument {unknown[0]!r}, only {known}")
        return Parameters(positional, frozenset(names))

    def name_at(self, position: int) -> str:
        return _name_at(self.positional, position)

    def are_in(self, given: Mapping[Any, Any], inputs: Collection[str]) -> bool:
        """Whether a dict holds arguments or inputs by name, and is not the first argument."""
        return not given or self.name_at(0) in given or all(name in inputs for name in given)

    def by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        given = {self.name_at(position): value for position, value in enumerate(positional)}
        if twice := given.keys() & named.keys():
            raise InputError(f"the argument {twice.pop()!r} is given twice")
        return given | dict(named)

    def call(self, given: Mapping[str, Any], is_array: Callable[[Any], bool]) -> Call:
        """The same, whether the first arguments were given by position or by name."""
        leading = list(takewhile(given.__contains__, map(self.name_at, count())))
        arrays: dict[str, Any] = {}
        forms = {
            name: taken_apart(
                given[name], name, arrays, _never if name in self.static else is_array
            )
            for name in (*leading, *(name for name in given if name not in leading))
        }
        return Call(forms, len(leading), arrays)


def _name_at(names: Sequence[str], position: int) -> str:
    return names[position] if 0 <= position < len(names) else f"arg{position}"


def _never(value: Any) -> bool:
    return False


@dataclass(frozen=True)
class Trace:
    """A graph whose inputs are a call's arrays, and then MLX's random state if it `draws`."""

    graph: Graph
    arguments: Mapping[str, str]
    """The call's `spelling`."""
    results: Form
    assigned: tuple[int, ...] = ()
    """The inputs that the model assigns to. Their new values are the graph's last outputs."""
    draws: bool = False

    def with_graph(self, graph: Graph) -> Trace:
        return replace(self, graph=graph)

    @cached_property
    def input_types(self) -> dict[str, TensorType]:
        """Of the arrays that a call gives."""
        return {x.attrs["name"]: x.type for x in self.graph.inputs[: -1 if self.draws else None]}

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.graph.output_names[: -len(self.assigned) or None]


@dataclass(frozen=True)
class Traces:
    """All that is saved of a live model."""

    parameters: Parameters
    traces: tuple[Trace, ...]
