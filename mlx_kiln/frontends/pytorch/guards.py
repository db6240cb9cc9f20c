"""Guards on what Dynamo takes as fixed: the methods of modules' classes, and global hooks."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.nn.modules import module as modules

_GLOBAL_HOOKS = (modules._global_forward_pre_hooks, modules._global_forward_hooks)


class _Watch:
    def __init__(self, methods: dict[tuple[type, str], Any]) -> None:
        self._methods, self._hooks = methods, _hook_handles()

    @property
    def is_unchanged(self) -> bool:
        found = (getattr(kind, name, None) is old for (kind, name), old in self._methods.items())
        return all(found) and self._hooks == _hook_handles()


def guard_methods_and_hooks() -> None:
    """Make the trace that Dynamo is finishing depend on its modules' methods and global hooks."""
    output = InstructionTranslator.current_tx().output
    traced = set(TracingContext.get_traced_code() or ())
    kinds = set(map(type, output.side_effects.keepalive))  # of the objects that the trace has read
    methods = {
        (kind, name): getattr(kind, name)
        for kind in kinds
        if issubclass(kind, torch.nn.Module)
        for name, function in _functions(kind)
        if function.__code__ in traced
    }
    name = output.install_global("__kiln_watch", _Watch(methods))
    source = AttrSource(GlobalSource(name), "is_unchanged")
    install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))


def _functions(kind: type) -> Iterator[tuple[str, FunctionType]]:
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    return ((name, x) for name, x in members if isinstance(x, FunctionType))


def _hook_handles() -> list[int]:
    return [handle for hooks in _GLOBAL_HOOKS for handle in hooks]
