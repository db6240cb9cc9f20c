"""Tells whether a weight's memory is lent through DLPack, whose writes PyTorch does not see.

An export leaves no mark but a reference, from outside Python, to some tensor on that memory.
Tensors that only Python holds, as in a `state_dict`, are harmless.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch

from mlx_kiln.frontends.pytorch.tensors import storage_of, users_of_storage

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_count: Callable[[torch.Tensor], int] = torch.Tensor._use_count  # type: ignore[attr-defined]
"""Of the references to a tensor. All of Python's count as one."""


class _Sharers(NamedTuple):
    """The tensors on one storage, and how many of them Python cannot see."""

    tensors: list[weakref.ref[torch.Tensor]]
    hidden: int


_NONE = _Sharers([], 0)
_found: dict[int, _Sharers] = {}
"""By storage, from the last search."""
_references: ContextVar[Mapping[int, int]] = ContextVar("references")


@contextmanager
def discounting_references(weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Meanwhile, new references to these are no loans. An autograd function takes several."""
    token = _references.set({id(x): _count(x) for x in weights})
    try:
        yield
    finally:
        _references.reset(token)


def is_lent(weight: torch.Tensor, *, may_search: bool = True) -> bool:
    """A tensor that autograd has saved counts too, until it is let go."""
    tensors, hidden = _sharers(weight)
    if may_search and users_of_storage(weight) not in (len(tensors), len(tensors) + hidden):
        _search({*_PLAIN, type(weight)})
        tensors, _ = _sharers(weight)
    references = _references.get({})
    return any(
        references.get(id(x), _count(x)) > 1 + sum(y._base is x for y in tensors)
        for x in tensors
        if not x.requires_grad  # which `__dlpack__` refuses
    )


def _sharers(weight: torch.Tensor) -> tuple[list[torch.Tensor], int]:
    known = _found.get(storage := storage_of(weight), _NONE)
    others = (x for each in known.tensors if (x := each()) is not None and x is not weight)
    return [weight, *(x for x in others if storage_of(x) == storage)], known.hidden


def _search(kinds: Container[type]) -> None:
    """Find the tensors that share a storage, among all of Python's objects."""
    groups: dict[int, list[torch.Tensor]] = {}
    for x in gc.get_objects():
        is_plain = type(x) in kinds and x.layout is torch.strided and torch._C._has_storage(x)
        if is_plain and users_of_storage(x) > 1:
            groups.setdefault(storage_of(x), []).append(x)
    _found.clear()
    for storage, tensors in groups.items():
        hidden = users_of_storage(tensors[0]) - len(tensors)
        _found[storage] = _Sharers(list(map(weakref.ref, tensors)), hidden)
