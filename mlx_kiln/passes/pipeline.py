"""The passes that normalise a graph, in order, and how any list of passes is run."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from mlx_kiln.ir import Graph
from mlx_kiln.ir.bulk import building_in_bulk
from mlx_kiln.passes.gradients.convolutions import prepare_convolutions
from mlx_kiln.passes.gradients.norms import open_norm_gradients
from mlx_kiln.passes.gradients.recompute import recompute
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.passes.normalising.caches import separate_caches
from mlx_kiln.passes.normalising.fold_affine import fold_affine
from mlx_kiln.passes.normalising.frame_convs import raise_frames
from mlx_kiln.passes.normalising.layout import layout
from mlx_kiln.passes.normalising.merge_products import merge_products
from mlx_kiln.passes.normalising.packed_weights import packed_weights
from mlx_kiln.passes.normalising.patches import patches
from mlx_kiln.passes.normalising.precision import precision
from mlx_kiln.passes.normalising.raise_activations import raise_activations
from mlx_kiln.passes.normalising.raise_attention import raise_attention
from mlx_kiln.passes.normalising.raise_norms import raise_norms
from mlx_kiln.passes.normalising.simplify import simplify
from mlx_kiln.passes.normalising.torch_ops import raise_torch_ops
from mlx_kiln.settings import Settings

Pass = Callable[[Graph, Context], Graph]


def _gradients(graph: Graph, context: Context) -> Graph:
    return prepare_convolutions(open_norm_gradients(graph, context), context)


RAISING: dict[str, Pass] = {
    "raise_torch_ops": raise_torch_ops,
    "simplify": simplify,
    "raise_frames": raise_frames,
    "raise_norms": raise_norms,
    "raise_activations": raise_activations,
    "raise_attention": raise_attention,
}
"""These come first. A file's graph is differentiated as they leave it."""
NORMALISING: dict[str, Pass] = {
    **RAISING,
    "patches": patches,
    "layout": layout,
    "fold_affine": fold_affine,
    "merge_products": merge_products,
    "precision": precision,
    "packed_weights": packed_weights,
    "gradients": _gradients,
    "recompute": recompute,
    "separate_caches": separate_caches,
}
_INEXACT = ("raise_frames", "patches", "fold_affine", "merge_products")
"""These reorder sums, or round where the model does not."""


@dataclass(frozen=True)
class PassRecord:
    """One run of a pass, with the graph as it left it."""

    name: str
    graph: Graph
    seconds: float
    context: Context


Observer = Callable[[PassRecord], None]


@building_in_bulk()
def run_passes(
    passes: Mapping[str, Pass],
    graph: Graph,
    settings: Settings,
    disable: Collection[str] = (),
    observe: Observer = lambda record: None,
) -> Graph:
    for name, run in passes.items():
        if name not in disable and not (settings.is_exact and name in _INEXACT):
            context, start = Context(settings), time.perf_counter()
            graph = run(graph, context)
            observe(PassRecord(name, graph, time.perf_counter() - start, context))
    return graph
