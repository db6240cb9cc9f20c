"""Stands in for the functions that make MLX evaluate, while a captured call runs.

The stand-ins are in place for the whole process, and pass the calls of other threads straight on.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial, wraps
from typing import Any, Literal

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.mlx import spellings
from mlx_kiln.frontends.mlx.markers import marked_stop_gradient
from mlx_kiln.frontends.mlx.tape import frozen
from mlx_kiln.ir.constant import copied
from mlx_kiln.ir.tracing import is_under_a_transform

Cause = Literal["eval", "read", "opaque", "yield", "return"]
"""Why a segment ends. "opaque" is for the results of a function that cannot be imported."""
Hook = Callable[..., Any]
"""Takes the thread's listener, the real function and its arguments."""


class Listener(ABC):
    """Is told what the code of one thread asks of MLX."""

    is_dry = False
    """Whether the call is only planned or saved, so that nothing may run."""
    skips_eval = False
    keeps_stop_gradient = has_seen_a_gradient = False
    kept_score_bytes = 0
    """The total for the attentions that have been spelt out."""

    @abstractmethod
    def end_segment(self, arrays: Sequence[mx.array], cause: Cause = "eval") -> None:
        """MLX is about to evaluate these arrays."""

    def note_assignment(self, array: mx.array) -> None:  # noqa: B027
        """The array is about to get a value that a walk from the call may not find."""

    def note_sizes(self, op: str, operands: Sequence[mx.array], results: Any) -> None:  # noqa: B027
        """The code has added a product or a reduction to its graph."""

    def hidden_or_shown(
        self, hidden: Callable[[], Any], shown: Callable[[], Any], operands: Sequence[mx.array]
    ) -> Any:
        """Build a value as MLX would without us, which no tape can show, or so that one can."""
        return shown()


class _Thread(threading.local):
    listener: Listener | None = None


_SCORES_SHARE = 32
"""MLX's memory limit over the scores that a call may keep. Their gradients take as much again."""
_NESTS = (list, tuple, dict)
_thread, _lock = _Thread(), threading.RLock()
_replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}
"""The real function and its stand-in, by owner and name."""
_scopes = _building = 0
"""How many threads need the stand-ins, and how many need `mx.compile` to be off."""
_was_compiling = False
_awaiting: set[int] = set()
"""The ids of the arrays that a plan's results are meant for."""


def current_listener() -> Listener | None:
    return _thread.listener


def arrays_in(value: Any) -> list[mx.array]:
    """The arrays in nested lists, tuples and dicts."""
    if type(value) is mx.array:
        return [value]
    if not issubclass(type(value), _NESTS):
        return []
    values = dict.values(value) if isinstance(value, dict) else value
    return [array for x in values for array in arrays_in(x)]


def _evaluate(listener: Listener, real: Any, *args: Any) -> None:
    listener.end_segment(arrays_in(args))
    if not (listener.is_dry or listener.skips_eval):
        real(*args)


def _read(listener: Listener, real: Any, *args: Any, **named: Any) -> Any:
    if arrays := [x for x in args if type(x) is mx.array]:
        listener.end_segment(arrays, "read")
    return real(*args, **named)


def _run_apart(listener: Listener, real: Any, *args: Any, **named: Any) -> Any:
    listener.end_segment(arrays_in((args, named)))
    result = real(*args, **named)
    listener.end_segment(arrays_in(result), "opaque")
    return result


def _assign(listener: Listener, real: Any, array: mx.array, *args: Any) -> Any:
    listener.note_assignment(array)
    return real(array, *args)


def _iterate(listener: Listener, real: Any, x: mx.array) -> Any:
    """MLX's iterator hides the array, so reading each number would compute all of them again."""
    if x.ndim != 1:
        return real(x)
    listener.note_assignment(numbers := frozen(x))
    return (numbers[i] for i in range(len(numbers)))


def _contiguous(listener: Listener, real: Any, x: Any, *args: Any, **named: Any) -> Any:
    """The exporter refuses the real one. A copy is as contiguous, and a plan leaves it out."""
    if type(x) is not mx.array or x.size <= 1:
        return frozen(mx.array(x))
    return listener.hidden_or_shown(partial(real, x, *args, **named), partial(copied, x), [x])


def _cross_entropy(
    listener: Listener, real: Any, logits: mx.array, targets: mx.array, **named: Any
) -> Any:
    fused = real(logits, targets, **named)  # which checks the arguments
    spelt_out = partial(spellings.cross_entropy, logits, targets)
    return listener.hidden_or_shown(lambda: fused, spelt_out, [logits, targets])


def _attention(
    listener: Listener, real: Any, q: mx.array, k: mx.array, v: mx.array, **named: Any
) -> Any:
    """Spell it out if its gradient could not be exported, while there is room for its scores."""
    named["mask"] = spellings.exportable_mask(real, q, k, v, **named)
    result = real(q, k, v, **named)
    kept = listener.kept_score_bytes + spellings.score_bytes(q, k)
    has_room = is_under_a_transform() and _SCORES_SHARE * kept <= mx.get_memory_limit()
    is_plain = named.get("sinks") is None and not named.get("force_fused")
    if has_room and is_plain and spellings.has_a_fused_gradient(real, q, k, v, **named):
        listener.kept_score_bytes = kept
        return spellings.attention(q, k, v, **named)
    listener.note_sizes(real.__name__, [q, k, v], result)
    return result


