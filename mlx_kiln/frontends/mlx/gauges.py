"""Stand-ins that tell a listener a call's sizes, while its activations stay compiled."""

from __future__ import annotations

import dis
import gc
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import mlx.core as mx

from mlx_kiln.frontends.mlx.holdings import is_a_library
from mlx_kiln.frontends.mlx.stand_ins import Listener, arrays_in, stand_in_for

_COMPILED = type(mx.compile(abs))
_REDUCTIONS = "argmax argmin logsumexp max mean min std sum var"
_CONVOLUTIONS = " ".join(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123")
_GAUGED: dict[Any, str] = {
    mx: f"{_REDUCTIONS} softmax {_CONVOLUTIONS} conv_general addmm einsum matmul quantized_matmul",
    mx.array: f"{_REDUCTIONS} __matmul__",
    mx.fast: "layer_norm rms_norm",
}
"""A large value that a call does not return is all but sure to pass through one of these.

Or it passes through attention, whose stand-in always tells its sizes.
"""
_NOT_IN_AN_ACTIVATION = {"@", "@=", "random", "scaled_dot_product_attention"}
_NOT_IN_AN_ACTIVATION.update(*map(str.split, _GAUGED.values()))
_HELPERS_DEEP = 2


def install_gauges() -> None:
    """They stay until no thread is listening."""
    stand_in_for(_COMPILED, "__call__", _compiled_called)
    for owner, names in _GAUGED.items():
        for name in names.split():
            stand_in_for(owner, name, _gauged)


def _gauged(listener: Listener, real: Any, *args: Any, **named: Any) -> Any:
    result = real(*args, **named)
    name = real.__name__
    operands = [x for x in (*args, *named.values()) if type(x) is mx.array]
    listener.note_sizes(name, operands[name == "addmm" :], result)  # whose bias comes first
    return result


def _compiled_called(listener: Listener, real: Any, function: Any, *args: Any, **named: Any) -> Any:
    call = partial(real, function, *args, **named)
    if not _is_an_activation(function, _HELPERS_DEEP):
        return call()
    return listener.hidden_or_shown(call, call, arrays_in((args, named)))


def _is_an_activation(function: Any, depth: int) -> bool:
    """Whether it has no state, weights, product or reduction, and so hides nothing large."""
    if type(function) is _COMPILED:
        *captured, function = gc.get_referents(function)[1:]
        if len(captured) != 2 or any(x is not None for x in captured):  # its inputs and outputs
            return False
    if type(function) is not FunctionType or depth < 0:
        return False
    if (names := _globals_of(function.__code__)) is None:
        return False
    named = map(function.__globals__.get, names)
    return all(
        is_a_library(x.__name__)
        if type(x) is ModuleType
        else isinstance(x, int | float | str | mx.Dtype | None) or _is_an_activation(x, depth - 1)
        for x in (*named, *gc.get_referents(*function.__closure__ or ()))
    )


@lru_cache(256)
def _globals_of(code: CodeType) -> set[str] | None:
    """Return the globals that some code reads, or None if it may be more than elementwise."""
    steps = list(dis.get_instructions(code))
    words = {*code.co_names, *(x.argrepr for x in steps)}
    if words & _NOT_IN_AN_ACTIVATION or CodeType in map(type, code.co_consts):
        return None
    return {x.argval for x in steps if x.opname == "LOAD_GLOBAL"}
