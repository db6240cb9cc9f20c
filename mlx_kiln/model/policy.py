"""Decides who runs each call of an MLX function, so that compiling it never loses time.

Reading a call's graph costs time, and turns MLX's own fusion off. So the first call of a form gets
only a first look, and later ones are read when what is known of calls like them says that a plan
is due.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from time import perf_counter
from typing import TypeVar
from weakref import ref

import mlx.core as mx

from mlx_kiln.codegen.devices import Device
from mlx_kiln.compiler import accounts, rates
from mlx_kiln.compiler.saved_options import to_saved
from mlx_kiln.frontends.mlx.holdings import arrays_within
from mlx_kiln.frontends.mlx.outline import Outline
from mlx_kiln.frontends.mlx.tape import Tape
from mlx_kiln.model.appraisal import Appraisal, Tally
from mlx_kiln.model.first_look import FirstLook
from mlx_kiln.model.prospects import Prospect, Side
from mlx_kiln.model.routes import DOUBTFUL_GAIN, Route, Signature
from mlx_kiln.model.segments import Segment
from mlx_kiln.model.setup import Setup
from mlx_kiln.report.plan import Verdict

_TRACED_RUNS = 20
"""The runs that a trace by the caller's `mx.compile` is taken to stand for: a sampler's steps."""
_FREE_GRADIENTS, _RECURRENCES = 2, 16
"""The kinds of call inside a gradient that get plans at once, and the calls that another needs."""
_KEPT = 2**10
_NOTHING = Appraisal(0, 0, 0, 0, 0)
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Policy:
    """What is known of one source's calls."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._lock = setup, threading.Lock()
        self._routes: dict[Signature, Route] = {}
        self._prospects: dict[str, Prospect] = {}
        self._by_outline: dict[bytes, Prospect] = {}
        self._last_seen: dict[str, tuple[Signature, Route]] = {}
        self._gradients: dict[Signature, int] = {}
        self._planned_gradients: set[Signature] = set()
        self._built: set[str] = set()
        self._last: Route | None = None

    @cached_property
    def _wishes(self) -> list[str]:
        """The options that are set. MLX would pay no heed to them."""
        setup, options = self._setup, self._setup.options
        others = {
            "chip": options.chip,
            "group": options.group,
            "progress": setup.progress,
            "dump_dir": setup.history is not None,
        }
        return [*to_saved(options), *(name for name, x in others.items() if x)]

    @cached_property
    def may_choose(self) -> bool:
        """If not, every plan runs."""
        return accounts.may_choose(self._setup.options.device) and not self._wishes

    def verdict(self) -> Verdict:
        """For the last call, or the last `plan`."""
        if not self.may_choose:
            return Verdict(True, next((f"`{name}` asks for it" for name in self._wishes), ""))
        prospects = self._last.prospects if self._last else ()
        verdicts = (x.verdict() for x in prospects if x.has_plan)
        return min(verdicts, default=Verdict(True, "it is made"))

    @property
    def is_racing(self) -> bool:
        return bool(self._last and self._last.is_racing)

    @property
    def needs_memory(self) -> bool:
        return bool(self._last and any(x.needs_memory for x in self._last.prospects))

    def plans_gradient(self, signature: Signature) -> bool:
        """Count a call inside a gradient. They recur, unless every batch has a new size."""
        with self._lock:
            planned = self._planned_gradients
            calls = _put(self._gradients, signature, self._gradients.get(signature, 0) + 1)
            if calls > _RECURRENCES * (len(planned) + 1 - _FREE_GRADIENTS):
                planned.add(signature)
            return signature in planned

    @property
    def device(self) -> Device:
        return rates.as_known(self._setup.options)

    def visit(self, signature: Signature, is_traced: bool, is_rehearsal: bool) -> Visit:
        with self._lock:
            route = self._routes.get(signature) or self._scaled(signature)
            route = route or self._recalled(signature)
        return Visit(self, signature, route, is_traced, is_rehearsal)

    def remember(self, signature: Signature, route: Route, is_seen: bool) -> None:
        """A route that a call has shown, as against one that was scaled, serves other sizes."""
        with self._lock:
            self._last = _put(self._routes, signature, route)
            if is_seen:
                _put(self._last_seen, signature.form, (signature, route))

    def guess(self, signature: Signature, appraisal: Appraisal, family: str = "") -> Prospect:
        """Return one prospect for the whole of a call that has not been read."""
        return self._prospect(f"{signature.form} {signature.shapes}", family, appraisal)

    def prospect(self, tally: Tally, is_fused: bool) -> Prospect:
        key = f"{tally.key} {is_fused}"
        with self._lock:
            if not (prospect := self._prospects.get(key)):
                appraisal = tally.appraised(self.device)
                appraisal = appraisal.fused if is_fused else appraisal
                prospect = self._prospect(key, tally.family, appraisal)
            return _put(self._prospects, key, prospect)

    def prospect_of(self, outline: Outline, tape: Tape) -> Prospect:
        """The same for a segment that has an outline, and so needs no tally when it recurs."""
        prospect = self._by_outline.get(outline.key) or self.prospect(Tally(tape), False)
        with self._lock:
            return _put(self._by_outline, outline.key, prospect)

    def note_plan(self, prospect: Prospect) -> None:
        prospect.note_plan()
        with self._lock:
            self._built.add(prospect.family)
            for route in self._routes.values():
                for other in route.prospects:
                    other.shares_kernels |= other.family == prospect.family

    def _prospect(self, key: str, family: str, appraisal: Appraisal) -> Prospect:
        prospect = Prospect(self._setup.options.device, key, family, appraisal)
        prospect.shares_kernels = family in self._built
        return prospect

    def _scaled(self, signature: Signature) -> Route | None:
        """Scale the last call of this form that was seen. Attention grows as the size squared."""
        other, route = self._last_seen.get(signature.form, (signature, None))
        if not (route and route.prospects):
            return None
        growth = signature.size / other.size
        parts = [x.appraisal.grown(count) for x, count in route.prospects.items()]
        peak = max(x.appraisal.peak_bytes for x in route.prospects)
        whole = Appraisal(*map(sum, zip(*parts, strict=True)))._replace(peak_bytes=peak)
        family = max(route.prospects, key=lambda x: x.appraisal.seconds).family
        return Route.of_guess(self.guess(signature, whole.grown(max(growth, growth**2)), family))

    def _recalled(self, signature: Signature) -> Route | None:
        """Return an earlier process's first look at such a call, if a plan is due by it."""
        if not (noted := self.guess(signature, _NOTHING).account.notes.get("glance")):
            return None
        route = Route.of_guess(self.guess(signature, Appraisal(*noted)))
        return route if route.wanted else None


