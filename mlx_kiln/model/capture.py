"""One call of an MLX function: its code runs as ever, and plans replace the graphs it builds."""

from __future__ import annotations

import math
import sys
import time
import weakref
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import mlx.core as mx
from mlx.nn.layers.base import Module

from mlx_kiln.errors import InputError, KilnError
from mlx_kiln.frontends.mlx.gauges import install_gauges
from mlx_kiln.frontends.mlx.holdings import (
    Holdings,
    Original,
    Place,
    Walk,
    arrays_within,
    locals_above,
)
from mlx_kiln.frontends.mlx.importer import as_pairs, obstacle_in
from mlx_kiln.frontends.mlx.module_calls import ModuleListener, data_in
from mlx_kiln.frontends.mlx.outline import Outline, outline_of
from mlx_kiln.frontends.mlx.stand_ins import Cause, arrays_in, filling, heard_by, listening
from mlx_kiln.frontends.mlx.tape import (
    MOVES,
    PRODUCTS,
    Tape,
    evaluated,
    frozen,
    is_differentiated,
    scalars_in,
    those_evaluated,
    work_of,
)
from mlx_kiln.frontends.mlx.tracer import random_key
from mlx_kiln.ir.bulk import building_in_bulk
from mlx_kiln.ir.tracing import is_under_a_transform, submit
from mlx_kiln.model.plans import Plans, fit_together
from mlx_kiln.model.policy import Visit
from mlx_kiln.model.segments import BoundPlans, Runnable, Segment, Segments, paths_of_leaves

_SLIGHT_SHARE, _REAL_SHARE = 0.02, 0.1
"""Of a call's work: too little to plan for, and enough to warn of if it cannot be compiled."""
_BOOKKEEPING = 2**20
"""The most work that MLX does for a read, such as of a size, without ending the segment."""
_HEAVY = {*PRODUCTS, "Convolution", "ScaledDotProductAttention"}
_GRADIENT = type(mx.grad(abs))
_Result = TypeVar("_Result")
Reading = tuple[Tape, Outline]


