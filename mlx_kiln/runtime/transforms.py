"""What MLX's function transforms do with generated kernels. None gives zeros in silence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import mlx.core as mx

from mlx_kiln.errors import UnsupportedError

Function = Callable[[Sequence[mx.array]], list[mx.array]]
Pullback = Callable[[Sequence[mx.array], Sequence[mx.array]], list[mx.array]]
"""From the inputs and the outputs' cotangents, to the inputs' cotangents."""


def differentiable(forward: Function, pullback: Pullback) -> Function:
    @mx.custom_function
    def call(arrays: list[mx.array]) -> list[mx.array]:
        return forward(arrays)

    @call.vjp
    def _(primals: list[mx.array], cotangents: list[mx.array], outputs: Any) -> list[mx.array]:
        return pullback(primals, cotangents)

    @call.jvp
    def _(primals: Any, tangents: Any) -> NoReturn:
        raise UnsupportedError("mx.jvp does not work through mlx-kiln; mx.vjp and mx.grad do")

    @call.vmap
    def _(arrays: Any, axes: Any) -> NoReturn:
        raise UnsupportedError("mx.vmap does not work through mlx-kiln; use a batch axis")

    def apply(arrays: Sequence[mx.array]) -> list[mx.array]:
        outputs: Any = call(list(arrays)) if arrays else forward(arrays)
        return list(outputs)

    return apply


def frozen_floats(values: Sequence[mx.array], readers: Sequence[str]) -> list[mx.array]:
    """The floats among values that are compiled into a later stage as constants.

    With the model's outputs made to depend on these, a gradient that needs them raises.
    """

    def refuse(primals: Any, cotangents: Any) -> NoReturn:
        raise UnsupportedError(
            f"there is no gradient through {', '.join(map(repr, readers))}: "
            "the rest of the model is compiled for the values that are read there"
        )

    return differentiable(list, refuse)([x for x in values if mx.issubdtype(x.dtype, mx.floating)])
