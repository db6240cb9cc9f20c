"""What frontends' own ops and the pass that expands them agree on.

An expansion may return untyped nodes on top of the typed ones that it built. They are expanded
in their turn, which is how branches, loops and function bodies unfold.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from mlx_kiln.ir.graph import Graph, Node
from mlx_kiln.ir.types import require

MAX_NODES = 1_000_000
"""The most nodes that a model may have, once its functions and loops are unfolded."""

MAX_FOLDED = 2**26
"""The most elements of a table, or of any other value, that is computed at compile time."""


def check_table(*sizes: int) -> None:
    """Refuse to compute a table that is too large, before any memory is taken."""
    fits = min(sizes, default=0) >= 0 and math.prod(sizes) <= MAX_FOLDED
    require(
        fits, f"it needs a constant of shape {list(sizes)}; the limit is {MAX_FOLDED:,} elements"
    )


class ValuesNeededError(Exception):
    """An op cannot expand until the contents of these operands are known.

    A plan, which runs nothing, goes on past the op if it may take them to be `assumed`.
    """

    def __init__(self, *operands: Node, assumed: int | None = None) -> None:
        super().__init__()
        self.operands, self.assumed = operands, assumed


def inline(graph: Graph, operands: Sequence[Node]) -> list[Node]:
    """The outputs of a fresh copy of a graph, applied to the operands."""
    return list(graph.mapped(lambda node, new: replace(node, inputs=new), operands).outputs)