class Capture(ModuleListener):
    """Ends a segment wherever the code makes MLX evaluate, and where it returns or yields.

    A segment's results are the arrays asked for, and those that the call has made or assigned to
    and still holds. MLX's own graph stays whole until they are filled, so it can always take over.
    """

    def __init__(
        self,
        original: Original,
        segments: Segments,
        arguments: Mapping[str, Any],
        visit: Visit | None,
    ) -> None:
        super().__init__()
        self.new_graphs, self.keeps_state = 0, False
        self.visit = visit
        """It says which segments are worth a plan. Without one, all are."""
        self._look = visit.look if visit else None
        self._hears_sizes = bool(self._look)
        self.plans: list[weakref.ref[Plans]] = []
        """Those that have served its segments, in order."""
        self._original, self._segments, self._arguments = original, segments, arguments
        self._cuts: list[mx.array] = []
        """The arrays that segments take as given, although they have not been evaluated."""
        self._old: dict[int, weakref.ref[mx.array]] = {}
        """By id, the arrays from before the call."""
        self._scalars: list[mx.array] = []
        """Those that the device may still be computing."""
        self._walk: Walk | None = None
        """The one that found those, until a segment ends."""
        self._ended: dict[int, weakref.ref[mx.array]] = {}
        self._assigned: dict[int, weakref.ref[mx.array]] = {}
        self._work: dict[tuple[str, ...], int] = {}
        self._total, self._passed_over, self._refused = 0, 0, Counter[str]()

    def run(self, code: Callable[[], _Result], names_nodes: bool, *roots: Any) -> _Result:
        """Run the function, or a generator's next step. The generator is among the `roots`."""
        self._roots, self._frame = [self._arguments, *roots], sys._getframe()
        self._is_traced = self._is_under_a_transform()
        if self._is_traced:
            self._cuts += map(frozen, arrays_in(self._arguments))
        self._settle_random_state()
        with listening(self):
            if self._hears_sizes:
                install_gauges()
            if names_nodes or self.is_following:
                self.follow(self._holdings().modules)
            self._walk, self._before = Walk(self._all_roots()), list[int]()
            self._note_as_old(self._walk.arrays)
            self._start = -math.inf if self.is_following else time.perf_counter()
            result = code()
            self.end_segment(arrays_within([result]), "yield" if roots else "return")
        del self._frame
        heaviest = max(self._work.values(), default=0)
        self._segments.slight -= self._work.keys()
        self._segments.slight |= {k for k, n in self._work.items() if n < _SLIGHT_SHARE * heaviest}
        return result

    def refusal(self) -> str:
        """Why most of the work that was left to MLX was, if that is a real share of all of it."""
        is_real = self._refused and self._refused.total() >= _REAL_SHARE * self._total
        return self._refused.most_common(1)[0][0] if is_real else ""

    def left(self) -> dict[str, float]:
        """The share of the work that no plan did, by the reason."""
        left = self._refused + Counter({"a plan would not repay its cost": self._passed_over})
        return {why: min(1, work / max(1, self._total)) for why, work in left.most_common()}

    def meet(self, module: Module) -> None:
        self._note_as_old(arrays_within([module]))
        self.follow(Holdings({self._original.adopt(module): module}).modules)

    def note_assignment(self, array: mx.array) -> None:
        if id(array) in self._old and not self._pending([array]):
            self._note_state([array])
        self._old.pop(id(array), None)
        self._ended.pop(id(array), None)
        self._assigned |= _by_id([array])

    def note_sizes(self, op: str, operands: Sequence[mx.array], results: Any) -> None:
        if self._look:
            self._look.note(op, operands, results)

    def hidden_or_shown(
        self, hidden: Callable[[], Any], shown: Callable[[], Any], operands: Sequence[mx.array]
    ) -> Any:
        if not self._look:
            return shown()
        result = self._look.built(hidden, shown, operands)
        if self._look.hidden:
            self.handed = []  # no plan will take what lies behind them
        return result

    def enter(self, path: str) -> None:
        # Asking is slow, and only a narrower precision needs the answer.
        if not self._is_traced and self._segments.setup.options.precision != "source":
            self.has_seen_a_gradient |= self._is_under_a_transform()
        super().enter(path)

    def hand_on(self, values: Sequence[Any], taker: str) -> None:
        if self._look and self._look.hidden:
            return
        if not self._original.opaque_modules.isdisjoint((self.running[-1], taker)):
            self.end_segment(data_in(values))
        super().hand_on(values, taker)

    def end_segment(self, arrays: Sequence[mx.array], cause: Cause = "eval") -> None:
        is_last = cause in ("return", "yield")
        if not is_last:
            self._walk = None  # or it would keep what the code has dropped
        targets = self._pending(arrays)
        if not is_last and (not targets or self._is_under_a_transform()):
            return  # inside mx.grad, a result of ours would cut the gradient
        with heard_by(None), building_in_bulk():
            self._wait_for_scalars()
            if cause == "read" and _is_bookkeeping(Tape(targets, age=self._age)):
                self._ended |= _by_id(targets)
                return
            results = self._pending([*targets, *self._state(is_last)])
            if self._look and self._look.leaves_unread(results):
                self.handed = []
                if cause != "return":  # after which no segment could hold them again
                    self._finish(results)
            elif results and not (self._is_traced and is_differentiated(results)):
                self._replace(results, cause)
                self.handed = []  # or MLX would keep every one of them as it runs
                self._finish(results)
            self._ended = {key: ref for key, ref in self._ended.items() if ref() is not None}
            self._ended |= _by_id(results)
            self._assigned, self.handed = {}, []
            self._settle_random_state()

    def _wait_for_scalars(self) -> None:
        scalars, self._scalars = self._scalars, []
        those_evaluated(scalars)

    def _settle_random_state(self) -> None:
        """Evaluate the key, or each segment would repeat the splits for all earlier draws."""
        if not self._is_traced:
            submit([random_key()])

    @property
    def _age(self) -> float:
        """Seconds since the call began. Where a graph may be new, it may also be far older."""
        return time.perf_counter() - self._start

    def _is_under_a_transform(self) -> bool:
        return not self.is_dry and is_under_a_transform()

    def _note_as_old(self, arrays: list[mx.array]) -> None:
        self._old |= _by_id(arrays)
        self._scalars += scalars_in(arrays)
        self._before += map(id, arrays)

    def _state(self, is_last: bool) -> list[mx.array]:
        """The arrays that the call has made or assigned to, and still holds."""
        assigned = [x for ref in self._assigned.values() if (x := ref()) is not None]
        roots = [*locals_above(self._frame), *self._all_roots()]
        walk, self._walk = self._walk, None
        if walk and not assigned and walk.still_holds(roots):
            return []
        made = self._pending(held := arrays_within(roots))
        if is_last:
            self._note_state(made)
            self.keeps_state |= sorted(map(id, held)) != sorted(self._before)
        return [*made, *assigned]

    def _note_state(self, changed: Sequence[mx.array]) -> None:
        """A file can hold an assignment to an argument, but no other change."""
        self.keeps_state |= not {*map(id, changed)} <= {*map(id, self._arguments.values())}

    def _all_roots(self) -> list[Any]:
        return [*self._roots, *self._original.roots()]

    def _pending(self, arrays: Iterable[mx.array]) -> list[mx.array]:
        """Those that the call has made or changed since the last segment, once each."""
        old, ended = self._old, self._ended
        new = (
            x for x in arrays if not (ref := old.get(id(x)) or ended.get(id(x))) or ref() is not x
        )
        return list({id(x): x for x in new}.values())

    def _holdings(self) -> Holdings:
        return self._original.holdings(self._arguments)

    def _replace(self, arrays: list[mx.array], cause: Cause) -> None:
        """Fill the arrays from a plan, unless they are better left to MLX."""
        with filling(arrays) as fill:
            if not (reading := self._read(arrays, cause)):
                return
            tape, outline = reading
            if first := self._slight_sources(arrays, outline):
                self._finish(first)  # so that the rest does not depend on their size
                self._wait_for_scalars()
                self._replace(arrays, cause)
                return
            for array, name in zip(arrays, tape.outputs, strict=True):
                if name in tape.leaves:  # such as the copy of a weight that `mx.grad` makes
                    fill(array, tape.leaves[name])
            if not outline.outputs or not (bound := self._plans(arrays, outline, tape, cause)):
                return
            plans, indices = bound
            if isinstance(plans, Plans):
                self._add(plans)
            inputs = [as_pairs(outline.array(tape, i)) for i in indices]
            try:
                results = self._execute(plans, dict(zip(plans.types, inputs, strict=True)))
            except InputError:
                raise
            except KilnError as error:
                self._refused[str(error)] += outline.work
                return
            for position, result in zip(outline.outputs, results, strict=False):
                is_complex = (array := arrays[position]).dtype == mx.complex64
                fill(array, result.view(mx.complex64)[..., 0] if is_complex else result)

    def _add(self, plans: Plans) -> None:
        """Note a segment's plans. A rehearsal fits them all together only at its end."""
        if (new := weakref.ref(plans)) not in self.plans and not self.is_dry:
            with self._segments.lock:
                fit_together(each for ref in (*self.plans, new) if (each := ref()))
        self.plans.append(new)

    def _read(self, arrays: list[mx.array], cause: Cause) -> Reading | None:
        """Return the graph behind the arrays, unless MLX is to run it."""
        tape = self._tape(arrays)
        if outline := self._segments.outline_of(tape):
            return tape, outline
        if self.visit and self.visit.leaves_to_mlx(tape):
            return None
        return self._read_from_weights(arrays, cause)

    def _read_from_weights(self, arrays: list[mx.array], cause: Cause) -> Reading | None:
        """Evaluate the arrays from before the call, so that they are leaves, and read the graph."""
        places = self._weight_places()
        tape = self._without_obstacles(arrays, cause)
        outline = self._segments.outline_of(tape)
        self.new_graphs += not outline
        return None if tape.obstacle else (tape, outline or self._outlined(tape, places))

    def _execute(self, plans: Runnable, inputs: Mapping[str, mx.array]) -> list[mx.array]:
        return plans.run(inputs)

    def _finish(self, arrays: Sequence[mx.array]) -> None:
        """Start whatever is left to MLX, so that no later segment holds it again."""
        if self._is_traced:
            self._cuts += map(frozen, arrays)
        else:
            submit(list(arrays))
            self._scalars += scalars_in(arrays)

    def _tape(self, arrays: Sequence[mx.array]) -> Tape:
        tape = Tape(arrays, self._cuts, self._age, self._segments.last_primitives)
        tape.has_gradient = self.has_seen_a_gradient or type(self._original.code) is _GRADIENT
        if self._is_traced:
            tape.unknown |= {name for name, leaf in tape.leaves.items() if not evaluated([leaf])}
        return tape

    def _outlined(self, tape: Tape, places: Mapping[str, Place]) -> Outline:
        weights = paths_of_leaves(tape, places)
        outline = outline_of(tape, is_window=lambda _, leaf: leaf not in weights)
        with self._segments.lock:
            self._segments.remember(tape, outline)
        return outline

    def _weight_places(self) -> dict[str, Place]:
        """Evaluate the arrays from before the call, and say which of them may be weights.

        Those of a module that has not been used are left alone, as they may never be needed.
        """
        places = self._holdings().places
        old = {id(x): x for ref in self._old.values() if (x := ref()) is not None}
        if self.is_following:
            used = (x for x in places.values() if x.module is None or id(x.module) in self.used)
            idle = {id(x.array) for x in places.values()} - {id(x.array) for x in used}
            old = {key: x for key, x in old.items() if key not in idle}
        ready = set(map(id, those_evaluated(list(old.values()))))
        return {
            path: place
            for path, place in places.items()
            if id(x := place.array) in ready and x.ndim and x.size and x.dtype != mx.complex64
        }

    def _without_obstacles(self, arrays: list[mx.array], cause: Cause) -> Tape:
        """Have MLX evaluate the least that hides each primitive which cannot be imported."""
        while obstacle := obstacle_in(tape := self._tape(arrays), arrays):
            if self._is_traced or self.is_dry:
                tape.obstacle = obstacle
                self._refused[f"its primitive {obstacle} cannot be compiled"] += 1 + self._total
                break
            handed = [*self.handed, *((self.running[-1], x) for x in arrays)]
            ends = [x for _, x in handed]
            first = bisect(
                range(len(ends)), False, key=lambda n: bool(_obstacle_behind(ends[: n + 1]))
            )
            path, array = handed[first]
            del handed, ends, self.handed[: first + 1]
            if not obstacle.startswith(("Load", "Compiled")):  # no fault of the code's
                work = 1 + work_of(Tape([array]).primitives)
                where = f"in {path!r}" if path else f"at or before {_calling_line()}"
                self._refused[f"its primitive {obstacle}, {where}, cannot be compiled"] += work
                self._total += work
                self._original.opaque_modules |= {path} if cause != "opaque" else set()
            mx.eval(array)
        return tape

    def _slight_sources(self, arrays: list[mx.array], outline: Outline) -> list[mx.array]:
        """The results that take little work, and of which the rest reads only one slice."""
        slight = _SLIGHT_SHARE * outline.work
        return [arrays[i] for i, work in outline.sliced_outputs.items() if work < slight]

    def _plans(
        self, arrays: list[mx.array], outline: Outline, tape: Tape, cause: Cause
    ) -> BoundPlans | None:
        segments = self._segments
        is_slight = self._is_slight(outline, cause)
        self._work[outline.kinds] = max(outline.work, self._work.get(outline.kinds, 0))
        self._total += outline.work
        with segments.lock:
            segment = segments.segment(outline)
            bound = self._made_before(segment, outline, tape)
            is_eligible = bound or not (segment.refusal or is_slight or self._drags(segment))
            if is_eligible and (not self.visit or self.visit.runs_plan(outline, tape)):
                bound = bound or self._bound(segment, arrays, outline, tape)
                if self.visit:
                    self.visit.note_outcome(segment)
                if bound:
                    return bound
        if segment.refusal:
            self._refused[segment.refusal] += outline.work
        else:
            self._passed_over += outline.work
        return None

    def _made_before(self, segment: Segment, outline: Outline, tape: Tape) -> BoundPlans | None:
        return segment.bound(outline, tape)

    def _bound(
        self, segment: Segment, arrays: list[mx.array], outline: Outline, tape: Tape
    ) -> BoundPlans | None:
        self.new_graphs += 1
        try:
            return self._segments.bind(
                outline,
                tape,
                self._weight_places(),
                lambda: self.owners(arrays, self._cuts, outline),
            )
        except InputError:
            raise
        except KilnError as error:
            segment.refusal = str(error)
        return None

    def _is_slight(self, outline: Outline, cause: Cause) -> bool:
        options, heaviest = self._segments.setup.options, max(self._work.values(), default=0)
        if options.settings.is_exact or (cause == "return" and not heaviest):
            return False
        if MOVES.issuperset(outline.kinds):
            return True
        is_an_aside = outline.work < heaviest and _HEAVY.isdisjoint(outline.kinds)
        is_small = outline.work < _SLIGHT_SHARE * heaviest or outline.kinds in self._segments.slight
        return is_small or (is_an_aside and options.memory_limit is None)

    def _drags(self, segment: Segment) -> bool:
        is_needed = self.is_dry or self._segments.setup.options.settings.is_exact
        return segment.drags_history and not is_needed


def _by_id(arrays: Sequence[mx.array]) -> dict[int, weakref.ref[mx.array]]:
    return dict(zip(map(id, arrays), map(weakref.ref, arrays), strict=True))


def _is_bookkeeping(tape: Tape) -> bool:
    has_no_product = _HEAVY.isdisjoint(record["name"] for record in tape.primitives)
    return has_no_product and not tape.obstacle and work_of(tape.primitives) <= _BOOKKEEPING


def _obstacle_behind(arrays: Sequence[mx.array]) -> str:
    return obstacle_in(Tape(arrays), arrays)


def _calling_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("mlx_kiln.", "mlx.")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
