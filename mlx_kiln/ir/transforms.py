"""Gives values that were computed apart from MLX's graph their place in its transforms."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from functools import cache, partial
from typing import Any, NoReturn, TypeVar

import mlx.core as mx

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir.tracing import is_traced, is_under_a_transform, submit

_Result = TypeVar("_Result")
Arrays = Sequence[mx.array]
Cotangents = Mapping[int, mx.array]
"""By position, those of the outputs that the loss reads."""
Pullback = Callable[[Arrays, Cotangents], list[mx.array]]
"""From the inputs and the outputs' cotangents, to the inputs' cotangents."""
Pushforward = Callable[[Arrays, Arrays], list[mx.array]]
"""From the inputs and their tangents, to the outputs' tangents."""


def _refuse_jvp(primals: Any, tangents: Any) -> NoReturn:
    raise UnsupportedError("mx.jvp does not work through mlx-kiln; mx.vjp and mx.grad do")


def _refuse_vmap(arrays: Arrays) -> NoReturn:
    raise UnsupportedError("mx.vmap does not work through this call; use a batch axis")


def with_gradient(
    inputs: Arrays,
    outputs: Arrays,
    pullback: Pullback,
    pushforward: Pushforward = _refuse_jvp,
    again: Callable[[Arrays], Arrays] = _refuse_vmap,
) -> list[mx.array]:
    """Return the outputs, which were computed from the inputs, with this as their gradient.

    `again` computes them from other inputs, for `mx.vmap`.
    """
    if not (inputs and outputs and is_under_a_transform()):
        return list(outputs)
    read = {0} if len(outputs) == 1 else set[int]()

    def pulled(primals: Arrays, cotangents: Arrays, _: Any) -> list[mx.array]:
        with _stream_for([*primals, *cotangents]):
            return pullback(primals, {index: cotangents[index] for index in sorted(read)})

    def noted(index: int, output: mx.array) -> Any:
        """MLX gives zeros for an output that is not read, and they may meet an infinite slope."""

        def passed_on(primal: mx.array, cotangent: mx.array, _: Any) -> mx.array:
            read.add(index)
            return cotangent

        same: Any = mx.custom_function(lambda x: x)
        same.vjp(passed_on)
        return same(output)

    held = [outputs]  # which the graph must not keep alive
    call: Any = mx.custom_function(lambda _: list(held.pop()))
    call.vjp(pulled), call.jvp(_with_zeros(pushforward)), call.vmap(partial(_one_by_one, again))
    with _stream_for([*inputs, *outputs]):
        results = call(list(inputs))
        return list(results) if read else [noted(*pair) for pair in enumerate(results)]


def _one_by_one(
    function: Callable[[Arrays], Arrays], arrays: Arrays, axes: Sequence[int | None]
) -> tuple[list[mx.array], list[int]]:
    """A plan is for one set of shapes, so a mapped axis is a loop."""
    pairs = list(zip(arrays, axes, strict=True))
    count = next(x.shape[axis] for x, axis in pairs if axis is not None)
    results = [
        function([x if axis is None else mx.take(x, index, axis) for x, axis in pairs])
        for index in range(count)
    ]
    stacked = [mx.stack(list(each)) for each in zip(*results, strict=True)]
    return stacked, [0] * len(stacked)


def _with_zeros(pushforward: Pushforward) -> Callable[[Arrays, Any], list[mx.array]]:
    """MLX gives None for the tangent of an input that does not vary."""

    def pushed(primals: Arrays, tangents: Any) -> list[mx.array]:
        pairs = zip(primals, tangents, strict=True)
        return pushforward(primals, [mx.zeros_like(x) if t is None else t for x, t in pairs])

    return pushed


def _stream_for(arrays: Arrays) -> AbstractContextManager[Any]:
    """A GPU has no float64."""
    return mx.stream(mx.cpu) if any(x.dtype == mx.float64 for x in arrays) else nullcontext()


def detached(arrays: Arrays) -> list[mx.array] | None:
    """Return arrays that share these ones' memory, and that no transform is tracing.

    None if they have no contents, as under `mx.compile`, or if MLX is in a backward pass.
    """
    with _stream_for(arrays):
        aliases, _ = mx.vjp(lambda *same: same, list(arrays), list(arrays))
    return list(aliases) if submit(aliases, mx.eval) and not any(map(is_traced, aliases)) else None


def outside_transforms(function: Callable[[], _Result]) -> _Result:
    """Call a function on another thread, since a backward pass keeps every array of its own.

    It must read only arrays with no graph behind them: an evaluation there would cut that graph.
    """

    device, tf32 = mx.default_device(), mx.config.get("MLX_ENABLE_TF32", 1)  # this thread's

    def run() -> _Result:
        with mx.stream(device), mx.config.scoped_update(MLX_ENABLE_TF32=tf32):
            return function()

    return _runner(os.getpid()).submit(copy_context().run, run).result()


@cache
def _runner(process: int) -> ThreadPoolExecutor:
    """The thread for backward plans. A forked process needs its own."""
    return ThreadPoolExecutor(1, "kiln-backward")
