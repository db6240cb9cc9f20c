"""A call of an MLX function that makes its plans, and runs none of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx

from mlx_kiln.compiler.memory.needs import MemoryLimitError, Need
from mlx_kiln.compiler.shared_limit import share_limit
from mlx_kiln.frontends.mlx.outline import Outline
from mlx_kiln.frontends.mlx.stand_ins import Cause
from mlx_kiln.frontends.mlx.tape import Tape, frozen
from mlx_kiln.model.capture import Bound, Capture, Reading
from mlx_kiln.model.plans import Plans
from mlx_kiln.model.segments import Runnable, Segment

_TURNS_READ = 8
"""Of a loop. By then its caches are full, and the numbers that change are known."""


class Rehearsal(Capture):
    """A call whose segments are only planned. Nothing runs, unless it is read."""

    is_dry = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.planned: list[tuple[Plans, Mapping[str, mx.array]]] = []
        """The plans of each segment, with inputs that MLX evaluates if they are read."""
        self._too_large: dict[Segment, Need] = {}

    def check_memory(self) -> None:
        """Raise only once every segment is known, to name a limit for them all."""
        stages = [stage for plans, _ in self.planned for stage in plans.first_stages]
        if self._too_large:
            need = Need.together((*self._too_large.values(), *(x.need for x in stages)))
            raise MemoryLimitError(self._segments.setup.options.memory_limit, need)
        share_limit(stages)

    def _share_limit(self, plans: Iterable[Plans]) -> None:
        """`check_memory` does that."""

    def _bound(
        self, segment: Segment, arrays: list[mx.array], outline: Outline, tape: Tape
    ) -> Bound | None:
        if segment not in self._too_large:
            try:
                return super()._bound(segment, arrays, outline, tape)
            except MemoryLimitError as error:
                self._too_large[segment] = error.need
        return None

    def _read(self, arrays: list[mx.array], cause: Cause) -> Reading | None:
        return self._read_from_weights(arrays, cause)

    def _execute(self, plans: Runnable, inputs: Mapping[str, mx.array]) -> list[mx.array]:
        assert isinstance(plans, Plans)
        self.planned.append((plans, inputs))
        return []

    def _finish(self, arrays: Sequence[mx.array]) -> None:
        self._cuts += map(frozen, arrays)


class QuickRehearsal(Rehearsal):
    """A rehearsal that reads only the first turns of a loop, and repeats the last of those.

    Earlier turns stay lazy, and MLX's exporter would go through them all for each later one. Turns
    count as alike if their modules, products, reductions and results are.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hears_sizes = True
        self._parts: list[Hashable] = []
        """The modules and the sizes that the segment under way has met."""
        self._turns = Counter[Hashable]()
        self._readings: dict[Hashable, Reading] = {}
        self._bounds = WeakKeyDictionary[Tape, Bound | None]()

    def enter(self, path: str) -> None:
        self._parts.append(path)
        super().enter(path)

    def note_sizes(self, op: str, operands: Sequence[mx.array], results: Any) -> None:
        self._parts.append((op, *_types(operands)))

    def _replace(self, arrays: list[mx.array], cause: Cause) -> None:
        super()._replace(arrays, cause)
        self._parts = []

    def _read(self, arrays: list[mx.array], cause: Cause) -> Reading | None:
        likeness = *self._parts, *_types(arrays)
        self._turns[likeness] += 1
        if self._turns[likeness] > _TURNS_READ and likeness in self._readings:
            return self._readings[likeness]
        reading = super()._read(arrays, cause)
        # Where a result is a leaf, it is filled from the tape, which must then be its own.
        if reading and len(reading[1].outputs) == len(arrays):
            self._readings[likeness] = reading
        return reading

    def _made_before(self, segment: Segment, outline: Outline, tape: Tape) -> Bound | None:
        if not self._bounds.get(tape):  # looking hashes the weights
            self._bounds[tape] = super()._made_before(segment, outline, tape)
        return self._bounds[tape]


def _types(arrays: Sequence[mx.array]) -> list[Hashable]:
    return [(x.shape, x.dtype) for x in arrays]
