"""A segment of an MLX call under `mx.compile`: the rival that runs where its plans lose."""

from __future__ import annotations

from collections.abc import Mapping

import mlx.core as mx

from mlx_kiln.compiler.ports import port_of
from mlx_kiln.frontends.mlx.dialect import PREFIX
from mlx_kiln.ir import Constant, Graph, Node
from mlx_kiln.ir.constant import relied_on
from mlx_kiln.ir.facts import Facts, recording
from mlx_kiln.ir.graph import constants_of
from mlx_kiln.ir.table import infer_types
from mlx_kiln.passes.specialise import specialise


class SegmentPort:
    """The port of a graph that was imported from MLX, for one set of weights."""

    def __init__(self, graph: Graph) -> None:
        self.types = graph.input_types
        with recording(facts := Facts()):
            whole = specialise(graph.mapped(_kept_whole), self.types).graph
        self._function = mx.compile(port_of(whole))
        self._live = {x for x in constants_of(graph) if x.is_borrowed} - relied_on(facts)

    def live_weights(self) -> set[Constant]:
        """Return the weights of which nothing is kept, so that a run sees any write to them."""
        return self._live

    def run(self, inputs: Mapping[str, mx.array]) -> list[mx.array]:
        results: list[mx.array] = self._function(list(inputs.values()))
        return results


def _kept_whole(node: Node, operands: tuple[Node, ...]) -> Node:
    """MLX has one kernel for each of these, which the importer would take apart."""
    name = node.op.removeprefix(PREFIX)
    if name == "AddMM" or (name == "RoPE" and node.attrs["arguments"][-1]):  # not its gradient
        attrs = {"name": name, **node.attrs}
        return Node("primitive", operands, attrs, infer_types("primitive", (), attrs), node.sources)
    return node.reading(operands)
