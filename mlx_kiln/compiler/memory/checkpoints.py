"""Finds how much of a forward pass its backward pass must do again, to fit a memory limit."""

from __future__ import annotations

from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.memory.fitting import candidate
from mlx_kiln.ir import Graph
from mlx_kiln.ir.ops.gradients import backward_nodes
from mlx_kiln.passes.gradients.recompute import checkpointed

_RUNS = (2, 3, 4, 6, 9, 14)
"""With more runs each keeps less, but more passes between them."""


def with_checkpoints(graph: Graph, chooser: Chooser, limit: int) -> Graph:
    """Return the graph with the fewest runs that fits, or else the leanest."""
    if not backward_nodes(graph):
        return graph
    peaks = {}
    for runs in (1, *_RUNS):
        each = checkpointed(graph, runs) if runs > 1 else graph
        peaks[each] = candidate(each, None, chooser).least_bytes
        if peaks[each] <= limit:
            break
    return min(peaks, key=peaks.__getitem__)
