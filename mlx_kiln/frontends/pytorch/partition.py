"""Splits an ATen graph into segments that we compile, and the ops that PyTorch runs between them.

Views and constants belong to neither side. Each side makes those that it reads, so results alias
each other as they do in PyTorch, and a constant is still one in every segment.
"""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.pytorch.importer import (
    Importer,
    has_effect,
    is_random,
    is_view,
    op_name,
    operation,
)
from mlx_kiln.frontends.pytorch.segments import Planner, Segment
from mlx_kiln.frontends.pytorch.tensors import Layout, type_of
from mlx_kiln.ir import Graph
from mlx_kiln.ir.graph import input_node

_RECURRENT = re.compile(r"aten\.(lstm|gru|rnn_)")


class Partition:
    """`weights` names the graph's inputs that are weights.

    Each op takes the earliest turn that it can. PyTorch has the even turns, and we have the odd.
    """

    def __init__(
        self, module: fx.GraphModule, weights: Mapping[fx.Node, str], scope: str, planner: Planner
    ) -> None:
        self._importer, self._weights, self._planner = Importer(module, scope), weights, planner
        self.segments: list[tuple[Segment, list[fx.Node]]] = []
        """Each with its operands."""
        self._turns: dict[fx.Node, int] = {}
        *nodes, output = module.graph.nodes
        planner.left.update(self._take_turns(nodes))
        by_turn = defaultdict(list)
        for node, turn in self._turns.items():
            by_turn[turn].append(node)
        self._leaving = {
            source
            for node in (*self._turns, output)
            for source in self._sources(node.all_input_nodes)
            if self._turns[source] != self._turns.get(node)
        }
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}
        for turn in sorted(by_turn):
            if turn % 2:
                self._add_segment(by_turn[turn])
            else:
                for node in by_turn[turn]:
                    self._copy(node)
        self._graph.output(fx.map_arg(output.args[0], self._copy))
        self.module = fx.GraphModule(module, self._graph)
        """It does what the graph did, and calls the segments."""

    def _take_turns(self, nodes: Iterable[fx.Node]) -> dict[str, str]:
        """Returns the ops that are left to PyTorch, each with the reason."""
        left, last_draw = {}, 0
        for node in nodes:
            if node.op == "placeholder":
                self._turns[node] = 0
                continue
            draws = is_random(operation(node))
            reason = "it draws from PyTorch's generator" if draws else self._importer.refusal(node)
            if node in self._importer.constants or (is_view(node) and not reason):
                continue
            turn = max((self._turns[x] for x in self._sources(node.all_input_nodes)), default=0)
            if draws:  # draws keep their order
                turn = last_draw = max(turn + turn % 2, last_draw)
            if has_effect(node):  # a write to an input comes after all that read it
                turn = max(self._turns.values(), default=0)
            elif reason:
                left[op_name(operation(node).target)] = reason
            self._turns[node] = turn + (turn % 2 != (not reason))
        return left

    def _sources(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """The nodes with a turn that these are, or are views of."""
        found = []
        for node in nodes:
            if node in self._turns:
                found.append(node)
            elif node not in self._importer.constants:
                found += self._sources(node.all_input_nodes)
        return found

    def _copy(self, node: fx.Node) -> fx.Node:
        if node not in self._copies:
            self._copies[node] = self._graph.node_copy(node, self._copy)
        return self._copies[node]

    def _add_segment(self, nodes: list[fx.Node]) -> None:
        read, own = self._sources(x for node in nodes for x in node.all_input_nodes), set(nodes)
        operands = [x for x in dict.fromkeys(read) if x not in own]
        results = [x for x in nodes if x in self._leaving]
        inputs = {x: input_node(x.name, type_of(x.meta["val"])) for x in operands}
        outputs = self._importer.imported(results, inputs)
        segment = Segment(
            Graph(tuple(inputs.values()), tuple(outputs), tuple(x.name for x in results)),
            {i: self._weights[x] for i, x in enumerate(operands) if x in self._weights},
            [Layout.of(x.meta["val"]) for x in results],
            self._planner,
        )
        self.segments.append((segment, operands))

        def compiled(*tensors: torch.Tensor) -> list[torch.Tensor]:  # FX calls only functions
            return segment(*tensors)

        call = self._graph.call_function(compiled, tuple(map(self._copy, operands)))
        for index, node in enumerate(results):
            self._copies[node] = self._graph.call_function(operator.getitem, (call, index))


def is_pure(graph: fx.Graph) -> bool:
    """Whether it has no effect but draws and checks, and each result has memory of its own."""
    *nodes, output = graph.nodes
    if any(has_effect(x) and "assert" not in op_name(x.target) for x in nodes):
        return False
    bases = [_base(x) for x in output.args[0] if isinstance(x, fx.Node)]
    return len(set(bases)) == len(bases) and all(x.op != "placeholder" for x in bases)


def drawing_devices(graph: fx.Graph) -> set[torch.device]:
    """Return the devices from whose generators it draws. Raise if a draw cannot be repeated."""
    draws = list(filter(is_random, graph.nodes))
    if any("recompute" in x.meta for x in draws):
        raise UnsupportedError("a checkpoint draws random numbers")
    if any(_RECURRENT.match(op_name(x.target)) for x in draws):  # AOTAutograd leaves that out
        raise UnsupportedError("a recurrent layer has dropout")
    values = tree_leaves([x.meta["val"] for x in draws])
    return {x.device for x in values if torch.is_tensor(x)}


def _base(node: fx.Node) -> fx.Node:
    return _base(node.all_input_nodes[0]) if is_view(node) else node
