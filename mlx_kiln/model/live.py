"""A compiled MLX module, method or function. Its code runs on every call."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from types import FunctionType, GeneratorType, MethodType
from typing import Any, Self

import mlx.core as mx

from mlx_kiln.compiler.float32_names import check_names
from mlx_kiln.errors import FallbackWarning, InputError, UnsupportedError
from mlx_kiln.frontends.mlx.holdings import Original, arrays_within
from mlx_kiln.frontends.mlx.stand_ins import arrays_in, current_listener
from mlx_kiln.frontends.mlx.tape import frozen
from mlx_kiln.frontends.mlx.tracer import keeping_the_random_state, results_of, traced
from mlx_kiln.frontends.tracing.calls import Parameters, Traces
from mlx_kiln.ir import Constant, DType, Graph, TensorType
from mlx_kiln.ir.tracing import is_traced, is_under_a_transform, submit
from mlx_kiln.ir.types import Value, to_mlx
from mlx_kiln.model.base import Model
from mlx_kiln.model.call_log import CallLog, types_of
from mlx_kiln.model.capture import Capture
from mlx_kiln.model.differentiated import Differentiated
from mlx_kiln.model.pickling import packed_setup, unpacked_setup
from mlx_kiln.model.plans import Plans, Shapes
from mlx_kiln.model.policy import Policy, Visit
from mlx_kiln.model.prospects import Side
from mlx_kiln.model.rehearsal import QuickRehearsal, Rehearsal
from mlx_kiln.model.rivals import COMPILED, OURS, Rivals, plain_and_compiled
from mlx_kiln.model.routes import Signature
from mlx_kiln.model.runner import Adapters, Arguments, Runner
from mlx_kiln.model.segments import Segments
from mlx_kiln.model.setup import Setup
from mlx_kiln.report.plan import Verdict
from mlx_kiln.weights.modules import ModuleWeights
from mlx_kiln.weights.values import listed


class LiveModel(Model):
    _runner: LiveRunner

    def __init__(self, runner: LiveRunner) -> None:
        super().__init__(runner)
        self.__wrapped__ = runner.code

    @property
    def original(self) -> Any:
        """The module, method or function that was compiled."""
        return self._runner.code

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """So that `compile` can decorate a method."""
        is_bound = instance is not None and isinstance(self.original, FunctionType)
        return MethodType(self, instance) if is_bound else self

    def __reduce__(self) -> tuple[Any, ...]:
        runner = self._runner
        parts = runner.code, runner.parameters, packed_setup(runner.setup), runner.weights
        return _unpickled, (type(self), *parts)


class LiveRunner(Runner):
    keeps_floats = True

    def __init__(
        self, code: Any, parameters: Parameters, setup: Setup, weights: ModuleWeights
    ) -> None:
        self.code, self.parameters, self.weights = code, parameters, weights
        self.setup, self.lock = setup, threading.RLock()
        self._original, self._segments = Original(code), Segments(setup)
        self._ports = Segments(setup, kind=None)
        self._differentiated = Differentiated(self._original, setup)
        self._log, self._policy = CallLog(parameters), Policy(setup)
        self._calling, self._call_ended = list[int](), threading.Condition()
        self._names_nodes = True
        self._warned: set[str] = set()

    @property
    def adapters(self) -> Adapters:  # type: ignore[override]
        return self.weights.adapters

    @property
    def name(self) -> str:
        return str(getattr(self.code, "__qualname__", type(self.code).__name__))

    def for_method(self, method: MethodType) -> Self:
        """A runner for a method of this module, with the same weights and plans."""
        runner = copy(self)
        runner.parameters = replace(Parameters.of(method, ()), static=self.parameters.static)
        runner.code, runner._log = method, CallLog(runner.parameters)
        return runner

    def call(self, positional: Sequence[Any], named: Arguments) -> Any:
        if not callable(self.code):
            own = [x for x, y in vars(type(self.code)).items() if callable(y) and x[0] != "_"]
            raise InputError(f"{self.name} cannot be called: call one of its methods, {own}")
        code, given = partial(self.code, *positional, **named), self.by_name(positional, named)
        if current_listener():
            return code()  # as part of the call that is being captured
        arrays, is_transformed = _arrays_of(given), is_under_a_transform()
        if is_transformed and self._is_differentiated(arrays):
            return self._inside_a_gradient(code, given)
        call, visit = self._log.call_of(given), self._visit(given, is_transformed)
        if visit and visit.is_plain:
            with self._in_a_call():
                result = visit.run_plain(code)
            self._log.add(call, result, None)
            return result
        if not is_transformed:
            submit(arrays)
        segments = self._ports if visit and visit.side is Side.PORT else self._segments
        capture = Capture(self._original, segments, given, visit)
        is_new = visit.may_plan if visit else self._log.is_new(call)
        captured = partial(self._captured, capture, code, is_new)
        result = visit.timed(captured) if visit else captured()
        self._log.add(call, result, capture)
        if type(result) is GeneratorType:
            return self._generated(capture, result)
        if visit:
            visit.end(has_run=True)
        return result

    def _visit(
        self, given: Arguments, is_transformed: bool = False, is_rehearsal: bool = False
    ) -> Visit | None:
        """None if every plan must run."""
        if not self._policy.may_choose:
            return None
        return self._policy.visit(self._signature(given), is_transformed, is_rehearsal)

    def _signature(self, given: Arguments) -> Signature:
        return Signature.of(f"{self.name} {self._first_bytes}", given, _arrays_of(given))

    @cached_property
    def _first_bytes(self) -> int:
        """What it held at its first call. For later processes, that tells namesakes apart."""
        return sum(x.nbytes for x in arrays_within([self.code]))

    def _is_differentiated(self, arguments: Sequence[mx.array]) -> bool:
        """Whether a transform is tracing an array that has contents, as `mx.compile`'s have not."""
        held = (*arguments, *arrays_within(self._original.roots()))
        return any(is_traced(x) and submit([x], mx.eval) for x in held)

    def _inside_a_gradient(self, code: Any, given: Arguments) -> Any:
        with self._in_a_call():
            if self._policy.may_choose and not self._policy.plans_gradient(self._signature(given)):
                return code()
            result, plans = self._differentiated.call(code, given)
        if plans:
            self._log.note_plans([plans])
        if refusal := self._differentiated.refusal:
            self._warn(f"{self.name} runs on MLX inside a gradient: {refusal}", FallbackWarning)
        return result

    def _captured(self, capture: Capture, code: Any, is_new: bool, *roots: Any) -> Any:
        """Naming nodes takes time, so it is done only where a new plan is likely."""
        options, met = self.setup.options, capture.new_graphs
        is_named = is_new or self._names_nodes or bool(options.keep_float32)
        with self._in_a_call():
            result = capture.run(code, is_named, *roots)
        is_changed = capture.new_graphs > met
        if self.adapters and (is_changed or is_named):
            self._check_adapters()
        if options.keep_float32 and is_changed and not roots:
            modules = {path for path, _ in capture.paths.values()}
            check_names(self.source_graphs(), options.keep_float32, modules)
        self._names_nodes = is_changed
        if (refusal := capture.refusal()) and not capture.is_dry:
            self._warn(f"part of {self.name} runs on MLX as it is: {refusal}", FallbackWarning)
        return result

    def _check_adapters(self) -> None:
        holdings = self._original.holdings()
        self.weights.check_copies(holdings, self.source_graphs())
        if lost := self.weights.lost_layers(holdings):
            self._warn(f"an adapter no longer changes {listed(lost)}", UserWarning)

    def _generated(self, capture: Capture, generator: Any) -> Generator[Any, Any, Any]:
        step: Any = partial(generator.send, None)
        while True:
            try:
                # In a list, so that this frame does not keep what the caller has dropped.
                yielded = [self._captured(capture, step, False, generator)]
            except StopIteration as end:
                if capture.visit:
                    capture.visit.end(has_run=False)  # its steps are not timed
                self._log.left = capture.left()
                return end.value
            try:
                step = partial(generator.send, (yield yielded.pop()))
            except GeneratorExit:
                generator.close()
                raise
            except BaseException as error:
                step = partial(generator.throw, error)

    @contextmanager
    def _in_a_call(self) -> Iterator[None]:
        with self.lock, self._call_ended:
            self._calling.append(threading.get_ident())
        try:
            yield
        finally:
            with self._call_ended:
                self._calling.remove(threading.get_ident())
                self._call_ended.notify_all()

    def _warn(self, message: str, category: type[Warning]) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, category, stacklevel=5)

    def run(self, inputs: Arguments) -> dict[str, mx.array]:
        results_of(self.call((), inputs), outputs := dict[str, mx.array]())
        return outputs

    def by_name(self, positional: Sequence[Any], named: Arguments) -> dict[str, Any]:
        return self.parameters.by_name(positional, named)

    def are_arguments(self, given: Mapping[Any, Any]) -> bool:
        return self.parameters.are_in(given, self.input_types())

    def segments(self, given: Arguments) -> list[tuple[Plans, Shapes]]:
        """With no arguments, the last call's plans."""
        plans = [] if given else self._log.last_plans()
        if not plans:
            floats = (x.dtype for x in self.weight_types().values() if x.dtype.is_float)
            arguments = self._log.completed(given, next(floats, DType.f32).mlx)
            plans = [each for each, _ in self._rehearsed(arguments, QuickRehearsal)]
        if not plans:
            raise InputError(f"{self.name} computes nothing that is worth a plan")
        return [(each, {}) for each in plans]

    def left(self) -> tuple[str, ...]:
        shares = self._log.left.items()
        return tuple(f"MLX runs {share:.0%} of the work: {why}." for why, share in shares)

    def verdict(self) -> Verdict:
        return self._policy.verdict()

    @property
    def is_racing(self) -> bool:
        return self._policy.is_racing

    def rivals(self, positional: Sequence[Any], named: Arguments) -> Rivals:
        call = self.parameters.call(
            self.by_name(positional, named), lambda x: isinstance(x, mx.array)
        )

        def plain(arrays: Mapping[str, mx.array]) -> list[mx.array]:
            positional, named = call.arguments(arrays.values())
            return _all_results(self.code(*positional, **named))

        rivals: Rivals = {**plain_and_compiled(plain, call.arrays)}
        if self._log.keeps_state:
            rivals[COMPILED] = "a trace would leave its placeholders in the state"
        if self._policy.needs_memory:
            rivals = dict.fromkeys(rivals, self.verdict().reason)
        return rivals | {OURS: lambda: _all_results(self.call(positional, named))}

    def needing_float32(self, sample: Arguments) -> dict[str, str]:
        planned = self._rehearsed(sample, Rehearsal)
        found = (plans.needing_float32(inputs) for plans, inputs in planned)
        return {name: reason for reasons in found for name, reason in reasons.items()}

    def _rehearsed(self, given: Arguments, kind: type[Rehearsal]) -> list[tuple[Plans, Arguments]]:
        """Run the code on copies of the arguments, with no effect on them or on random draws."""
        call = self.parameters.call(given, lambda x: isinstance(x, mx.array))
        mx.eval(list(call.arrays.values()))
        copies = {id(x): frozen(x) for x in call.arrays.values()}
        positional, named = call.arguments(copies[id(x)] for x in call.arrays.values())
        copied = self.by_name(positional, named)
        visit = self._visit(copied, is_rehearsal=True)
        rehearsal = kind(self._original, self._segments, copied, visit)

        def rehearse(unused: mx.array) -> mx.array:
            result = self._captured(rehearsal, partial(self.code, *positional, **named), True)
            if type(result) is GeneratorType:
                deque(self._generated(rehearsal, result), maxlen=0)
            rehearsal.fit_in_memory()
            self._log.add(self._log.call_of(given), result, rehearsal)
            return unused

        with keeping_the_random_state():
            # Only while it exports can a machine without Metal build the graph of a Metal kernel.
            mx.export_function(lambda _: None, rehearse, mx.array(0))
        if refusal := rehearsal.refusal():
            raise UnsupportedError(f"{self.name} cannot be planned as a whole: {refusal}")
        if visit:
            visit.end(has_run=False)
        return rehearsal.planned

    def input_types(self) -> Mapping[str, TensorType]:
        return self._log.input_types()

    def output_types(self) -> Mapping[str, TensorType | None]:
        return self._log.output_types()

    def weight_types(self) -> dict[str, TensorType]:
        return types_of({name: x.array for name, x in self._original.holdings().places.items()})

    def source_graphs(self) -> list[Graph]:
        return self._segments.graphs()

    def assign(self, values: Mapping[str, Value]) -> None:
        self._change({name: frozen(to_mlx(x)) for name, x in values.items()}, self.adapters)

    def adapt(self, adapters: Adapters) -> None:
        self._change({}, adapters)

    def _change(self, values: Mapping[str, mx.array], adapters: Adapters) -> None:
        with self._call_ended:  # so that a call on another thread sees all of it or none
            self._call_ended.wait_for(lambda: {*self._calling} <= {threading.get_ident()})
        before = self._original.holdings()  # which keeps the old weights' plans for `follow`
        with self._segments.lock:
            self.weights.change(before, values, adapters, self.source_graphs())
            places, self._names_nodes = self._original.holdings().places, True
            old = {name: place.array for name, place in before.places.items()}
            self._segments.follow(
                {k: x for k, x in places.items() if k in values or x.array is not old.get(k)}
            )

    def saved(self) -> Traces:
        weights: dict[str, Constant] = {}
        traces = []
        for call in self._log.calls_to_save():
            holdings = self._original.holdings(self.by_name(*call.arguments(call.arrays.values())))
            traces.append(traced(self.code, call, holdings, weights))
        return Traces(self.parameters, tuple(traces))

    def with_setup(self, setup: Setup) -> Runner:
        runner = LiveRunner(self.code, self.parameters, setup, self.weights)
        runner._log = self._log.without_plans()
        return runner

    def description(self) -> str:
        return f"of {self.name} {super().description() if self.input_types() else 'not called yet'}"


def _all_results(result: Any) -> list[mx.array]:
    results_of(
        list(result) if type(result) is GeneratorType else result, arrays := dict[str, mx.array]()
    )
    return list(arrays.values())


def _arrays_of(given: Arguments) -> list[mx.array]:
    return arrays_in([x for x in given.values() if type(x) in (mx.array, list, tuple, dict)])


def _unpickled(
    kind: type[LiveModel], code: Any, parameters: Parameters, setup: Any, weights: ModuleWeights
) -> Model:
    return kind(LiveRunner(code, parameters, unpacked_setup(*setup), weights))
