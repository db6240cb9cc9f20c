"""Replaces each group of nodes by one `fused` node."""

from __future__ import annotations

from dataclasses import replace

from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors, input_node, result_node, sources_of
from mlx_kiln.ir.table import is_view
from mlx_kiln.passes.grouping import Group, Grouping
from mlx_kiln.passes.near_misses import unfused
from mlx_kiln.passes.rewriter import Context

_SEVERAL_STOCK_KERNELS = ("silu", "gelu", "gelu_tanh", "upsample", "interleave", "gather_rows")


def fuse(graph: Graph, context: Context) -> Graph:
    if context.settings.kernels == "stock":
        return graph
    fused = _Fuser(graph, context).run()
    context.declined += unfused(fused)
    return fused


class _Fuser:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        self._grouping = Grouping(graph)
        self._new = {x: x for x in (*graph.inputs, *graph.nodes) if not x.inputs}
        self._exported = set(self._grouping.reads(graph.outputs))
        homes = self._grouping.group_of
        for node in graph.nodes:
            if node not in self._grouping.floating:
                reads = self._grouping.reads(node.inputs)
                self._exported.update(x for x in reads if homes.get(x) is not homes.get(node))

    def run(self) -> Graph:
        for item in self._grouping.schedule:
            if isinstance(item, Group):
                self._fuse([x for x in item.members if x in self._exported], item)
            else:
                self._keep(item)
        return self._graph.with_outputs(map(self._stored, self._graph.outputs))

    def _keep(self, node: Node) -> None:
        if node.inputs:
            self._new[node] = replace(node, inputs=tuple(map(self._stored, node.inputs)))

    def _stored(self, node: Node) -> Node:
        """The new node that holds a value in memory. A floating one is only now given a step."""
        if node not in self._new:
            if is_view(node):
                self._keep(node)
            else:
                self._fuse([node], Group([node]))
        return self._new[node]

    def _fuse(self, outputs: list[Node], group: Group) -> None:
        members = set(group.members)
        reads = self._grouping.reads(tuple(x for node in group.members for x in node.inputs))
        operands = [x for x in reads if x not in members and x.scalar is None]
        covered = list(ancestors(outputs, set(operands)))
        work = [node for node in covered if node.inputs and not is_view(node)]
        is_one_stock_kernel = len(work) == 1 and work[0].op not in _SEVERAL_STOCK_KERNELS
        if self._context.settings.kernels == "auto" and is_one_stock_kernel and not group.anchor:
            self._keep(outputs[0])
            return
        parameters = tuple(input_node(f"in{i}", x.type) for i, x in enumerate(operands))
        inner = dict(zip(operands, parameters, strict=True))
        for node in covered:
            inner[node] = replace(node, inputs=tuple(inner[x] for x in node.inputs))
        fused = Node(
            "fused",
            tuple(self._new[x] for x in operands),
            {"body": Graph(parameters, tuple(inner[output] for output in outputs))},
            tuple(output.type for output in outputs),
            sources_of(covered),
        )
        self._new.update((output, result_node(fused, i)) for i, output in enumerate(outputs))
        self._context.fired[f"fuse_{group.anchor.op if group.anchor else 'elementwise'}"] += 1
