"""What a model needs from a frontend that traces."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mlx.core as mx

from mlx_kiln.frontends.tracing.calls import RESULT, Call, Trace, UntraceableError
from mlx_kiln.frontends.tracing.forms import Form, fixed_in, taken_apart
from mlx_kiln.frontends.tracing.watch import Watch
from mlx_kiln.ir import TensorType
from mlx_kiln.ir.types import Value

Check = Callable[[], bool]
"""Whether the model is still as it was at some moment."""


class Tracer(ABC):
    """Traces one live model, and keeps one constant for each of its weights."""

    tensor: type
    module: type
    is_mlx: bool
    """If so, the original can run in place of a trace, and a weight may change its float type."""

    def __init__(self, original: Any) -> None:
        self.original = original

    @property
    def function(self) -> Callable[..., Any]:
        """What has the signature of a call."""
        function: Callable[..., Any] = self.original
        return function

    def watch(self, call: Call | None = None) -> Watch:
        """Of the model, and of those arguments that may hold weights or state of their own."""
        forms = call.forms.items() if call else ()
        fixed = (pair for name, form in forms for pair in fixed_in(form, name))
        objects = [(name, each.value) for name, each in fixed if each.is_by_identity]
        return Watch([("", self.original), *objects], self.tensor, self.module)

    def results(self, result: Any, arrays: dict[str, Any]) -> Form:
        """Takes the tensors out of a result, also from objects such as a cache."""

        def holds_arrays(value: Any) -> bool:
            return bool(Watch([("", [value])], self.tensor, self.module).places)

        def opens(value: Any) -> bool:
            is_plain = hasattr(value, "__dict__") and not (
                callable(value) or isinstance(value, dict)
            )
            return is_plain and holds_arrays(value)

        try:
            form = taken_apart(result, RESULT, arrays, lambda x: isinstance(x, self.tensor), opens)
        except RecursionError:
            raise UntraceableError("its result refers to itself") from None
        for name, fixed in fixed_in(form, RESULT):
            if isinstance(fixed.value, Iterator) or holds_arrays(fixed.value):
                raise UntraceableError(f"its {name} is a {type(fixed.value).__name__}")
        return form

    def pickled(self) -> tuple[Any, Mapping[str, mx.array]]:
        """The model, and the values that were assigned without changing it."""
        return self.original, {}

    @abstractmethod
    def is_array(self, value: Any) -> bool:
        """Whether an argument is an input of the graph."""

    @abstractmethod
    def weight_types(self) -> dict[str, TensorType]: ...

    @abstractmethod
    def assign(self, values: Mapping[str, Value]) -> None:
        """Let the weights of these names have these values from now on."""

    @abstractmethod
    def trace(self, call: Call, earlier: Trace | None) -> tuple[Trace, Check]:
        """The call's arrays are MLX's. `earlier` is its trace from before the model changed."""
