"""A lowered graph: what runs for each step, and the buffers that it takes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.ir import Constant, Node
from mlx_kiln.ir.substitution import Substitution

Buffer = tuple[Node, int]
"""A node, and which of its results."""


def buffer_of(node: Node) -> Buffer:
    return (node.inputs[0], node.attrs["index"]) if node.op == "result" else (node, 0)


@dataclass(frozen=True, eq=False)
class Lowered:
    """What runs for one step."""

    node: Node
    calls: tuple[Node, ...]
    """Launches and stock ops in order, with the constants and `result` nodes that they read."""
    operands: tuple[Node, ...]
    results: tuple[Node, ...]
    """What holds each of the node's results, and then any moments that it gathers."""

    @property
    def launches(self) -> list[Launch]:
        return [call.attrs["launch"] for call in self.calls if call.op == "launch"]


@dataclass(frozen=True)
class Program:
    """The lowered steps of a graph, in the order in which they run."""

    inputs: tuple[Node, ...]
    steps: tuple[Lowered, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def calls(self) -> list[Node]:
        return [call for step in self.steps for call in step.calls]

    @property
    def launches(self) -> list[Launch]:
        return [launch for step in self.steps for launch in step.launches]

    def substituted(self, substitution: Substitution) -> Program:
        new = substitution.nodes
        steps = (
            Lowered(new([x.node])[0], new(x.calls), new(x.operands), new(x.results))
            for x in self.steps
        )
        return Program(self.inputs, tuple(steps), new(self.outputs))

    @cached_property
    def weights(self) -> list[Constant]:
        """In loading order: those that take most to repack come first, while memory is emptiest."""
        # Not every constant, since a variant may read only what it derives from one.
        read = (*(x for call in self.calls for x in call.inputs), *self.outputs)
        own = set(self.calls)
        weights = dict.fromkeys(x.constant for x in read if x.is_constant and x in own)
        return sorted(weights, key=lambda weight: -weight.making_bytes)