class Visit:
    """One call, from the decision whether to read it to the lesson that it leaves."""

    def __init__(
        self,
        policy: Policy,
        signature: Signature,
        route: Route | None,
        is_traced: bool,
        is_rehearsal: bool,
    ) -> None:
        self._policy, self._signature, self._is_traced = policy, signature, is_traced
        self._before, self._seen = route, Counter[Prospect]()
        self._latest: Prospect
        self._heirs: set[Prospect] = set()
        self._is_rehearsal = is_rehearsal
        self.side = route.side if route and not (is_traced or is_rehearsal) else Side.PLAN
        self.may_plan = not route or any(not x.has_plan for x in route.wanted)
        if route and route.is_racing and self.side is Side.PORT:
            self.may_plan = not route.times[Side.PORT]

    @cached_property
    def look(self) -> FirstLook | None:
        """For a call that is captured, though nothing yet says that a plan is due."""
        route = self._before
        is_open = not route or (route.is_guess and not route.wanted)
        is_free = not (self._is_traced or self._is_rehearsal)
        return FirstLook(self._policy.device) if is_open and is_free else None

    @property
    def is_plain(self) -> bool:
        """Whether the code is to run as it is, without being read."""
        if not (route := self._before) or self._is_traced:
            return False
        # Without arrays, nothing tells a call's size beforehand.
        is_known = self._signature.shapes or any(x.side is Side.PLAIN for x in route.prospects)
        is_unwanted = is_known and not route.wanted
        return bool(self.side is Side.PLAIN or is_unwanted)

    def run_plain(self, code: Callable[[], _Value]) -> _Value:
        """Run a call that `is_plain`, and count the runs that its segments will have had."""
        assert self._before
        self._before.has_run_plain |= not self._before.is_racing
        result = self.timed(code)
        for prospect, count in self._before.prospects.items():
            prospect.account.count(count)
            prospect.has_run_on_mlx = True
        self._before.is_warm = self._before.is_racing
        self._policy.remember(self._signature, self._before, is_seen=not self._before.is_guess)
        return result

    def leaves_to_mlx(self, tape: Tape) -> bool:
        """Count a run of a new segment, if its tape alone shows that no plan is due yet."""
        is_expected = self._before and not self._before.is_guess and self.may_plan
        is_loading = any(record["name"] == "Load" for record in tape.primitives)
        if self._is_traced or is_expected or is_loading or tape.obstacle:
            return False
        prospect = self._credited(self._policy.prospect(Tally(tape), is_fused=False))
        return not (prospect.is_wanted(coming=1) or self._counted(prospect))

    def runs_plan(self, outline: Outline, tape: Tape) -> bool:
        """Count a run of a segment, and return whether a plan is to take it."""
        prospect = self._latest = self._credited(self._policy.prospect_of(outline, tape))
        if self._is_traced and not (prospect.has_plan or prospect.times):
            return self._is_worth_tracing(tape)
        return self._counted(prospect)

    def _credited(self, prospect: Prospect) -> Prospect:
        """Give it the runs that a guess has counted in its place."""
        if self._before and self._before.is_guess and prospect not in self._heirs:
            self._heirs.add(prospect)
            (guess,) = self._before.prospects
            prospect.account.take_over(guess.account)
            prospect.has_run_on_mlx |= guess.has_run_on_mlx
        return prospect

    def _counted(self, prospect: Prospect) -> bool:
        """Count a run, and return whether it is taken from plain MLX."""
        self._seen[prospect] += 1
        prospect.account.count(not self._is_rehearsal)
        is_taken = self._is_rehearsal or (prospect.is_wanted() and self._is_on_this_side(prospect))
        prospect.has_run_on_mlx |= not is_taken
        return is_taken

    def _is_on_this_side(self, prospect: Prospect) -> bool:
        is_raced = self.side is Side.PORT and prospect.has_plan and not prospect.needs_memory
        return is_raced or prospect.side is self.side

    def _is_worth_tracing(self, tape: Tape) -> bool:
        """The caller's `mx.compile` keeps what it gets, and no race can follow."""
        prospect = self._latest = self._policy.prospect(Tally(tape), is_fused=True)
        prospect.account.count(_TRACED_RUNS)
        seconds, saving = prospect.appraisal[:2]
        is_sure = seconds >= DOUBTFUL_GAIN * (seconds - saving)
        return prospect.needs_memory or (is_sure and prospect.is_wanted())

    def note_outcome(self, segment: Segment) -> None:
        """The segment that was last given to a plan has one now, or cannot be compiled."""
        if self.side is Side.PORT:
            self._latest.has_plan = True
            return
        self._latest.is_refused, self._latest.segment = bool(segment.refusal), ref(segment)
        if not (segment.refusal or self._latest.has_plan):
            self._policy.note_plan(self._latest)

    def timed(self, call: Callable[[], _Value]) -> _Value:
        """Make the call. During a race that waits for the device, before and after."""
        route = self._before
        if not (route and route.is_racing) or self._is_traced:
            return call()
        mx.synchronize()
        start = perf_counter()
        mx.eval(arrays_within([result := call()]))
        mx.synchronize()
        if self.side is Side.PLAIN or self._seen == route.prospects:
            route.note_time(self.side, perf_counter() - start)
        return result

    def end(self, has_run: bool) -> None:
        """Keep what was read of the call."""
        if self._is_traced:
            return
        route = self._before
        if not route or route.is_guess or route.prospects != self._seen:
            route = Route(self._seen)
        if self.look and self.look.is_partly_unread:
            guess = self._guessed(self.look.glance.appraised())
            if not any(x.has_plan for x in self._seen):
                route, guess.has_run_on_mlx = Route.of_guess(guess), True
        route.is_warm = has_run and (self.side is Side.PLAN or route.is_racing)
        self._policy.remember(self._signature, route, is_seen=True)

    def _guessed(self, appraisal: Appraisal) -> Prospect:
        """Count the run of a call that was not read in full, so that later processes know of it."""
        guess = self._credited(self._policy.guess(self._signature, appraisal))
        guess.account.notes["glance"] = appraisal
        guess.account.count()
        return guess


def _put(kept: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    kept.pop(key, None)
    kept[key] = value
    if len(kept) > _KEPT:
        del kept[next(iter(kept))]
    return value
