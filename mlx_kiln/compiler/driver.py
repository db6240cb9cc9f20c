"""The compiler from top to bottom: one static graph in, and a program that fits its memory out."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from dataclasses import replace

from mlx_kiln.compiler.memory.fitting import Candidate, finished, fitted
from mlx_kiln.compiler.options import Options
from mlx_kiln.compiler.tuning import tune
from mlx_kiln.ir import Graph
from mlx_kiln.passes.pipeline import NORMALISING, Observer, run_passes


def compile_graph(
    graph: Graph,
    options: Options,
    tuning: MutableMapping[str, str] | None = None,
    observe: Observer = lambda record: None,
    wide_names: Mapping[str, str] | None = None,
) -> Candidate:
    """Normalise; split as far as memory needs; then choose, fuse and lower what will really run."""
    settings = replace(options.settings, estimates={}, wide_names=wide_names or {}, kept_wide={})
    graph = run_passes(NORMALISING, graph, settings, options.disable, observe)
    best = fitted(graph, settings, options)
    if options.tune and options.kernels == "auto" and not settings.is_exact:
        room = max(0, options.limit_bytes - best.least_bytes)
        settings = tune(
            best.strips, best.settings, options.disable, room, {} if tuning is None else tuning
        )
        tuned = finished(graph, best.split, settings, options)
        best = tuned if tuned.least_bytes <= best.least_bytes + room else best
    for record in best.records:
        observe(record)
    return best
