"""What MLX's function transforms do with a compiled graph. None gives zeros in silence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import mlx.core as mx

from mlx_kiln.errors import UnsupportedError

Function = Callable[[Sequence[mx.array]], list[mx.array]]


def differentiable(forward: Function, meaning: Function) -> Function:
    """`forward`, with the gradient of `meaning`, which computes the same from ops that have one."""

    @mx.custom_function
    def call(arrays: list[mx.array]) -> list[mx.array]:
        return forward(arrays)

    @call.vjp
    def _(primals: list[mx.array], cotangents: list[mx.array], outputs: Any) -> list[mx.array]:
        return mx.vjp(lambda *arrays: meaning(arrays), primals, cotangents)[1]

    @call.jvp
    def _(primals: Any, tangents: Any) -> NoReturn:
        raise UnsupportedError("mx.jvp does not work through a compiled model; mx.vjp does")

    @call.vmap
    def _(arrays: Any, axes: Any) -> NoReturn:
        raise UnsupportedError("mx.vmap does not work through a compiled model; use a batch axis")

    def apply(arrays: Sequence[mx.array]) -> list[mx.array]:
        outputs: Any = call(list(arrays)) if arrays else forward(arrays)
        return list(outputs)

    return apply
