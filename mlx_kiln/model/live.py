"""A model that is traced from a module or a function, and that follows it."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.errors import FallbackWarning, InputError, ModelError, UnsupportedError
from mlx_kiln.frontends.mlx.recording import ReadsValuesError, check_not_traced, is_recording
from mlx_kiln.frontends.mlx.tracer import KeepsStateError, TracedWeightsError
from mlx_kiln.frontends.sources import tracer_for
from mlx_kiln.frontends.tracing.calls import (
    RESULT,
    Call,
    Parameters,
    Trace,
    Traces,
    UntraceableError,
)
from mlx_kiln.frontends.tracing.forms import taken_apart
from mlx_kiln.frontends.tracing.tracer import Check, Tracer
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.tracing import is_from_tracing
from mlx_kiln.ir.types import Value
from mlx_kiln.model.base import Model
from mlx_kiln.model.pickling import packed_setup, unpacked_setup
from mlx_kiln.model.plans import Plans, Shapes
from mlx_kiln.model.recent import Recent
from mlx_kiln.model.runner import Adapters, Runner
from mlx_kiln.model.setup import Setup
from mlx_kiln.model.traced import Planned, TracedRunner
from mlx_kiln.runtime.inputs import as_given
from mlx_kiln.weights.adapters import layer_paths
from mlx_kiln.weights.values import listed


@dataclass(frozen=True)
class _Entry:
    """What is known of one kind of call. Without `planned` or a `refusal`, it is to be traced."""

    call: Call
    """With zeros for its arrays, which take no memory."""
    is_current: Check = lambda: False
    trace: Trace | None = None
    planned: Planned | None = None
    refusal: str = ""

    @property
    def stages(self) -> list[Compiled]:
        return self.planned.plans.first_stages if self.planned else []


class LiveModel(Model):
    _runner: LiveRunner

    @property
    def original(self) -> Any:
        """The module, method or function that was compiled."""
        return self._runner.original

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """So that `compile` can decorate a method."""
        is_bound = instance is not None and isinstance(self.original, FunctionType)
        return MethodType(self, instance) if is_bound else self

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), *self._runner.__reduce__())


class LiveRunner(TracedRunner):
    def __init__(
        self, tracer: Tracer, parameters: Parameters, setup: Setup, adapters: Adapters
    ) -> None:
        super().__init__(parameters, setup, adapters)
        self._tracer, self.keeps_floats = tracer, tracer.is_mlx
        self._entries: Recent[Hashable, _Entry] = Recent(lambda entry: entry.stages)
        self.methods: list[LiveRunner] = []
        self._warned: set[str] = set()
        self._stateful_calls, self._state_reason = 0, ""

    @property
    def original(self) -> Any:
        """The module, method or function that was compiled."""
        return self._tracer.original

    def call(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if is_recording.get() and self._tracer.is_mlx and not self.adapters:
            return self.original(*positional, **named)  # as part of a larger trace
        check_not_traced()
        call = self._call(given := self.by_name(positional, named))
        try:
            return self._running(call)
        except (TypeError, AttributeError) as error:
            if not self._tracer.is_mlx or self.adapters or not self._holds_numpy(given):
                raise
            reason = UntraceableError(f"it needs a NumPy argument as such ({type(error).__name__})")
        except UntraceableError as refusal:
            if self.adapters:
                raise UnsupportedError(
                    f"the model cannot run with adapters: {refusal}"
                ) from refusal
            reason = refusal
        result = self.original(*positional, **named)
        if not (isinstance(reason, KeepsStateError) and self._has_settled(call)):
            self._warn(reason)
        return result

    def run(self, inputs: Mapping[str, Any]) -> dict[str, mx.array]:
        outputs: dict[str, mx.array] = {}
        result = self.call((), inputs)
        taken_apart(result, RESULT, outputs, lambda value: isinstance(value, mx.array))
        return outputs

    def __reduce__(self) -> tuple[Any, ...]:
        parts = self._tracer.pickled(), self._parameters, packed_setup(self.setup), self.adapters
        return _unpickled, (type(self), *parts)

    def _running(self, call: Call) -> Any:
        planned = self._planned_for(call)
        try:
            return planned.result(call.arrays.values())
        except UnsupportedError as error:
            if self._tracer.is_mlx and _is_under_a_transform(error):
                raise UntraceableError(str(error)) from error
            raise

    def _call(self, given: Mapping[str, Any]) -> Call:
        call = self._parameters.call(given, self._tracer.is_array)
        if all(isinstance(x, mx.array) for x in call.arrays.values()):
            return call
        return replace(call, arrays={name: _input(x, name) for name, x in call.arrays.items()})

    def _holds_numpy(self, given: Mapping[str, Any]) -> bool:
        arrays = self._parameters.call(given, self._tracer.is_array).arrays
        return any(isinstance(x, np.ndarray) for x in arrays.values())

    def _planned_for(self, call: Call) -> Planned:
        key = call.key
        with self.lock:
            entry = self._entries.get(key)
            if not (entry and entry.is_current()):
                entry = self._entries.put(key, self._traced_anew(call, entry))
        if entry.planned is None:
            raise UntraceableError(entry.refusal)
        return entry.planned

    def _traced_anew(self, call: Call, old: _Entry | None) -> _Entry:
        zeros = {name: mx.zeros(x.shape, x.dtype) for name, x in call.arrays.items()}
        call, earlier = replace(call, arrays=zeros), old.planned if old else None
        self._hold_back_if_stateful()
        try:
            trace, is_current = self._tracer.trace(call, old.trace if old else None)
            planned = Planned.of(trace, self.setup, self.adapters, earlier)
            planned.plans.planned({})
        except KeepsStateError as error:
            self._stateful_calls, self._state_reason = self._stateful_calls + 1, str(error)
            raise
        except (TracedWeightsError, ReadsValuesError):
            raise
        except (ModelError, UnsupportedError) as error:
            if not self._tracer.is_mlx:
                raise
            watch = self._tracer.watch(call)
            return _Entry(call, lambda: watch.is_current, refusal=str(error))
        self._stateful_calls = 0
        if old:
            self._forget_stale()
        if self.adapters:
            self._check_adapted_layers(trace)
        return _Entry(call, is_current, trace, planned)

    def _check_adapted_layers(self, trace: Trace) -> None:
        paths = {path for adapter in self.adapters.values() for path in adapter.layers}
        if gone := paths - layer_paths(self.weight_types(), [trace.graph]):
            message = f"an adapter no longer changes {listed(sorted(gone))}, which the module lacks"
            warnings.warn(message, stacklevel=6)

    def _hold_back_if_stateful(self) -> None:
        """A model that keeps state is tried again ever more rarely, in case it has stopped."""
        if (count := self._stateful_calls) & (count - 1):
            self._stateful_calls += 1
            raise KeepsStateError(self._state_reason)

    def _has_settled(self, call: Call) -> bool:
        """Whether only the first call changes the model, as one that fills a cache does."""
        if self._stateful_calls > 1:
            return False
        try:
            self._planned_for(call)
        except UntraceableError:
            return False
        return True

    def _forget_stale(self) -> None:
        """So that no plan for another shape keeps the old weights in memory."""
        for key, entry in self._entries.items():
            if not entry.is_current():
                trace = None if self._tracer.is_mlx else entry.trace  # an export takes seconds
                self._entries.put(key, _Entry(entry.call, trace=trace))

    def _warn(self, refusal: UntraceableError) -> None:
        if str(refusal) not in self._warned:
            self._warned.add(str(refusal))
            message = f"{self._name} runs on MLX as it is, and is not compiled: {refusal}"
            warnings.warn(message, FallbackWarning, stacklevel=4)

    @property
    def _name(self) -> str:
        return str(getattr(self.original, "__qualname__", type(self.original).__name__))

    def description(self) -> str:
        traced = super().description() if self._traced() else "not traced yet"
        return f"of {self._name} {traced}"

    def _traced(self) -> Sequence[Planned]:
        return [entry.planned for _, entry in self._entries.items() if entry.planned]

    def saved(self) -> Traces:
        calls = [entry.call for _, entry in self._entries.items()]
        for call in calls:
            self._planned_for(call)
        return super().saved()

    def weight_types(self) -> dict[str, TensorType]:
        return self._tracer.weight_types()

    def bound(self, given: Mapping[str, Any]) -> tuple[Plans, Mapping[str, Any]]:
        planned = self._planned_for(call := self._call(given))
        return planned.plans, planned.inputs(call.arrays.values())

    def shaped(self, given: Mapping[str, Any]) -> tuple[Plans, Shapes]:
        """What is left out is as in the last call. A shape takes its type, or the weights'."""
        last = next((entry.call for _, entry in reversed(self._entries.items())), None)
        if not (given or last) and self._parameters.positional:
            raise InputError("nothing has been traced yet: give `plan` a call's arrays or shapes")
        before = self.by_name(*last.arguments(last.arrays.values())) if last else {}
        arguments = dict(before)
        for name, value in given.items():
            old = before.get(name)
            is_first = old is None and (name == self._parameters.name_at(0) or _all_shapes(given))
            if _is_shape(value) and (isinstance(old, mx.array) or is_first):
                value = mx.zeros(value, self._usual_type() if old is None else old.dtype)
            arguments[name] = value
        return self._planned_for(self._call(arguments)).plans, {}

    def _usual_type(self) -> mx.Dtype:
        floats = (x.dtype for x in self.weight_types().values() if x.dtype.is_float)
        return next(floats, DType.f32).mlx

    def assign(self, values: Mapping[str, Value]) -> None:
        self._tracer.assign(values)

    def adapt(self, adapters: Adapters) -> None:
        entries = [
            (key, replace(x, planned=Planned.of(x.planned.trace, self.setup, adapters, x.planned)))
            for key, x in self._entries.items()
            if x.planned
        ]
        for key, entry in entries:
            self._entries.put(key, entry)
        self.adapters = adapters
        for method in self.methods:
            method.adapt(adapters)

    def with_setup(self, setup: Setup) -> Runner:
        model = type(self)(self._tracer, self._parameters, setup, self.adapters)
        for key, entry in self._entries.items():
            model._entries.put(key, _Entry(entry.call, trace=entry.trace))
        return model


def _input(value: Any, name: str) -> mx.array:
    """NumPy's float64 is its default, and not a choice."""
    array = as_given(value, f"the input {name!r}")
    is_default = isinstance(value, np.ndarray) and array.dtype == mx.float64
    return array.astype(mx.float32, stream=mx.cpu) if is_default else array


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(n, int | np.integer) for n in value)


def _all_shapes(given: Mapping[str, Any]) -> bool:
    return all(map(_is_shape, given.values()))


def _is_under_a_transform(error: BaseException) -> bool:
    return isinstance(error.__cause__, ValueError) and is_from_tracing(error.__cause__)


def _rebuilt(kind: type[Model], make: Any, parts: Any) -> Model:
    return kind(make(*parts))


def _unpickled(
    kind: type[LiveRunner], source: Any, parameters: Parameters, setup: Any, adapters: Adapters
) -> Runner:
    original, values = source
    tracer = tracer_for(original)
    assert tracer is not None
    if values:
        tracer.assign(values)
    return kind(tracer, parameters, unpacked_setup(*setup), adapters)
