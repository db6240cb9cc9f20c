"""A step as a variant is given it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from mlx_kiln.codegen.devices import Device
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import input_node, result_node
from mlx_kiln.ir.ops.fusion import anchor_of

PARTIALS = "partials"
"""The key of the output that holds the moments, or else the sums, of each block of rows."""

Held = dict[Node | str, Node]
"""The node that holds each output of a launch."""


@dataclass(frozen=True)
class BoundStep:
    """A step to be scheduled. Its node's operands are the values that hold them at run time."""

    node: Node
    device: Device
    partials: Node | None = None
    """The partial moments of its anchor's operand, for a variant that `takes_moments`."""
    repacked: dict[Hashable, tuple[Node | None, ...]] = field(default_factory=dict)
    """What `once` has built for earlier steps."""

    @staticmethod
    def of(body: Graph, operands: tuple[Node, ...], device: Device) -> BoundStep:
        """Return the step that applies a body to these operands."""
        types = tuple(output.type for output in body.outputs)
        return BoundStep(Node("fusion", operands, {"body": body}, types), device)

    @cached_property
    def body(self) -> Graph:
        return body_of(self.node)

    @cached_property
    def anchor(self) -> Node:
        """The anchor as it stands in `body`."""
        return anchor_of(self.node) if self.node.op == "fusion" else self.body.outputs[0]

    @cached_property
    def stored(self) -> dict[Node, Node]:
        """What holds each of the body's inputs."""
        return dict(zip(self.body.inputs, self.node.inputs, strict=True))

    @property
    def moments(self) -> int:
        """The channels a group for which to gather the first result's moments; 0 for none."""
        return int(self.node.attrs.get("moments", 0))

    @property
    def statistic(self) -> tuple[str, ...]:
        """The header that defines what it gathers, if anything."""
        return ("norm_sums.h" if "paired" in self.node.attrs else "moments.h",) * bool(self.moments)

    def once(
        self, build: Callable[..., tuple[Node | None, ...]], *arguments: Hashable
    ) -> tuple[Node | None, ...]:
        """Return `build(*arguments)`. If it gives constants, a layer's other strips reuse them."""
        found = self.repacked.get(key := (build, *arguments)) or build(*arguments)
        if all(x is None or x.is_constant for x in found):
            self.repacked[key] = found
        return found

    def rewritten(
        self, rebuild: Callable[[Node, tuple[Node, ...]], Node], repacked: Mapping[Node, Node]
    ) -> BoundStep:
        """Return the step with its body mapped. It may read new inputs, which `repacked` hold."""
        body = Graph((*self.body.inputs, *repacked), self.body.mapped(rebuild).outputs)
        operands = (*self.node.inputs, *repacked.values())
        return replace(self, node=BoundStep.of(body, operands, self.device).node)

    def results(self, held: Held) -> list[Node]:
        """Return a launch's outputs in the order in which `Variant.calls` gives them."""
        return [held[key] for key in (*self.body.outputs, PARTIALS) if key in held]


def body_of(step: Node) -> Graph:
    """Return what a step computes, as a graph of its own."""
    if step.op == "fusion":
        body: Graph = step.attrs["body"]
        return body
    inputs = tuple(input_node(f"in{i}", x.type) for i, x in enumerate(step.inputs))
    alone = step.reading(inputs)
    return Graph(inputs, tuple(result_node(alone, i) for i in range(len(step.types))))
