"""Puts the nodes of a graph beside those that a pass made of them.

The later graph keeps its order. The earlier one is dealt out beside it: a node when its counterpart
comes, after whatever it reads. So a pass that only reorders moves nothing out of line.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice

from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.fusion import inner_nodes
from mlx_kiln.report.drawing import drawn_operands, is_drawn

Row = tuple[Node | None, Node | None]
"""Before, and after. A node that was made into several strips stands beside each."""

_LOOKAHEAD = 16
"""How many nodes that look alike are tried. It keeps the time linear in an unrolled loop."""


def side_by_side(before: Sequence[Graph], after: Sequence[Graph]) -> list[Row]:
    """The rows of a pass, from the graph of each stage before it and after it."""
    old, new = _sections(before), _sections(after)
    if len(old) != len(new):
        old, new = [list(chain(*old))], [list(chain(*new))]
    aligner = _Aligner()
    for olds, news in zip(old, new, strict=True):
        aligner.align(olds, news)
    return aligner.rows


def _sections(graphs: Sequence[Graph]) -> list[list[Node]]:
    """The nodes that each output adds. Strips look alike, but each is an output of its own."""
    sections = []
    for graph in graphs:
        sections.append(list(graph.inputs))
        seen = set(graph.inputs)
        for output in graph.outputs:
            added = list(ancestors([output], seen))
            seen.update(added)
            sections.append(list(filter(is_drawn, added)))
    return sections


def _identity(node: Node) -> Hashable:
    """What a node keeps through a pass that does not replace it."""
    if node.op == "input":
        return node.op, node.attrs["name"]
    return node.op, node.sources or node.types


def _root(node: Node) -> Node:
    """The last op of a fusion, beside which it stands."""
    return inner_nodes(node)[-1]


class _Aligner:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._dealt: set[Node] = set()
        self._partners: dict[Node, Node] = {}
        self._waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
        """Earlier nodes by identity; and those that the pass replaced, by each source too."""
        self._latest: dict[Hashable, Node] = {}
        self._order: dict[Node, int] = {}

    def align(self, olds: list[Node], news: list[Node]) -> None:
        surviving = {_identity(x) for node in news for x in inner_nodes(node)}
        self._waiting.clear()
        for node in olds:
            self._order[node] = len(self._order)
            identity = _identity(_root(node))
            for key in (identity, *(() if identity in surviving else node.sources)):
                self._waiting[key].append(node)
        for node in news:
            self._place(node)
        self._deal(olds)

    def _place(self, node: Node) -> None:
        root = _root(node)
        if partner := self._survivor(node) or self._replaced(node):
            self._deal(drawn_operands(partner))
            self._dealt.add(partner)
            self._partners[node] = self._latest[_identity(root)] = partner
        elif root.sources:
            partner = self._latest.get(_identity(root))
        self.rows.append((partner, node))

    def _survivor(self, node: Node) -> Node | None:
        """The earlier node that this one is, or ends with."""
        root = _root(node)
        nearest = list(islice(self._candidates(_identity(root)), _LOOKAHEAD))
        # One reshape without a name is like another, so only what it reads can vouch for it.
        by_name = nearest[0] if nearest and (root.sources or root.op == "input") else None
        operands = {self._partners.get(x) for x in drawn_operands(node)}
        size = len(inner_nodes(node))
        return next((x for x in nearest if self._is_fed(x, operands, size)), by_name)

    @staticmethod
    def _is_fed(node: Node, operands: Collection[Node | None], size: int) -> bool:
        """Whether at most `size` nodes, this one too, lie between it and these operands."""
        between, unvisited = {node}, [node]
        while unvisited and len(between) <= size:
            fresh = {x for x in drawn_operands(unvisited.pop()) if x not in operands} - between
            between |= fresh
            unvisited += fresh
        return len(between) <= size

    def _replaced(self, node: Node) -> Node | None:
        """The last of the earlier nodes that stood for the same nodes of the model."""
        firsts = (next(self._candidates(name), None) for name in node.sources)
        return max(filter(None, firsts), key=self._order.__getitem__, default=None)

    def _candidates(self, key: Hashable) -> Iterator[Node]:
        queue = self._waiting[key]
        while queue and queue[0] in self._dealt:
            queue.popleft()
        return (node for node in queue if node not in self._dealt)

    def _deal(self, nodes: Iterable[Node]) -> None:
        """Give each a row of its own, after what it reads."""
        for node in list(ancestors(nodes, self._dealt, drawn_operands)):
            self._dealt.add(node)
            self.rows.append((node, None))
