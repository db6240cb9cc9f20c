"""Lowers each step of an optimised graph to kernel launches and stock ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.codegen.variants import lower_node
from mlx_kiln.ir import Graph, Node, Settings
from mlx_kiln.ir.graph import ancestors


@dataclass(frozen=True, eq=False)
class Lowered:
    """What runs for one node of the optimised graph, in order."""

    node: Node
    work: tuple[Node, ...]
    operands: tuple[Node, ...]
    results: tuple[Node, ...]
    """What holds each of the node's results, and then any moments that it gathers."""

    @property
    def launches(self) -> list[Launch]:
        return [node.attrs["launch"] for node in self.work if node.op == "launch"]


@dataclass(frozen=True)
class Program:
    inputs: tuple[Node, ...]
    steps: tuple[Lowered, ...]
    outputs: tuple[Node, ...]


def lower(graph: Graph, settings: Settings) -> Program:
    gathered: dict[Node, Node] = {}
    results: dict[Node, Sequence[Node]] = {node: [node] for node in graph.inputs}
    done = set(graph.inputs)
    steps = []
    for node in graph.nodes:
        if node.op == "result":
            results[node] = [results[node.inputs[0]][node.attrs["index"]]]
            continue
        operands = tuple(results[x][0] for x in node.inputs)
        results[node] = lower_node(node, operands, settings, gathered)
        work = tuple(ancestors(results[node], done))
        done.update(work)
        steps.append(Lowered(node, work, operands, tuple(results[node])))
    return Program(graph.inputs, tuple(steps), tuple(results[out][0] for out in graph.outputs))
