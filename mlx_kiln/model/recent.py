"""Keeps the plans that were used last, for as long as they take little memory."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

from mlx_kiln.compiler.compiled import Compiled

BUDGET_BYTES = 2**29
_BYTES_A_CALL = 2**13
"""Of Python's objects, for a call and the nodes that it came from."""
_LEAST_BYTES = 2**19

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class Recent(Generic[_Key, _Value]):
    """An LRU cache of plans, limited to 512 MiB, not counting the weights that they share."""

    def __init__(self, stages_of: Callable[[_Value], Iterable[Compiled]]) -> None:
        self._stages_of = stages_of
        self._values: OrderedDict[_Key, _Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: _Key) -> _Value | None:
        with self._lock:
            if (value := self._values.get(key)) is not None:
                self._values.move_to_end(key)
            return value

    def put(self, key: _Key, value: _Value) -> _Value:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            while len(self._values) > 1 and self._bytes() > BUDGET_BYTES:
                self._values.popitem(last=False)
        return value

    def items(self) -> list[tuple[_Key, _Value]]:
        """From the one that was used longest ago."""
        with self._lock:
            return list(self._values.items())

    def _bytes(self) -> int:
        programs = [x.program for value in self._values.values() for x in self._stages_of(value)]
        weights = {weight for program in programs for weight in program.held}
        shared = max((sum(x.type.nbytes for x in each.held) for each in programs), default=0)
        objects = sum(len(each.calls) for each in programs) * _BYTES_A_CALL
        tables = sum(weight.type.nbytes for weight in weights) - shared
        return tables + objects + len(self._values) * _LEAST_BYTES
