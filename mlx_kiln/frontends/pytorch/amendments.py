"""Changes to what Dynamo traces. Importing this makes them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

_MOST_FILLS = 64
"""Traced, each makes the whole tensor anew. A mask of 1,200 rows would take a minute."""
_fills: ContextVar[WeakKeyDictionary[Any, int] | None] = ContextVar("fills", default=None)
"""For each call that is being traced, how often it has set a part of a tensor to a number."""
_traced_setitem = TensorVariable.method___setitem__
_traced_checkpoint = CheckpointHigherOrderVariable._call_function


@contextmanager
def leaving_long_fills() -> Iterator[None]:
    """Meanwhile, PyTorch runs a function that fills a tensor piece by piece, as for a mask."""
    token = _fills.set(WeakKeyDictionary())
    try:
        yield
    finally:
        _fills.reset(token)


def _setitem(tensor: TensorVariable, call: Any, key: Any, value: Any) -> Any:
    if (fills := _fills.get()) is not None and isinstance(value, ConstantVariable):
        fills[call] = fills.get(call, 0) + 1
        if fills[call] > _MOST_FILLS:
            raise Unsupported(f"a tensor is filled in over {_MOST_FILLS} pieces")
    return _traced_setitem(tensor, call, key, value)


def _equals(tensor: TensorVariable, call: Any, other: Any) -> Any:
    """No tensor equals a string. None leaves any other comparison to Dynamo."""
    is_text = isinstance(other, ConstantVariable) and isinstance(other.value, str)
    return ConstantVariable.create(False) if is_text else None


def _checkpoint(variable: Any, call: Any, given: Any, named: Any) -> Any:
    """Untraced, a reentrant one gives no gradient at all unless an argument needs one."""
    is_reentrant = "use_reentrant" not in named or named["use_reentrant"].as_python_constant()
    is_tracked = any(getattr(x.realize(), "requires_grad", False) for x in given[1:])
    if is_reentrant and torch.is_grad_enabled() and not is_tracked:
        raise Unsupported("no argument of a reentrant checkpoint needs a gradient")
    return _traced_checkpoint(variable, call, given, named)


CheckpointHigherOrderVariable._call_function = _checkpoint  # type: ignore[method-assign, assignment]
TensorVariable.method___setitem__ = _setitem  # type: ignore[method-assign, assignment]
if not hasattr(TensorVariable, "method___eq__"):
    # PyTorch 2.11 would break the graph at `cache == "Rep"`, in each chunk of diffusers' Wan.
    TensorVariable.method___eq__ = _equals  # type: ignore[attr-defined]
