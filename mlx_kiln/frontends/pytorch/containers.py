"""Copies nested containers around other values, and tells what a call has changed in them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from enum import Enum
from types import ModuleType
from typing import Any

import torch

Convert = Callable[[Any], Any]


def is_plain_object(value: Any) -> bool:
    """Whether it is data with attributes, such as a cache or a dataclass."""
    is_special = callable(value) or isinstance(value, torch.Tensor | ModuleType | Enum)
    return hasattr(value, "__dict__") and not is_special


def entries(container: Any) -> dict[Any, Any]:
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    return dict(container if isinstance(container, dict) else vars(container))


def refill(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
        return
    holder = container if isinstance(container, dict) else vars(container)
    for key in holder.keys() - items.keys():
        del holder[key]
    for key, value in items.items():
        if key not in holder or holder[key] is not value:
            holder[key] = value


class Copier:
    """Copies lists, tuples, dicts and the objects that `opens` accepts, and converts all else.

    Unless it copies `always`, a container in which nothing is converted stays the same object.
    """

    def __init__(
        self, convert: Convert, opens: Callable[[Any], bool], *, always: bool = False
    ) -> None:
        self._convert, self._opens, self._always = convert, opens, always
        self._made: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._made:
            self._made[id(value)] = value, value  # what a cycle leads back to
            is_open = isinstance(value, list | tuple | dict) or self._opens(value)
            self._made[id(value)] = value, self._copied(value) if is_open else self._convert(value)
        return self._made[id(value)][1]

    def take_as(self, value: Any, result: Any) -> None:
        self._made[id(value)] = value, result

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        """Each value that was copied or converted, with the result."""
        return ((old, new) for old, new in self._made.values() if old is not new)

    def _copied(self, container: Any) -> Any:
        old = entries(container)
        new = {key: self(value) for key, value in old.items()}
        is_immutable = isinstance(container, tuple)
        if all(new[key] is old[key] for key in old) and (is_immutable or not self._always):
            return container
        kind = type(container)
        if is_immutable:
            return getattr(kind, "_make", kind)(list(new.values()))
        # Some modules refuse to be copied, as they do to be pickled.
        twin = (
            object.__new__(kind) if isinstance(container, torch.nn.Module) else copy.copy(container)
        )
        refill(twin, new)
        return twin
