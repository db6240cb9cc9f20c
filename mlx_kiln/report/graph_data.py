"""The graph after each pass, as compact data for the page. Whatever repeats goes by its number."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from mlx_kiln.ir import Graph, Node
from mlx_kiln.report.alignment import side_by_side
from mlx_kiln.report.drawing import Box, boxes

_Key = TypeVar("_Key", bound=Hashable)


class _Numbers(dict[_Key, int]):
    """Numbers its keys as they are first asked for."""

    def __missing__(self, key: _Key) -> int:
        return self.setdefault(key, len(self))


class _Frame:
    """The nodes of every stage, as one pass left them."""

    def __init__(self, graphs: Sequence[Graph], numbers: _Numbers[Box]) -> None:
        self.graphs = graphs
        self.indices: dict[Node | None, int] = {}
        self.entries: list[list[int]] = []
        """For each node, the number of its box, and then how far back each that it reads is."""
        for graph in graphs:
            for own, (node, (box, reads)) in enumerate(boxes(graph).items()):
                self.indices[node] = len(self.entries)
                self.entries.append([numbers[box], *(own - read for read in reads)])


class GraphData:
    def __init__(self, versions: Sequence[tuple[Graph, ...]]) -> None:
        """The stages' graphs as imported, and then after each pass."""
        self._boxes: _Numbers[Box] = _Numbers()
        frames = {graphs: _Frame(graphs, self._boxes) for graphs in dict.fromkeys(versions)}
        self._frames = [frames[graphs] for graphs in versions]

    def final_index(self, node: Node) -> int | None:
        return self._frames[-1].indices.get(node)

    def to_dict(self) -> dict[str, Any]:
        """A pass that changed nothing has `None` for its level."""
        texts: _Numbers[str] = _Numbers()
        listed = [
            [
                *(texts[text] for text in (box.op, box.title, box.types, box.variant)),
                *([texts[text] for text in several] for several in (box.lines, box.sources)),
            ]
            for box in self._boxes
        ]
        levels = [_level(before, after) for before, after in pairwise(self._frames)]
        imported = {"nodes": self._frames[0].entries}
        return {"levels": [imported, *levels], "boxes": listed, "texts": list(texts)}


def _level(before: _Frame, after: _Frame) -> dict[str, Any] | None:
    if before.entries == after.entries:
        return None
    rows = side_by_side(before.graphs, after.graphs)
    pairs = [(before.indices.get(old), after.indices.get(new)) for old, new in rows]
    return {"nodes": after.entries, "rows": pairs}
