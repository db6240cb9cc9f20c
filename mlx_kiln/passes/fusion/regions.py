"""Forms regions: each anchor, with all the neighbours whose cost depends on how it is run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from mlx_kiln.ir import Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.movement import needs_tiled_copy
from mlx_kiln.passes.fusion.gates import gate_after
from mlx_kiln.passes.fusion.grouping import Grouping
from mlx_kiln.passes.fusion.open_norms import norm_prologues
from mlx_kiln.settings import Fusions

_NORMS = ("group_norm", "moments", "norm_factors", "norm_sums", "rms_norm", "l2_norm")
_LONGEST_EPILOGUE = 24


@dataclass(frozen=True, eq=False)
class Region:
    """An anchor, with the gather, prologue, epilogue and next norm that a variant may take in."""

    anchor: Node
    nodes: tuple[Node, ...]
    """Operands first. The anchor is among them."""
    kept: tuple[Node, ...]
    """Those of `nodes` that the rest of the graph reads."""

    @staticmethod
    def of_one(step: Node) -> Region:
        return Region(step, (step,), (step,))


class Regions:
    """The regions of one graph. `widest` gives all that any variant takes in around an anchor."""

    def __init__(self, graph: Graph, widest: Callable[[Node], Fusions]) -> None:
        self._graph, self._widest = graph, widest

    @cached_property
    def _grouping(self) -> Grouping:
        """The graph's clusters if every anchor took in all that any of its variants can."""
        return Grouping(self._graph, self._widest)

    @cached_property
    def _norms(self) -> dict[Node, list[Node]]:
        return norm_prologues(self._graph)

    @cached_property
    def _layers(self) -> dict[Node, int]:
        """For each value, the most products on a path from the graph's inputs."""
        return self._graph.depths(lambda x: traits(x).multiplies)

    def around(self, anchor: Node) -> Region:
        """Return the region of a convolution, a matrix product or an attention."""
        prologue = (anchor.op == "conv" and self._norms.get(anchor)) or self._before(anchor)

        def gathered(node: Node) -> list[Node]:
            if node.op == "stored":
                return []
            return [x for x in node.inputs if x in prologue or _is_gathered(x) or x.op == "stored"]

        after = self.followers(anchor)
        nodes = tuple(dict.fromkeys((*ancestors([anchor], operands_of=gathered), *after)))
        *inner, last = nodes[nodes.index(anchor) :]
        shared = (x for x in inner if self._graph.use_count(x) > sum(x in y.inputs for y in nodes))
        return Region(anchor, nodes, (*shared, last))

    def followers(self, anchor: Node) -> Sequence[Node]:
        """Return the part of an anchor's region that comes after it."""
        users = self._graph.users
        if anchor.op == "attention":  # whose heads are merged, at the price of a copy or not
            return [x for x in users[anchor] if x.op == "reshape"][:1]
        if gate := gate_after(self._graph, anchor):
            return [node for part in gate for node in part]
        if anchor.op == "matmul":
            return self._loose_chain_after(anchor)
        path, layers = [anchor], self._layers
        while (last := path[-1]).op not in _NORMS and len(path) < _LONGEST_EPILOGUE:
            followers = [
                user
                for user in users[last]
                if user.op in (*_NORMS, "interleave")
                or (kind_of(user) is Kind.ELEMENTWISE and user.size == last.size)
                # A residual that waits for later layers on the same value is their epilogue.
                if len(users[last]) == 1 or layers[user] == layers[last]
            ]
            if not followers:
                break
            path.append(min(followers, key=lambda user: kind_of(user) is not Kind.ANCHOR))
        return path[1:]

    def _before(self, anchor: Node) -> list[Node]:
        maps = ancestors([anchor], operands_of=lambda y: filter(_is_gathered, y.inputs))
        read = (x for y in maps for x in y.inputs if kind_of(x) is Kind.ELEMENTWISE)
        if all(self._graph.is_output(x) or self._is_epilogue(x) for x in read):
            return []  # which spares a graph of many strips its grouping
        floating = self._grouping.floating
        behind = ancestors([anchor], operands_of=lambda y: (x for x in y.inputs if x in floating))
        return [x for x in behind if kind_of(x) is Kind.ELEMENTWISE]

    def _is_epilogue(self, node: Node) -> bool:
        """Whether an elementwise op ends a chain that is all that reads some kernel's result."""

        def own_operands(x: Node) -> list[Node]:
            own = (y for y in x.inputs if y.size == x.size and self._graph.use_count(y) == 1)
            return list(own) if kind_of(x) is Kind.ELEMENTWISE else []

        anchors = (x for x in ancestors([node], (), own_operands) if kind_of(x) is Kind.ANCHOR)
        return any(Fusions.EPILOGUE in self._widest(x) for x in anchors)

    def _loose_chain_after(self, anchor: Node) -> list[Node]:
        path = [anchor]
        while self._graph.use_count(path[-1]) == 1 and (users := self._graph.users[path[-1]]):
            if users[0].op != "reshape":
                break
            path += users
        users = self._graph.users[path[-1]]
        if any(x.op in ("slice", "transpose") for x in users):  # which float, and join no chain
            return []
        homes = {self._grouping.cluster_of.get(user) for user in users}
        cluster = homes.pop() if len(homes) == 1 else None
        if cluster is None or cluster.anchor or cluster.members[0].size != anchor.size:
            return []
        chain = {*path[1:], *cluster.members}

        def within(y: Node) -> Iterator[Node]:
            return (x for x in y.inputs if x in chain or x.op == "reshape")

        return list(ancestors(cluster.members, {anchor}, within))


def _is_gathered(x: Node) -> bool:
    return kind_of(x) is Kind.INDEX_MAP and not needs_tiled_copy(x)
