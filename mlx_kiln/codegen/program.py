"""A lowered graph: what runs for each step, and the buffers that it takes."""

from __future__ import annotations

from dataclasses import dataclass

from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.ir import Constant, Node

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

    @property
    def calls(self) -> list[Node]:
        return [call for step in self.steps for call in step.calls]

    @property
    def launches(self) -> list[Launch]:
        return [launch for step in self.steps for launch in step.launches]

    @property
    def weights(self) -> list[Constant]:
        """In loading order: those that take most to repack come first, while memory is emptiest."""
        # Not every constant, since a variant may read only what it derives from one.
        read = (*(x for call in self.calls for x in call.inputs), *self.outputs)
        own = set(self.calls)
        weights = dict.fromkeys(x.constant for x in read if x.is_constant and x in own)
        return sorted(weights, key=lambda weight: -weight.making_bytes)
