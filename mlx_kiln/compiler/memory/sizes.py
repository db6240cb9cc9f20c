"""Estimates what a share of each op allocates and computes, without scheduling any strip."""

from __future__ import annotations

from mlx_kiln.codegen.variant import variants_for, work_of
from mlx_kiln.compiler.candidates import BEFORE_FUSION, refusals
from mlx_kiln.compiler.choice import Chooser, Price
from mlx_kiln.ir import OPS, Graph, Kind, Node, kind_of
from mlx_kiln.ir.table import is_view, multiplies
from mlx_kiln.passes.fusion.norm_epilogues import conv_before
from mlx_kiln.settings import Fusions


class Sizes:
    """The estimates for one graph. Variants are taken to be those of the whole graph."""

    def __init__(self, graph: Graph, chooser: Chooser) -> None:
        self.device = chooser.device
        self._prices: dict[Node, Price] = {}
        self._bytes: dict[Node, float] = {}
        around, taking_norms = chooser.regions(graph), set[Node]()
        for node in (x for x in graph.nodes if x.op in BEFORE_FUSION):
            if (choice := chooser.choose(node, around)) and (region := around(node)):
                variant = variants_for(node.op)[choice.variant]
                self._prices[node] = chooser.price(region, variant)
                taking_norms.update([node] * (Fusions.ROW_NORM in variant.fusions(node)))
        self.epilogue_norms = {x for x in graph.nodes if conv_before(x) in taking_norms}
        """The norms that the convolution before them can apply."""

    def oversize(self, node: Node) -> float:
        """Return how many times too large an op is for one buffer, one launch or its scratch."""
        if node in self._prices:
            return self._prices[node].excess
        if kind_of(node) in (Kind.INDEX_MAP, None):
            return 0
        limit = self.device.threshold
        by_bytes = node.type.nbytes / max(1, limit("memory.buffer_bytes"))
        return max(by_bytes, 2 * multiplies(node) / max(1, limit("launch.flops")))

    def bytes(self, node: Node) -> float:
        """Return what an op allocates in proportion to its rows."""
        if node not in self._bytes:
            self._bytes[node] = self._allocated(node)
        return self._bytes[node]

    def weight_scratch(self, node: Node) -> int:
        """Return what an op allocates however few its rows."""
        return self._prices[node].weight_scratch_bytes if node in self._prices else 0

    def flops(self, node: Node) -> float:
        return self._prices[node].flops if node in self._prices else 2 * multiplies(node)

    def _allocated(self, node: Node) -> float:
        if node.op not in OPS or is_view(node):
            return 0
        if node in self._prices:
            return node.type.nbytes + self._prices[node].scratch_bytes - self.weight_scratch(node)
        if self._is_generated(node):
            return 0 if kind_of(node) is Kind.INDEX_MAP else node.type.nbytes
        return node.type.nbytes + sum(x.scratch_bytes for x in work_of(node, self.device))

    def _is_generated(self, node: Node) -> bool:
        if kind_of(node) is Kind.ANCHOR:
            return any(x.is_generated and not why for x, why in refusals(node, self.device).items())
        return self.device.settings.kernels != "stock" or node.op == "upsample"
