"""What MLX's function transforms do with generated kernels. None gives zeros in silence."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import mlx.core as mx

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir import DType, Graph, Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.passes.specialise import Rest
from mlx_kiln.runtime.executor import Function, submit

Pullback = Callable[[Sequence[mx.array], Sequence[mx.array]], list[mx.array]]
"""From the inputs and the outputs' cotangents, to the inputs' cotangents."""


def differentiable(forward: Function, pullback: Pullback, ends: Sequence[Node] = ()) -> Function:
    """`ends` are the inputs and outputs: if one is float64, the wrapper cannot be on a GPU."""
    on_cpu = any(end.dtype is DType.f64 for end in ends)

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
        with mx.stream(mx.cpu) if on_cpu else nullcontext():
            outputs: Any = call(list(arrays)) if arrays else forward(arrays)
        submit(outputs)  # no other thread could start them
        return list(outputs)

    return apply


def frozen_inputs(graph: Graph, inputs: Sequence[mx.array], rest: Rest) -> list[mx.array]:
    """A stage's inputs from which floats come that are compiled into the `rest` as constants.

    With the model's outputs made to depend on these, a gradient that needs them raises.
    """

    def floats(values: Sequence[Node]) -> list[Node]:
        return [x for x in values if any(type_.dtype.is_float for type_ in x.types)]

    def refuse(primals: Any, cotangents: Any) -> NoReturn:
        raise UnsupportedError(
            f"there is no gradient through {', '.join(map(repr, rest.waiting))}: "
            "the rest of the model is compiled for the values that are read there"
        )

    sources = set(ancestors(floats(graph.outputs[: rest.needed]), (), lambda x: floats(x.inputs)))
    frozen = [array for node, array in zip(graph.inputs, inputs, strict=True) if node in sources]
    return differentiable(list, refuse, graph.inputs)(frozen)
