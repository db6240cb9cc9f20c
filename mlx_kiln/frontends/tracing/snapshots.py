"""What a container held at one moment, to compare with what it holds now, or to put back."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from types import CellType
from typing import Any, NamedTuple

from mlx_kiln.frontends.tracing.forms import PLAIN


@dataclass(frozen=True)
class Variable:
    """A function's global, or a cell of its closure, as a container of one value."""

    scope: dict[str, Any] | CellType
    name: str

    def __iter__(self) -> Iterator[Any]:
        scope = self.scope
        try:  # every call runs this, and `suppress` would triple its time
            yield scope[self.name] if isinstance(scope, dict) else scope.cell_contents
        except (KeyError, ValueError):  # it is unbound
            return

    def __setitem__(self, _: str, value: Any) -> None:
        if isinstance(self.scope, CellType):
            self.scope.cell_contents = value
        else:
            self.scope[self.name] = value


@dataclass(frozen=True)
class Attribute:
    """A slot, or an attribute of a class or of a Python module, as a container of one value."""

    owner: Any
    name: str

    def __iter__(self) -> Iterator[Any]:
        with suppress(AttributeError):
            yield getattr(self.owner, self.name)

    def __setitem__(self, _: str, value: Any) -> None:
        setattr(self.owner, self.name, value)


class Snapshot(NamedTuple):
    container: Any
    live: Iterable[Any]
    items: dict[Any, Any]
    is_state: bool
    """Whether it belongs to a module, and not only to some function's scope."""

    @property
    def has_changed(self) -> bool:
        if isinstance(self.container, dict) and list(self.container) != list(self.items):
            return True
        now = list(self.live)
        return len(now) != len(self.items) or not all(map(_is_same, now, self.items.values()))

    @property
    def changed_numbers(self) -> list[Any]:
        """The keys under which a dict held a number or a flag, and holds another now."""
        now = self.container if isinstance(self.container, dict) else self.items
        numbers = ((key, x) for key, x in self.items.items() if isinstance(x, int | float))
        return [key for key, x in numbers if not _is_same(now.get(key, x), x)]

    def restore(self) -> None:
        if isinstance(container := self.container, list | deque | set):
            container.clear()
            fill = container.update if isinstance(container, set) else container.extend
            fill(self.items.values())
            return
        if isinstance(self.container, dict):
            self.container.clear()
        for key, value in self.items.items():
            self.container[key] = value


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and repr(a) == repr(b))


class Unchanged:
    """Whether no snapshot has changed. It is asked for every call, so it compares all at once."""

    def __init__(self, snapshots: Sequence[Snapshot]) -> None:
        self._snapshots, self._live = snapshots, [each.live for each in snapshots]
        self._values = [value for each in snapshots for value in each.items.values()]
        dicts = [each for each in snapshots if isinstance(each.container, dict)]
        self._dicts = [each.container for each in dicts]
        self._keys = [key for each in dicts for key in each.items]

    def __call__(self) -> bool:
        now = list(chain.from_iterable(self._live))
        is_identical = (
            len(now) == len(self._values)
            and all(map(operator.is_, now, self._values))
            and list(chain.from_iterable(self._dicts)) == self._keys
        )
        return is_identical or not any(each.has_changed for each in self._snapshots)
