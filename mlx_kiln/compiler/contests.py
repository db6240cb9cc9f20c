"""A contest: the variants that can run a node, each to be judged together with its neighbours.

A choice moves work to or from the ops around it, so the cost model and the tuner both judge an
excerpt that holds them too.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

from mlx_kiln.codegen.kernels.linear.stock import is_hopper_linear
from mlx_kiln.codegen.variant import Variant, variant_of, variants_for
from mlx_kiln.ir import Graph, Kind, Node, kind_of
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.fusion import anchor_of, op_of
from mlx_kiln.ir.ops.movement import copies_behind, needs_tiled_copy
from mlx_kiln.ir.table import is_view
from mlx_kiln.passes.fusion.gates import gate_after
from mlx_kiln.passes.fusion.grouping import Grouping
from mlx_kiln.passes.fusion.open_norms import norm_prologues
from mlx_kiln.settings import Fusions, Settings

BEFORE_FUSION = ("conv", "matmul", "attention")
"""The ops whose variants change the graph around them, and so are chosen before it is fused."""


def signature(node: Node) -> str:
    """Text that is equal for nodes that do the same work, whatever their names and weights.

    Saved tuning results are kept under it, which is why a fusion is spelt as it is.
    """
    attrs = ", ".join(
        " ".join(map(signature, value.nodes)) if isinstance(value, Graph) else f"{name}={value}"
        for name, value in node.attrs.items()
        if name not in ("value", "moments", "bound")
    )
    gather = copies_behind(node.inputs[0]) if node.op == "conv" else ""
    operands = ", ".join(str(x.type) for x in node.inputs)
    op = "fused" if node.op == "fusion" else node.op
    return f"{op}({gather}{operands}; {attrs}) -> {len(node.types)}"


def refusals(step: Node, settings: Settings) -> dict[Variant, str | None]:
    """Each variant that the options allow, and why it cannot run the step; None if it can."""
    node, needed = anchor_of(step), _fusions_in(step)
    found = {
        each: each.declines(node, settings)
        or (
            "it cannot take in the ops around it"
            if each.is_generated and needed & ~each.fusions(node)
            else None
        )
        for each in variants_for(op_of(step)).values()
        if not (each.takes_moments or (each.is_exact and not settings.is_exact))
        and not (each.is_generated and settings.kernels == "stock")
    }
    exact = [each for each, refusal in found.items() if each.is_exact and not refusal]
    return dict.fromkeys(exact) if exact else found


def fusions_of(settings: Settings, node: Node) -> Fusions:
    """What the node's variant takes in; if that is yet to be chosen, what any of them would."""
    if node.op in BEFORE_FUSION:
        return variant_of(node).fusions(node)
    able = (each.fusions(node) for each, refusal in refusals(node, settings).items() if not refusal)
    return reduce(or_, able, Fusions.NOTHING)


def _fusions_in(step: Node) -> Fusions:
    anchor, found = anchor_of(step), Fusions.NOTHING
    if anchor is not step:
        before = [x for x in ancestors(anchor.inputs) if x.inputs]
        found |= Fusions.GATHER if before else found
        found |= Fusions.EPILOGUE if step.attrs["body"].users[anchor] else found
    return found