def _stop_gradient(listener: Listener, real: Any, x: mx.array, **named: Any) -> Any:
    stopped = real(x, **named)
    return marked_stop_gradient(stopped, x) if listener.keeps_stop_gradient else stopped


def _differentiate(listener: Listener, real: Any, *args: Any, **named: Any) -> Any:
    listener.has_seen_a_gradient = True
    return real(*args, **named)


def _checkpoint(_: Listener, real: Any, function: Any) -> Any:
    """It matters only to a gradient, and the exporter refuses it."""
    recomputing = real(function)
    return lambda *a, **k: (recomputing if is_under_a_transform() else function)(*a, **k)


_IN_PLACE = (
    "setitem iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift"
)
_READS = "bool int float index complex repr format"
_HOOKS: list[tuple[Hook, Any, str]] = [
    (_evaluate, mx, "eval async_eval"),
    (_read, mx.array, " ".join(["item", "tolist", *map("__{}__".format, _READS.split())])),
    (_read, np, "array asarray asanyarray ascontiguousarray from_dlpack"),
    (_assign, mx.array, " ".join(map("__{}__".format, _IN_PLACE.split()))),
    (_run_apart, mx.custom_function, "__call__"),
    (_run_apart, mx, "bitwise_invert block_masked_mm gather_qmm qqmm segmented_mm"),
    (_run_apart, mx.linalg, "det eig eigh eigvals eigvalsh lu lu_factor slogdet solve"),
    (_run_apart, mx.fast, "gated_delta_update"),
    (_run_apart, mx.distributed, "all_gather all_max all_min all_sum recv recv_like send"),
    (_iterate, mx.array, "__iter__"),
    (_contiguous, mx, "contiguous"),
    (_cross_entropy, mx.fast, "cross_entropy"),
    (_attention, mx.fast, "scaled_dot_product_attention"),
    (_stop_gradient, mx, "stop_gradient"),
    (_checkpoint, mx, "checkpoint"),
    (_differentiate, mx, "grad value_and_grad vjp"),
]


@lru_cache(256)
def _stand_in(hook: Hook, real: Any) -> Any:
    @wraps(real)
    def stand_in(*args: Any, **named: Any) -> Any:
        if hook is _assign:
            with _lock:  # the value that a plan is making for it would undo this assignment
                _awaiting.discard(id(args[0]))
        if (listener := _thread.listener) is None:
            return real(*args, **named)
        return hook(listener, real, *args, **named)

    return stand_in


def stand_in_for(owner: Any, name: str, hook: Hook) -> None:
    """Replace a function until no thread is listening."""
    with _lock:
        if (owner, name) not in _replaced:
            real = vars(owner)[name]
            _replaced[owner, name] = real, (stand_in := _stand_in(hook, real))
            setattr(owner, name, stand_in)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell the listener what this thread asks of MLX."""
    global _scopes
    with _lock:
        _scopes += 1
        for hook, owner, names in _HOOKS:
            for name in names.split():
                stand_in_for(owner, name, hook)
    try:
        with heard_by(listener):
            yield
    finally:
        with _lock:
            _scopes -= 1
            while _replaced and not _scopes:
                (owner, name), (real, stand_in) = _replaced.popitem()
                if vars(owner).get(name) is stand_in:
                    setattr(owner, name, real)


@contextmanager
def heard_by(listener: Listener | None) -> Iterator[None]:
    """Change this thread's listener for a while. With None, MLX is as it usually is."""
    outer = _thread.listener
    _switch(listener)
    try:
        yield
    finally:
        _switch(outer)


def apart_from_capture(inputs: Any) -> AbstractContextManager[None]:
    """For running another model's plan on these inputs, perhaps from within a captured call."""
    if (listener := _thread.listener) is None:
        return nullcontext()
    if listener.is_dry:
        raise UnsupportedError("a function that calls a compiled file cannot be planned or saved")
    listener.end_segment(arrays_in(inputs))
    return heard_by(None)


def _switch(listener: Listener | None) -> None:
    """`mx.compile` is off while any thread has a listener, as its results cannot be exported."""
    global _building, _was_compiling
    with _lock:
        before, _building = _building, _building + bool(listener) - bool(_thread.listener)
        if _building and not before:
            _was_compiling = _is_compiling()
            mx.disable_compile()
        elif before and not _building and _was_compiling:
            mx.enable_compile()
        _thread.listener = listener  # last, so that it does not hear the probe


_traces: list[None] = []
_probe = mx.compile(lambda: _traces.append(None))


def _is_compiling() -> bool:
    """MLX cannot be asked, but a compiled function's code runs only once."""
    _probe()
    _traces.clear()
    _probe()
    return not _traces


@contextmanager
def filling(arrays: Sequence[mx.array]) -> Iterator[Callable[[mx.array, mx.array], None]]:
    """Gives a function that puts a result in one of the arrays, unless a thread has changed it."""

    def fill(array: mx.array, result: mx.array) -> None:
        with _lock:
            if id(array) in _awaiting:
                array[()] = result

    _awaiting.update(ids := list(map(id, arrays)))
    try:
        yield fill
    finally:
        _awaiting.difference_update(ids)
