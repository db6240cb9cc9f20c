"""Schedules each step of a graph by the variant that was chosen for it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import stand_in, starts_buffer
from mlx_kiln.codegen.program import Program, Schedule
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Variant, variant_of
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.fusion import anchor_source


class Scheduler:
    """Schedules graphs for one device. A fusion that recurs, as in strips, is scheduled once."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._repacked: dict[Hashable, tuple[Node | None, ...]] = {}
        self._patterns: dict[Hashable, _Pattern] = {}

    def program(self, graph: Graph) -> Program:
        """Return the program of a graph's steps, in the graph's order. It has no text yet."""
        results: dict[Node, Sequence[Node]] = {node: [node] for node in graph.inputs}
        steps = []
        for node in graph.nodes:
            if node.is_constant:
                results[node] = [node]
            elif node.op == "result":
                results[node] = [results[node.inputs[0]][node.attrs["index"]]]
            else:
                operands = [results[x][0] for x in node.inputs]
                if source := moments_source(node):
                    operands.append(results[source][-1])
                steps.append(self._schedule(node, variant_of(node), operands))
                results[node] = steps[-1].results
        return Program(graph.inputs, tuple(steps), tuple(results[x][0] for x in graph.outputs))

    def _schedule(self, node: Node, variant: Variant, operands: Sequence[Node]) -> Schedule:
        """Return a step's schedule. An operand beyond its own is the moments that it is given."""
        if node.op != "fusion" or not variant.is_generated:
            return self._on(node, variant, operands)
        # The variant sees only stand-ins and constants, so this is all that it can depend on.
        seen = [x if x.is_constant else (x.types[0], starts_buffer(x)) for x in operands]
        key = (variant, *{**node.attrs, "body": node.attrs["body"].structure}.items(), *seen)
        if key not in self._patterns:
            given = [x if isinstance(x, Node) else stand_in("operand", *x) for x in seen]
            self._patterns[key] = _Pattern(self._on(node, variant, given), given)
        return self._patterns[key].applied(node, operands)

    def _on(self, node: Node, variant: Variant, operands: Sequence[Node]) -> Schedule:
        own, moments = tuple(operands[: len(node.inputs)]), operands[len(node.inputs) :]
        step = BoundStep(node.reading(own), self.device, next(iter(moments), None), self._repacked)
        return variant.schedule(node, step)


class _Pattern:
    """A schedule on stand-ins, which serves every step that has operands like them."""

    def __init__(self, schedule: Schedule, given: Sequence[Node]) -> None:
        self._schedule, self._given = schedule, given
        self._made = [x for x in ancestors(schedule.results, {*given}) if not x.is_constant]

    def applied(self, node: Node, operands: Sequence[Node]) -> Schedule:
        old, new = self._schedule, dict(zip(self._given, operands, strict=True))

        def renamed(values: tuple[Node, ...]) -> tuple[Node, ...]:
            return tuple(map(new.get, values, values))

        for x in self._made:
            new[x] = Node(x.op, renamed(x.inputs), x.attrs, x.types)
        held, calls, results = map(renamed, (old.operands, old.calls, old.results))
        return Schedule(node, held, calls, results, old.work, old.scratch)


def scheduled(graph: Graph, device: Device) -> Program:
    return Scheduler(device).program(graph)


def moments_source(step: Node) -> Node | None:
    """Return the step that gathers the moments which this one is given."""
    return anchor_source(step) if variant_of(step).takes_moments else None
