"""Replaces each cluster of nodes by one `fusion` node."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from mlx_kiln.ir import Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import ancestors, beneath_reshapes, input_node, result_node, sources_of
from mlx_kiln.ir.ops.fusion import CHAIN
from mlx_kiln.ir.ops.movement import is_long_concat, only_splits
from mlx_kiln.ir.table import is_view
from mlx_kiln.passes.fusion.grouping import LARGE, Cluster, Grouping
from mlx_kiln.passes.fusion.near_misses import refused_fusions, stored_interpolations
from mlx_kiln.passes.fusion.norm_epilogues import merge_norms
from mlx_kiln.passes.fusion.row_regions import merge_rows
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.settings import Fusions


def fuse(graph: Graph, context: Context, fusions_of: Callable[[Node], Fusions]) -> Graph:
    if context.settings.kernels == "stock":
        return graph
    grouping = Grouping(graph, fusions_of)
    fused = _Fuser(graph, grouping, context).run()
    context.declined += [*refused_fusions(graph, grouping), *stored_interpolations(fused)]
    if context.settings.is_exact:
        return fused
    return merge_norms(merge_rows(fused, context), context, fusions_of)


def _suits_stock(node: Node) -> bool:
    """Whether MLX has one quick kernel for it. For a broadcast, it divides at each element."""
    if is_long_concat(node):
        return False
    is_plain = all(x.size in (1, node.size) for x in node.inputs) or kind_of(node) is Kind.INDEX_MAP
    return not traits(node).scratch(node) and (is_plain or node.size < LARGE)


class _Fuser:
    def __init__(self, graph: Graph, grouping: Grouping, context: Context) -> None:
        self._graph, self._grouping, self._context = graph, grouping, context
        self._new = {x: x for x in (*graph.inputs, *graph.nodes) if not x.inputs}
        self._exported = set(grouping.reads(graph.outputs))
        self._bodies: dict[Hashable, Graph] = {}
        homes = grouping.cluster_of
        for node in graph.nodes:
            if node.inputs and node not in grouping.floating:
                home, reads = homes.get(node), grouping.reads(node.inputs)
                self._exported.update([x for x in reads if homes.get(x) is not home])

    def run(self) -> Graph:
        for item in self._grouping.schedule:
            if isinstance(item, Cluster):
                self._fuse([x for x in item.members if x in self._exported], item)
            else:
                self._keep(item)
        return self._graph.with_outputs(map(self._stored, self._graph.outputs))

    def _keep(self, node: Node) -> None:
        if node.inputs:
            self._new[node] = node.reading(tuple(map(self._stored, node.inputs)))

    def _stored(self, node: Node) -> Node:
        """Return the new node that holds a value in memory, giving a floating one its step."""
        if node not in self._new:
            if is_view(node) and not self._merges_moved_axes(node):
                self._keep(node)
            else:
                self._fuse([node], Cluster([node]))
        return self._new[node]

    def _merges_moved_axes(self, node: Node) -> bool:
        """Whether it is a reshape that MLX would copy for, an element at a time."""
        moved = node.inputs[0]
        if node.op != "reshape" or moved.op != "transpose" or node.size < LARGE:
            return False
        is_in_order = beneath_reshapes(moved.inputs[0]).op != "attention"
        floats = all(x in self._grouping.floating for x in (node, moved))
        return floats and is_in_order and not only_splits(node)

    def _relays(self, result: Node, covered: list[Node]) -> bool:
        """Whether MLX would leave it in its operand's order, for the next step to copy."""
        is_read = result.size >= LARGE and bool(self._graph.users[result])
        return is_read and any(node.op == "transpose" for node in covered)

    def _reads(self, node: Node) -> list[Node]:
        gathers = Fusions.GATHER in self._grouping.fuses.get(node, Fusions.GATHER)
        return self._grouping.reads(node.inputs) if gathers else list(node.inputs)

    def _fuse(self, outputs: list[Node], cluster: Cluster) -> None:
        members = set(cluster.members)
        reads = dict.fromkeys(x for node in cluster.members for x in self._reads(node))
        operands = [x for x in reads if x not in members and x.scalar is None]
        covered = list(ancestors(outputs, set(operands)))
        work = [node for node in covered if node.inputs and not is_view(node)]
        is_one_stock_kernel = len(work) == 1 and _suits_stock(work[0])
        is_one_stock_kernel &= not (is_view(outputs[0]) or self._relays(outputs[0], covered))
        if self._context.settings.kernels == "auto" and is_one_stock_kernel and not cluster.anchor:
            self._keep(outputs[0])
            return
        body, anchor = self._body(operands, covered, outputs), cluster.anchor
        held, types = tuple(map(self._stored, operands)), tuple(x.type for x in outputs)
        choice = anchor.choice if anchor else None
        fusion = Node("fusion", held, {"body": body}, types, sources_of(covered), choice)
        self._new.update((output, result_node(fusion, i)) for i, output in enumerate(outputs))
        self._context.fired[f"fuse_{anchor.op if anchor else CHAIN}"] += 1

    def _body(self, operands: list[Node], covered: list[Node], outputs: list[Node]) -> Graph:
        """Return some nodes as a graph of their own. A layer's equal strips share one."""
        place = {x: number for number, x in enumerate((*operands, *covered))}.__getitem__
        key = (
            *[x.type for x in operands],
            *[(x.op, repr(x.attrs), x.sources, x.choice, *map(place, x.inputs)) for x in covered],
            *map(place, outputs),
        )
        if key not in self._bodies:
            inner = {x: input_node(f"in{i}", x.type) for i, x in enumerate(operands)}
            parameters = tuple(inner.values())
            for node in covered:
                inner[node] = node.reading(tuple([inner[x] for x in node.inputs]))
            self._bodies[key] = Graph(parameters, tuple(inner[x] for x in outputs))
        return self._bodies[key]
