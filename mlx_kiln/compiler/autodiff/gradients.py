"""The gradient of a compiled graph, with respect to its inputs.

The graph is computed again by its ops' meanings, which MLX can differentiate, so the forward pass
keeps nothing alive. A resize has generated kernels for both directions instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx

from mlx_kiln.codegen.devices import Device
from mlx_kiln.compiler.autodiff.resampler import BackwardObserver, Resampler
from mlx_kiln.compiler.autodiff.singular_points import like_pytorch
from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.interpret import evaluate, stock_function
from mlx_kiln.ir.taps import taps_of
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.executor import dispatch


class Gradient:
    """The pullback of a normalised graph."""

    def __init__(self, graph: Graph, device: Device, observe: BackwardObserver) -> None:
        self._graph, self._device, self._observe = graph, device, observe

    def __call__(
        self, inputs: Sequence[mx.array], cotangents: Sequence[mx.array]
    ) -> list[mx.array]:
        graph, functions = self._graph, self._functions
        floats = [i for i, output in enumerate(graph.outputs) if output.dtype.is_float]

        def float_outputs(*arrays: mx.array) -> list[mx.array]:
            held = list(map(_held_if_whole, arrays))
            outputs = evaluate(graph, held, function_of=functions.__getitem__)
            # Of an array that is returned twice, mx.vjp would keep only one cotangent.
            return [mx.contiguous(outputs[i]) for i in floats]

        with targets.running_on(self._device.name):
            try:
                _, gradients = mx.vjp(float_outputs, list(inputs), [cotangents[i] for i in floats])
            except (ValueError, RuntimeError) as error:
                raise UnsupportedError(f"MLX cannot differentiate this model: {error}") from error
            dispatch(gradients)
        return gradients

    @cached_property
    def _functions(self) -> dict[Node, Callable[..., Any]]:
        work = (node for node in self._graph.nodes if node.op not in ("constant", "result"))
        return {node: self._function(node) for node in work}

    def _function(self, node: Node) -> Callable[..., Any]:
        if by_axis := taps_of(node):
            resampler = Resampler(node.inputs[0].type, by_axis, self._device, self._observe)
            return lambda x, *tables: resampler(x)
        function = like_pytorch(node) or stock_function(node)
        if len(node.types) > 1 or node.dtype.is_float:
            return function
        return lambda *operands: mx.stop_gradient(function(*operands))


def _held_if_whole(array: mx.array) -> mx.array:
    """MLX would otherwise ask an index for its gradient."""
    return array if mx.issubdtype(array.dtype, mx.floating) else mx.stop_gradient(array)
