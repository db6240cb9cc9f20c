"""A call of an MLX function that makes its plans, and runs none of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx

from mlx_kiln.compiler.memory.needs import MemoryLimitError, Need
from mlx_kiln.frontends.mlx.outline import Outline
from mlx_kiln.frontends.mlx.stand_ins import Cause
from mlx_kiln.frontends.mlx.tape import Tape, frozen
from mlx_kiln.model.capture import Capture, Reading
from mlx_kiln.model.plans import Plans, fit_together
from mlx_kiln.model.segments import BoundPlans, Runnable, Segment, paths_of_leaves

_TURNS_READ = 8
"""Of a loop, since it last needed a plan. By then the numbers and weights that change are known."""


class Rehearsal(Capture):
    """A call whose segments are only planned. Nothing runs, unless it is read."""

    is_dry = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.planned: list[tuple[Plans, Mapping[str, mx.array]]] = []
        """The plans of each segment, with inputs that MLX evaluates if they are read."""
        self._too_large: dict[tuple[Segment, frozenset[str]], Need] = {}
        """By the segment and the paths of its weights."""

    def fit_in_memory(self) -> None:
        """Fit the segments together. If any could not fit, name a limit for them all."""
        segments = [plans for plans, _ in self.planned]
        if self._too_large:
            others = (stage.need for plans in segments for stage in plans.first_stages)
            need = Need.together((*self._too_large.values(), *others))
            raise MemoryLimitError(self._segments.setup.options.memory_limit, need)
        with self._segments.lock:
            fit_together(segments)

    def _bound(
        self, segment: Segment, arrays: list[mx.array], outline: Outline, tape: Tape
    ) -> BoundPlans | None:
        def key() -> tuple[Segment, frozenset[str]]:
            return segment, frozenset(paths_of_leaves(tape, self._weight_places()).values())

        if not (self._too_large and key() in self._too_large):
            try:
                return super()._bound(segment, arrays, outline, tape)
            except MemoryLimitError as error:
                self._too_large[key()] = error.need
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
    are alike if they run the same modules, and their products, reductions and results have the same
    shapes and types.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hears_sizes = True
        self._parts: list[Hashable] = []
        """The modules and the sizes that the segment under way has met."""
        self._likeness: Hashable = None
        self._turns = Counter[Hashable]()
        self._readings: dict[Hashable, Reading] = {}
        self._bounds = WeakKeyDictionary[Tape, BoundPlans | None]()

    def enter(self, path: str) -> None:
        self._parts.append(path)
        super().enter(path)

    def note_sizes(self, op: str, operands: Sequence[mx.array], results: Any) -> None:
        self._parts.append((op, *_types(operands)))

    def _replace(self, arrays: list[mx.array], cause: Cause) -> None:
        super()._replace(arrays, cause)
        self._parts = []

    def _read(self, arrays: list[mx.array], cause: Cause) -> Reading | None:
        self._parts += _types(arrays)  # so that a second reading, after a cut, is unlike the first
        self._likeness = likeness = tuple(self._parts)
        self._turns[likeness] += 1
        if self._turns[likeness] > _TURNS_READ and likeness in self._readings:
            return self._readings[likeness]
        if reading := super()._read(arrays, cause):
            tape, outline = reading
            # A result that is a leaf would be filled from this tape, with an earlier turn's value.
            kept = copy(tape)
            kept.outputs = [name if name not in tape.leaves else "" for name in tape.outputs]
            self._readings[likeness] = kept, outline
        return reading

    def _bound(
        self, segment: Segment, arrays: list[mx.array], outline: Outline, tape: Tape
    ) -> BoundPlans | None:
        if bound := super()._bound(segment, arrays, outline, tape):
            del self._turns[self._likeness]
        return bound

    def _made_before(self, segment: Segment, outline: Outline, tape: Tape) -> BoundPlans | None:
        if not self._bounds.get(tape):  # looking hashes the weights
            self._bounds[tape] = super()._made_before(segment, outline, tape)
        return self._bounds[tape]


def _types(arrays: Sequence[mx.array]) -> list[Hashable]:
    return [(x.shape, x.dtype) for x in arrays]
