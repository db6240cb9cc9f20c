"""Schedules each step of a graph by the variant that was chosen for it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import variant_of
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.ops.fusion import anchor_source


def scheduled(graph: Graph, device: Device) -> Program:
    """Return the program of a graph's steps, in the graph's order. It has no text yet."""
    results: dict[Node, Sequence[Node]] = {node: [node] for node in graph.inputs}
    repacked: dict[Hashable, tuple[Node | None, ...]] = {}
    steps = []
    for node in graph.nodes:
        if node.is_constant:
            results[node] = [node]
        elif node.op == "result":
            results[node] = [results[node.inputs[0]][node.attrs["index"]]]
        else:
            operands, source = tuple(results[x][0] for x in node.inputs), moments_source(node)
            partials = source and results[source][-1]
            step = BoundStep(node.reading(operands), device, partials, repacked)
            steps.append(variant_of(node).schedule(node, step))
            results[node] = steps[-1].results
    return Program(graph.inputs, tuple(steps), tuple(results[out][0] for out in graph.outputs))


def moments_source(step: Node) -> Node | None:
    """Return the step that gathers the moments which this one is given."""
    return anchor_source(step) if variant_of(step).takes_moments else None
