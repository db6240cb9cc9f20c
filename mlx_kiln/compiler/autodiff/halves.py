"""Cuts the graph of a function and its gradient into the forward pass and the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import mlx.core as mx

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors, input_node
from mlx_kiln.ir.ops.gradients import GRADIENT, is_cotangent

Arrays = Sequence[mx.array]


class Halves:
    """The two plans of a normalised *joint* graph, which `compile` makes when they are first used.

    A joint graph's inputs are a function's and then cotangents, and its outputs are that function's
    results and then gradients. The forward half also gives the values that the backward half reads.
    If memory is limited it gives none, and the backward half computes them again.
    """

    def __init__(
        self, joint: Graph, options: Options, compile: Callable[[str, Graph], Compiled]
    ) -> None:
        self._joint, self._compile = joint, compile
        self._results = sum(not name.startswith(GRADIENT) for name in joint.output_names)
        self._inputs = tuple(x for x in joint.inputs if not is_cotangent(x))
        kept = _passed_between(joint, self._results)
        has_room = 2 * sum(x.type.nbytes for x in kept) <= options.limit_bytes
        self._kept = kept if has_room and options.memory_limit is None else []
        self.has_same_results = not options.settings.is_exact
        """Whether the forward half may stand in for the function's own plan."""
        self._is_narrowed = options.precision in ("float16", "mixed")

    @property
    def stages(self) -> list[Compiled]:
        return [self.forward_stage, self.backward_stage]

    @cached_property
    def forward_stage(self) -> Compiled:
        joint, names = self._joint, (f"kept{index}" for index in range(len(self._kept)))
        outputs = (*joint.outputs[: self._results], *self._kept)
        return self._compile(
            "forward", Graph(self._inputs, outputs, (*joint.output_names[: self._results], *names))
        )

    @cached_property
    def backward_stage(self) -> Compiled:
        joint = self._joint
        ends = joint.outputs[self._results :], joint.output_names[self._results :]
        kept = (input_node(f"kept{index}", x.type) for index, x in enumerate(self._kept))
        cut = Graph((*joint.inputs, *self._kept), *ends)
        return self._compile("backward", cut.mapped(Node.reading, (*joint.inputs, *kept)))

    def forward(self, inputs: Arrays) -> tuple[list[mx.array], list[mx.array]]:
        """Return the function's results, and what `backward` needs."""
        outputs = self.forward_stage.run(inputs)
        return outputs[: self._results], outputs[self._results :]

    def backward(self, inputs: Arrays, cotangents: Arrays, kept: Arrays | None) -> list[mx.array]:
        """Return the gradients. Without what the forward half `kept`, it runs first."""
        if kept is None:
            kept = self.forward(inputs)[1] if self._kept else []
        if not self._is_narrowed or any(x.dtype == mx.float16 for x in cotangents):
            return self.backward_stage.run([*inputs, *cotangents, *kept])
        scale = _unit_scale(cotangents)
        scaled = [(x * scale).astype(x.dtype) for x in cotangents]
        gradients = self.backward_stage.run([*inputs, *scaled, *kept])
        return [(x / scale).astype(x.dtype) for x in gradients]


def _unit_scale(cotangents: Arrays) -> mx.array:
    """Return a power of two that brings the largest near 1. A mean's would vanish in float16."""
    peak = mx.stack([mx.abs(x).max().astype(mx.float32) for x in cotangents]).max()
    return mx.power(2.0, mx.clip(-mx.ceil(mx.log2(peak)), -100, 100))


def _passed_between(joint: Graph, results: int) -> list[Node]:
    """Return the values that the results are made from, and that the gradients read too."""
    behind, forward = set(ancestors(joint.outputs[:results])), set(joint.inputs)
    for node in joint.nodes:  # what follows from the weights alone is left to each half
        if (node in behind or node.op == "result") and not forward.isdisjoint(node.inputs):
            forward.add(node)
    gradients = joint.outputs[results:]
    read = (*gradients, *(x for node in ancestors(gradients, forward) for x in node.inputs))
    return [x for x in dict.fromkeys(read) if x in forward and x.inputs]
