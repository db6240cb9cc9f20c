"""A module that stands wherever another did, and differs from it only in how it is called."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

_SHARED = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training")


class Proxy(torch.nn.Module):
    """Its weights, children, attributes and `state_dict` are the original's own."""

    def __init__(self, original: torch.nn.Module) -> None:
        blank = vars(torch.nn.Module())
        vars(self).update({k: x for k, x in blank.items() if k not in _SHARED}, original=original)
        vars(self)["__module__"] = original.__module__  # a saved pipeline names its library

    original: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries ask `isinstance` of their parts."""
        return type(self.original)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "original" not in vars(self):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name == "forward":
            vars(self)[name] = value
        else:
            setattr(self.original, name, value)

    def __delattr__(self, name: str) -> None:
        if vars(self).pop(name, self) is self:
            delattr(self.original, name)

    def train(self, mode: bool = True) -> Self:
        self.original.train(mode)
        return self

    def apply(self, fn: Callable[[torch.nn.Module], None]) -> Self:
        self.original.apply(fn)
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        self.original._apply(fn, *(() if recurse else (False,)))
        return self

    def state_dict(self, *positional: Any, **named: Any) -> Any:
        return self.original.state_dict(*positional, **named)

    def _load_from_state_dict(self, *positional: Any, **named: Any) -> None:
        self.original._load_from_state_dict(*positional, **named)

    def __getitem__(self, key: Any) -> Any:
        return self.original[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.original[key] = value

    def __iter__(self) -> Iterator[Any]:
        yield from self.original

    def __len__(self) -> int:
        return len(self.original)

    def __bool__(self) -> bool:
        return True
