"""Runs plans inside MLX's function transforms. None gives zeros in silence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import mlx.core as mx

from mlx_kiln.compiler.autodiff.halves import Halves
from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.tracing import submit
from mlx_kiln.ir.transforms import Arrays, detached, outside_transforms, with_gradient
from mlx_kiln.ir.types import to_mlx, to_numpy
from mlx_kiln.passes.specialise import Rest


class Recording:
    """One call inside a transform, and what its backward pass will need.

    A transform keeps every array that comes from its arguments, and in the backward pass every
    array on its thread. So plans run on detached arrays, and a backward plan on another thread.
    """

    def __init__(self, inputs: Arrays) -> None:
        leaves = detached(inputs) if inputs else []
        self.inputs, self._is_detached = leaves or list(inputs), leaves is not None
        self._kept: dict[Halves, list[mx.array]] = {}

    def forward(self, halves: Halves) -> list[mx.array]:
        results, self._kept[halves] = halves.forward(self.inputs)
        return results

    def backward(self, halves: Halves, cotangents: Arrays) -> list[mx.array]:
        kept, self._kept = self._kept.get(halves), {}
        if not (self._is_detached and submit([cotangents, kept or []], mx.eval)):
            return halves.backward(self.inputs, cotangents, kept)
        values = list(map(to_numpy, cotangents))  # nothing else parts them from the graph now

        def run() -> list[mx.array]:
            mx.eval(gradients := halves.backward(self.inputs, list(map(to_mlx, values)), kept))
            return gradients

        return outside_transforms(run)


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
    return with_gradient(frozen, frozen, refuse)
