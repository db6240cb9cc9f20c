"""Explains what fusion left apart, where a user would expect one step."""

from __future__ import annotations

from collections.abc import Iterator

from mlx_kiln.ir import Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import beneath_reshapes, maker_of, sources_of
from mlx_kiln.ir.ops.fusion import CHAIN, anchor_of, inner_nodes, op_of
from mlx_kiln.ir.ops.movement import copies_behind
from mlx_kiln.passes.fusion.grouping import Cluster, Grouping

Entry = tuple[str, tuple[str, ...], str]
"""For `Context.declined`: a rule, the model's nodes, and the reason."""

_INTERPOLATES = "not folded: the Resize is linear or cubic, and only a nearest one is a pure gather"


def refused_fusions(graph: Graph, grouping: Grouping) -> Iterator[Entry]:
    """Yield the refusals that cost a pass over memory."""
    for (x, node), refusal in grouping.refusals.items():
        source, home = grouping.reads((x,))[0], grouping.cluster_of.get(node)
        while source.op == "transpose":
            source = source.inputs[0]
        cluster = grouping.cluster_of.get(source)
        anchor = cluster.anchor if cluster else source if traits(source).multiplies else None
        if node.op == "conv" and anchor and anchor.op == "resample":
            yield "fold_gather", sources_of((anchor, node)), _INTERPOLATES
        elif node.op == "conv" and not home and copies_behind(x):
            yield "fold_gather", sources_of((x, node)), f"not folded: {refusal.reason}"
        elif kind_of(node) is Kind.ELEMENTWISE and anchor and graph.use_count(source) == 1:
            chain = home or Cluster([node])
            if not chain.anchor:
                yield "fuse_epilogue", sources_of(chain.members), f"not fused: {refusal.reason}"


def stored_interpolations(fused: Graph) -> Iterator[Entry]:
    """Yield the traced upsamples that are stored for a convolution. They are sums of gathers."""
    for step in (x for x in fused.nodes if op_of(x) == "conv"):
        for made in map(maker_of, map(beneath_reshapes, step.inputs)):
            if op_of(made) == CHAIN and sum(map(_enlarges, inner_nodes(made))) > 1:
                yield "fold_gather", sources_of((made, anchor_of(step))), _INTERPOLATES


def _enlarges(node: Node) -> bool:
    return node.op == "take" and node.size > node.inputs[0].size and node.rank > 2
