"""Compiles an autoencoder's `encode` or `decode` by the modules that it calls.

Such a method often loops over frames or tiles. Dynamo would unroll the loop, which takes minutes
and gives a graph that serves one size. Traced alone, the decoder's graphs serve every part.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any

import torch

from mlx_kiln.frontends.pytorch.backend import compiled_function
from mlx_kiln.frontends.pytorch.lowering import Function
from mlx_kiln.frontends.pytorch.segments import Planner

HALVES = {"encode": "encoder", "decode": "decoder"}
"""The methods that pipelines call on an autoencoder, each with the child that does its work."""
_OVERRIDE = "_compiled_call_impl"
"""Where `torch.nn.Module.compile` puts what a call of the module runs."""


def calls_a_half(source: Any) -> bool:
    """Whether it is such a method, of a module with that child."""
    if not isinstance(source, MethodType):
        return False
    for method, half in HALVES.items():
        if source.__func__ is getattr(source.__self__.__class__, method, None):
            return _has_forward(getattr(source.__self__, half, None))
    return False


def compiled_by_children(method: Any, planner: Planner) -> Function:
    """The method as PyTorch runs it, but for its calls of its module's children."""
    owner: torch.nn.Module = method.__self__

    @cache
    def traced(name: str) -> Function:
        return compiled_function(lambda *x, **y: getattr(owner, name)(*x, **y), planner)

    def call_child(name: str, /, *positional: Any, **named: Any) -> Any:
        with _overriding(dict.fromkeys(owner.children())):
            return traced(name)(*positional, **named)

    def call(*positional: Any, **named: Any) -> Any:
        with _overriding({x: partial(call_child, name) for name, x in owner.named_children()}):
            return method(*positional, **named)

    return call


def _has_forward(child: Any) -> bool:
    """A list of modules has none."""
    return isinstance(child, torch.nn.Module) and type(child).forward is not torch.nn.Module.forward


@contextmanager
def _overriding(calls: Mapping[torch.nn.Module, Function | None]) -> Iterator[None]:
    """Meanwhile, calling each module runs its function, or with None its own code."""
    before = {module: vars(module).get(_OVERRIDE) for module in calls}
    for module, function in calls.items():
        vars(module)[_OVERRIDE] = function
    try:
        yield
    finally:
        for module, function in before.items():
            vars(module)[_OVERRIDE] = function