@dataclass(frozen=True, eq=False)
class Contest:
    graph: Graph
    node: Node
    settings: Settings
    prologue: Sequence[Node] = ()
    """The norm or the chain that it alone reads, and that would else be a pass of its own."""
    epilogue: Sequence[Node] = ()
    """A gate after it, or for a linear layer any such chain."""

    @cached_property
    def refusals(self) -> dict[Variant, str | None]:
        return refusals(self.node, self.settings)

    @cached_property
    def candidates(self) -> list[Variant]:
        """Those that can run the node; with `kernels="generated"`, generated ones if any can."""
        able = [each for each, refusal in self.refusals.items() if not refusal]
        wanted = [x for x in able if x.is_generated and self.settings.kernels == "generated"]
        return wanted or able or [variants_for(op_of(self.node))["stock"]]

    @cached_property
    def nodes(self) -> list[Node]:
        """The node with what comes before and after it, up to the next norm."""
        if self.node.op not in BEFORE_FUSION:
            return [self.node]

        def gathered(node: Node) -> list[Node]:
            return [x for x in node.inputs if x in self.prologue or _is_gathered(x)]

        nodes = list(ancestors([self.node], operands_of=gathered))
        if self.node.op == "attention":  # whose heads are merged, at the price of a copy or not
            return [*nodes, *(x for x in self.graph.users[self.node] if x.op == "reshape")][
                : len(nodes) + 1
            ]
        if self.node.op == "matmul" or self.epilogue:
            return list(dict.fromkeys((*nodes, *self.epilogue)))
        while nodes[-1].op not in ("group_norm", "moments"):
            followers = [
                user
                for user in self.graph.users[nodes[-1]]
                if user.op in ("group_norm", "moments", "interleave")
                or (kind_of(user) is Kind.ELEMENTWISE and user.size == nodes[-1].size)
            ]
            if not followers:
                break
            nodes.append(min(followers, key=lambda user: kind_of(user) is not Kind.ANCHOR))
        return nodes

    @cached_property
    def kept(self) -> list[Node]:
        """Those of `nodes` that the rest of the graph reads."""
        after = self.nodes[self.nodes.index(self.node) : -1]
        shared = (
            x for x in after if self.graph.use_count(x) > sum(x in y.inputs for y in self.nodes)
        )
        return [*shared, self.nodes[-1]]

    @cached_property
    def key(self) -> tuple[object, ...]:
        """Equal for contests that must end alike."""
        ends = (
            x.op if x.is_constant or is_view(x) else "" for node in self.nodes for x in node.inputs
        )
        return (*map(signature, self.nodes), *map(self.nodes.index, self.kept), *ends)


def _is_gathered(x: Node) -> bool:
    return kind_of(x) is Kind.INDEX_MAP and not needs_tiled_copy(x)


def _gate_ops(graph: Graph, layer: Node) -> list[Node]:
    return [node for part in gate_after(graph, layer) or () for node in part]


class _LooseChains:
    """The chains that no other kernel takes in, were every convolution to run on a matrix tile."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._graph, self._settings = graph, settings

    @cached_property
    def _grouping(self) -> Grouping:
        return Grouping(self._graph, self._hoped_for)

    def _hoped_for(self, node: Node) -> Fusions:
        if node.op not in ("conv", "attention") or node.choice:
            return fusions_of(self._settings, node)
        hope = variants_for(node.op).get("implicit_gemm" if node.op == "conv" else "windows")
        return (
            hope.fusions(node)
            if hope and not hope.declines(node, self._settings)
            else Fusions.NOTHING
        )

    def before(self, node: Node) -> list[Node]:
        floating = self._grouping.floating
        behind = ancestors([node], operands_of=lambda y: (x for x in y.inputs if x in floating))
        return [x for x in behind if kind_of(x) is Kind.ELEMENTWISE]

    def after(self, node: Node) -> list[Node]:
        path = [node]
        while self._graph.use_count(path[-1]) == 1 and (users := self._graph.users[path[-1]]):
            if users[0].op != "reshape":
                break
            path += users
        homes = {self._grouping.cluster_of.get(user) for user in self._graph.users[path[-1]]}
        cluster = homes.pop() if len(homes) == 1 else None
        if cluster is None or cluster.anchor or cluster.members[0].size != node.size:
            return []
        chain = {*path[1:], *cluster.members}

        def within(y: Node) -> Iterator[Node]:
            return (x for x in y.inputs if x in chain or x.op == "reshape")

        return list(ancestors(cluster.members, {node}, within))


def contests(graph: Graph, settings: Settings, *ops: str) -> Iterator[Contest]:
    """For each node of these ops. With none named, for each step that is chosen after fusion."""
    norms, loose = norm_prologues(graph) if "conv" in ops else {}, _LooseChains(graph, settings)
    for node in graph.nodes:
        op = op_of(node)
        if not ops and op not in BEFORE_FUSION and len(variants_for(op)) > 1:
            yield Contest(graph, node, settings)
        elif op == "matmul" and op in ops:
            # A kernel can save a pass, or on Hopper the host's time. A list of rows may be a
            # sparse tensor, for which a new number of rows must need no new kernel.
            is_dense = node.rank > 2
            epilogue = _gate_ops(graph, node) or loose.after(node)
            if epilogue or (is_dense and is_hopper_linear(node, settings)):
                yield Contest(graph, node, settings, epilogue=epilogue)
        elif op in ops:
            prologue = norms.get(node) or loose.before(node)
            gate = _gate_ops(graph, node) if op == "conv" else []
            yield Contest(graph, node, settings, prologue, gate)
