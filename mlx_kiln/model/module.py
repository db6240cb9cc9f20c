"""A compiled module, which can stand wherever the module did."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from types import MethodType
from typing import Any

from mlx.nn.layers.base import Module

from mlx_kiln.errors import InputError
from mlx_kiln.frontends.mlx import MlxTracer
from mlx_kiln.frontends.tracing.calls import Parameters, Traces
from mlx_kiln.frontends.tracing.tracer import Tracer
from mlx_kiln.model.base import Adapters
from mlx_kiln.model.live import LiveModel
from mlx_kiln.model.setup import Setup


class LiveModule(LiveModel):
    """What is not its own is the module's: attributes, methods and children.

    A module that cannot be called has its own methods compiled instead, such as `decode`.
    """

    def __init__(
        self, tracer: Tracer, parameters: Parameters, setup: Setup, adapters: Adapters
    ) -> None:
        super().__init__(tracer, parameters, setup, adapters)
        self._methods: dict[str, LiveModel] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So a parent takes it for a child, and its `update` and `nn.quantize` still reach it."""
        return type(self.original) if self._tracer.is_mlx else type(self)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if not callable(self.original):
            own = [
                x for x in dir(type(self.original)) if isinstance(getattr(self, x, None), LiveModel)
            ]
            raise InputError(f"{self._name} cannot be called: call one of its methods, {own}")
        return super().__call__(*positional, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_methods" not in vars(self):
            raise AttributeError(name)
        value = getattr(self.original, name)
        is_own_method = isinstance(value, MethodType) and not hasattr(Module, name)
        if callable(self.original) or not is_own_method or name.startswith("_"):
            return value
        if name not in self._methods:
            parameters = replace(Parameters.of(value, ()), static=self._parameters.static)
            self._methods[name] = LiveModel(
                MlxTracer(value), parameters, self._setup, self._adapters
            )
            self._methods[name]._lock = self._lock  # which `update` holds
        return self._methods[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_methods" not in vars(self):
            super().__setattr__(name, value)
        else:
            setattr(self.original, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.original[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.original[key] = value

    def __contains__(self, key: Any) -> bool:
        return key in self.original

    def __iter__(self) -> Iterator[Any]:
        yield from self.original

    def __len__(self) -> int:
        return len(self.original)

    def __bool__(self) -> bool:
        return True

    def _saved(self) -> Traces:
        if not callable(self.original):
            raise InputError(f"{self._name} cannot be called: save one of its methods")
        return super()._saved()

    def _adapt(self, adapters: Adapters) -> None:
        super()._adapt(adapters)
        for method in self._methods.values():
            method._adapt(adapters)
