"""Lowers each step of a graph by the variant that was chosen for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mlx_kiln.codegen.program import Lowered, Program
from mlx_kiln.codegen.variant import BoundStep, variant_of
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.fusion import anchor_source
from mlx_kiln.settings import Settings


def lower(graph: Graph, settings: Settings) -> Program:
    results: dict[Node, Sequence[Node]] = {node: [node] for node in graph.inputs}
    done, steps = set(graph.inputs), []
    for node in graph.nodes:
        if node.op == "result":
            results[node] = [results[node.inputs[0]][node.attrs["index"]]]
            continue
        operands = tuple(results[x][0] for x in node.inputs)
        source = moments_source(node)
        step = BoundStep(replace(node, inputs=operands), settings, source and results[source][-1])
        results[node] = variant_of(node).lower(step)
        calls = tuple(ancestors(results[node], done))
        done.update(calls)
        steps.append(Lowered(node, calls, operands, tuple(results[node])))
    return Program(graph.inputs, tuple(steps), tuple(results[out][0] for out in graph.outputs))


def moments_source(step: Node) -> Node | None:
    """The step that gathers the moments which this one is given."""
    return anchor_source(step) if variant_of(step).takes_moments else None
