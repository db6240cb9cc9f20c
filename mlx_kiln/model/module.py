"""A compiled module, which can stand wherever the module did."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from types import MethodType
from typing import Any

from mlx.nn.layers.base import Module

from mlx_kiln.errors import InputError
from mlx_kiln.frontends.mlx import MlxTracer
from mlx_kiln.frontends.tracing.calls import Parameters
from mlx_kiln.model.live import LiveModel, LiveRunner


class LiveModule(LiveModel):
    """What is not its own is the module's: attributes, methods and children.

    A module that cannot be called has its own methods compiled instead, such as `decode`.
    """

    def __init__(self, runner: LiveRunner) -> None:
        super().__init__(runner)
        self._methods: dict[str, LiveModel] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So a parent takes it for a child, and its `update` and `nn.quantize` still reach it."""
        return type(self.original) if self._runner._tracer.is_mlx else type(self)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        if not callable(self.original):
            own = [
                x for x in dir(type(self.original)) if isinstance(getattr(self, x, None), LiveModel)
            ]
            raise InputError(
                f"{self._runner._name} cannot be called: call one of its methods, {own}"
            )
        return super().__call__(*positional, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_methods" not in vars(self):
            raise AttributeError(name)
        value = getattr(self.original, name)
        is_own_method = isinstance(value, MethodType) and not hasattr(Module, name)
        if callable(self.original) or not is_own_method or name.startswith("_"):
            return value
        if name not in self._methods:
            runner = self._runner
            parameters = replace(Parameters.of(value, ()), static=runner._parameters.static)
            method = LiveRunner(MlxTracer(value), parameters, runner.setup, runner.adapters)
            runner.methods.append(method)
            method.lock, self._methods[name] = runner.lock, LiveModel(method)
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
