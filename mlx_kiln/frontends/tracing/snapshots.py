"""What a container held at one moment, to compare with what it holds now, or to put back."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence, Sized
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
    path: str = ""

    @property
    def has_changed(self) -> bool:
        has_keys = isinstance(self.container, dict)
        if has_keys and not _is_same((*self.container,), (*self.items,)):
            return True
        return not _is_same((*self.live,), (*self.items.values(),))

    def changes(self) -> Iterator[tuple[str, Any, Any]]:
        """The path, the old value and the new one, for each item that has been replaced."""
        container = self.container
        now = container if isinstance(container, dict) else dict(enumerate(self.live))
        for key in (x for x in self.items if x in now and not _is_same(now[x], self.items[x])):
            yield f"{self.path}.{key}".lstrip("."), self.items[key], now[key]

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
        dicts = [each for each in snapshots if isinstance(each.container, dict)]
        sized = [each for each in snapshots if isinstance(each.container, Sized)]
        self._snapshots, self._sized = snapshots, [each.container for each in sized]
        self._lengths = [len(each.items) for each in sized]
        self._live = [*(each.live for each in snapshots), *(each.container for each in dicts)]
        self._held = [value for each in snapshots for value in each.items.values()]
        self._held += [key for each in dicts for key in each.items]

    def __call__(self) -> bool:
        now = list(chain.from_iterable(self._live))
        is_identical = (
            len(now) == len(self._held)
            and all(map(operator.is_, now, self._held))
            and list(map(len, self._sized)) == self._lengths
        )
        return is_identical or not any(each.has_changed for each in self._snapshots)
