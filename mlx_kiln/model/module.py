"""A compiled module, which can stand wherever the module did."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from types import MethodType
from typing import Any

from mlx.nn.layers.base import Module

from mlx_kiln.frontends.tracing.calls import Parameters
from mlx_kiln.model.live import LiveModel, LiveRunner
from mlx_kiln.model.setup import Setup
from mlx_kiln.weights.modules import ModuleWeights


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
        return type(self.original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_methods" not in vars(self):
            raise AttributeError(name)
        value = getattr(self.original, name)
        is_own_method = isinstance(value, MethodType) and not hasattr(Module, name)
        if callable(self.original) or not is_own_method or name.startswith("_"):
            return value
        if name not in self._methods:
            self._methods[name] = LiveModel(self._runner.for_method(value))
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


def live_model(code: Any, static: Collection[str | int], setup: Setup) -> LiveModel:
    """Of an MLX module, method or function, or of a model that was made from one."""
    weights = ModuleWeights()
    if isinstance(code, LiveModel):
        code, weights = code.original, code._runner.weights
    runner = LiveRunner(code, Parameters.of(code, static), setup, weights)
    return LiveModule(runner) if isinstance(code, Module) else LiveModel(runner)
