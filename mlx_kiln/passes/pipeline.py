"""The passes, in order."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from mlx_kiln.ir import Graph, Settings
from mlx_kiln.ir.bulk import building_in_bulk
from mlx_kiln.passes.fold_affine import fold_affine
from mlx_kiln.passes.fuse import fuse
from mlx_kiln.passes.layout import layout
from mlx_kiln.passes.merge_products import merge_products
from mlx_kiln.passes.patches import patches
from mlx_kiln.passes.precision import precision
from mlx_kiln.passes.raise_activations import raise_activations
from mlx_kiln.passes.raise_attention import raise_attention
from mlx_kiln.passes.raise_norms import raise_norms
from mlx_kiln.passes.rewriter import Context
from mlx_kiln.passes.select_attention import select_attention
from mlx_kiln.passes.select_conv import select_conv
from mlx_kiln.passes.select_variants import select_variants
from mlx_kiln.passes.simplify import simplify
from mlx_kiln.passes.torch_ops import raise_torch_ops

PASSES: dict[str, Callable[[Graph, Context], Graph]] = {
    "raise_torch_ops": raise_torch_ops,
    "simplify": simplify,
    "raise_norms": raise_norms,
    "raise_activations": raise_activations,
    "raise_attention": raise_attention,
    "patches": patches,
    "layout": layout,
    "fold_affine": fold_affine,
    "merge_products": merge_products,
    "precision": precision,
    "select_conv": select_conv,
    "select_attention": select_attention,
    "fuse": fuse,
    "select_variants": select_variants,
}
_INEXACT = ("patches", "fold_affine", "merge_products")
"""These reorder sums, or round where the model does not."""


@dataclass(frozen=True)
class PassRecord:
    name: str
    graph: Graph
    """As the pass left it."""
    seconds: float
    context: Context


@building_in_bulk()
def optimise(
    graph: Graph,
    settings: Settings,
    disable: Collection[str] = (),
    observe: Callable[[PassRecord], None] = lambda record: None,
) -> Graph:
    """Run the passes on a specialised graph."""
    for name, run in PASSES.items():
        if name not in disable and not (settings.is_exact and name in _INEXACT):
            graph = run_pass(name, run, graph, settings, observe)
    return graph


def run_pass(
    name: str,
    run: Callable[[Graph, Context], Graph],
    graph: Graph,
    settings: Settings,
    observe: Callable[[PassRecord], None],
) -> Graph:
    context, start = Context(settings), time.perf_counter()
    graph = run(graph, context)
    observe(PassRecord(name, graph, time.perf_counter() - start, context))
    return graph
