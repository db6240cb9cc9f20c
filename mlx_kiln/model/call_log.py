"""The kinds of call that an MLX function has had, for `inputs`, `outputs`, `plan` and `save`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import ref

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import InputError, UnsupportedError
from mlx_kiln.frontends.mlx.tracer import is_input, results_of
from mlx_kiln.frontends.tracing.calls import Call, Parameters
from mlx_kiln.frontends.tracing.forms import Fixed, with_fixed
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.types import merged_types
from mlx_kiln.model.capture import Capture
from mlx_kiln.model.plans import Plans

_MOST_CALLS = 2**10


@dataclass
class _Entry:
    """One kind of call. It holds no array of the caller's, and other objects only weakly."""

    call: Call
    """With a type in place of each array."""
    outputs: dict[str, TensorType]


class CallLog:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._entries: dict[Hashable, _Entry] = {}
        self._signatures: set[int] = set()
        self.keeps_state = False
        self.left: dict[str, float] = {}
        """The share of the last call's work that was left to MLX, by the reason."""
        self._last_plans: list[ref[Plans]] = []

    def call_of(self, given: Mapping[str, Any]) -> Call | None:
        """The arguments in the form that is kept. None if no file could hold them."""
        with suppress(RecursionError, TypeError, ValueError):
            call = self._parameters.call(given, is_input)
            forms = {name: with_fixed(form, _weakened) for name, form in call.forms.items()}
            types = {name: (x.shape, _mlx_type(x)) for name, x in call.arrays.items()}
            return Call(forms, call.positional, types)
        return None

    def is_new(self, call: Call | None) -> bool:
        """Whether no earlier call had arrays of these shapes and types."""
        return not call or hash(tuple(call.arrays.items())) not in self._signatures

    def note_plans(self, plans: Sequence[Plans]) -> None:
        """Take these for the last call's."""
        self._last_plans, self.left = list(map(ref, plans)), {}

    def add(self, call: Call | None, result: Any, capture: Capture | None) -> None:
        """A call that was not read is taken to keep state if the last that was read did."""
        self._last_plans = capture.plans if capture else []
        self.left = capture.left() if capture else {}
        self.keeps_state = capture.keeps_state if capture else self.keeps_state
        if call is None:
            return
        self._signatures.add(hash(tuple(call.arrays.items())))
        arrays: dict[str, mx.array] = {}
        with suppress(RecursionError, TypeError, ValueError):
            results_of(result, arrays)
        key = tuple(call.forms.items()), tuple(call.arrays.values())
        self._entries.pop(key, None)
        self._entries[key] = _Entry(call, types_of(arrays))
        if len(self._entries) > _MOST_CALLS:
            self._entries.pop(next(iter(self._entries)), None)

    def last_plans(self) -> list[Plans]:
        """Those of the last call, unless one has since been replaced."""
        plans = [x for each in self._last_plans if (x := each())]
        return plans if len(plans) == len(self._last_plans) else []

    def without_plans(self) -> CallLog:
        log = CallLog(self._parameters)
        log._entries, log.keeps_state = dict(self._entries), self.keeps_state
        return log

    def input_types(self) -> dict[str, TensorType]:
        return merged_types([types_of(_zeros(x.call)) for x in list(self._entries.values())])

    def output_types(self) -> dict[str, TensorType]:
        return merged_types([entry.outputs for entry in list(self._entries.values())])

    def completed(self, given: Mapping[str, Any], usual: mx.Dtype) -> dict[str, Any]:
        """Arguments with zeros for each shape, and whatever is left out as in the last call."""
        last = next((_revived(x.call) for x in reversed(self._entries.values())), None)
        if not (given or last) and self._parameters.positional:
            raise InputError("there is no call to go by: give `plan` a call's arrays or shapes")
        arguments = self._parameters.by_name(*last.arguments(last.arrays.values())) if last else {}
        are_shapes = all(map(_is_shape, given.values()))
        for name, value in given.items():
            old = arguments.get(name)
            is_first = old is None and (name == self._parameters.name_at(0) or are_shapes)
            if _is_shape(value) and (isinstance(old, mx.array) or is_first):
                value = _zero(tuple(value), usual if old is None else old.dtype)
            arguments[name] = value
        return arguments

    def calls_to_save(self) -> list[Call]:
        entries = list(self._entries.values())
        if self.keeps_state:
            raise UnsupportedError(
                "a model that keeps state cannot be saved, and its last call changed what it holds"
            )
        if not (calls := [call for x in entries if (call := _revived(x.call))]):
            raise InputError(
                "nothing has been traced yet: call the model, or `plan` it, first, and keep any "
                "object among its arguments until it is saved"
            )
        return calls


def types_of(arrays: Mapping[str, mx.array]) -> dict[str, TensorType]:
    real = {name: x for name, x in arrays.items() if x.dtype != mx.complex64}
    return {name: TensorType(DType.of(x), x.shape) for name, x in real.items()}


def _mlx_type(array: Any) -> mx.Dtype:
    dtype: mx.Dtype = (array if isinstance(array, mx.array) else mx.array(array.flat[:0])).dtype
    return dtype


def _zero(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """It takes no memory."""
    return mx.broadcast_to(mx.array(0, dtype), shape, stream=mx.cpu)


def _zeros(call: Call) -> dict[str, mx.array]:
    return {name: _zero(*type_) for name, type_ in call.arrays.items()}


def _weakened(fixed: Fixed) -> Fixed:
    if not fixed.is_by_identity:
        return fixed
    try:
        return replace(fixed, value=ref(fixed.value))
    except TypeError:
        return replace(fixed, value=lambda: None)


def _revived(call: Call) -> Call | None:
    """The call, with zeros for its arrays. None if an object among its arguments is gone."""
    objects = []

    def strengthened(fixed: Fixed) -> Fixed:
        if fixed.is_by_identity:
            objects.append((fixed := replace(fixed, value=fixed.value())).value)
        return fixed

    forms = {name: with_fixed(form, strengthened) for name, form in call.forms.items()}
    return None if any(x is None for x in objects) else Call(forms, call.positional, _zeros(call))


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(n, int | np.integer) for n in value)
