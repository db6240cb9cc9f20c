"""Moves a graph's writes to its buffers outside it, as for a batch norm's running statistics.

What remains has no effects, so its backward pass can be compiled with it and compute it again.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from mlx_kiln.frontends.pytorch.importer import has_effect, is_random, results_of
from mlx_kiln.frontends.pytorch.tensors import has_type, storage_of


def written_buffers(traced: fx.Graph, lowered: fx.Graph, buffers: Collection[int]) -> list[int]:
    """Return the positions of the `buffers` that a graph writes to, if that is all that it does.

    `traced` is Dynamo's graph, and `lowered` its functional form.
    """
    examples = [x.meta.get("example_value") for x in traced.find_nodes(op="placeholder")]
    places = lowered.find_nodes(op="placeholder")
    effects = [x for x in lowered.nodes if has_effect(x) or is_random(x)]
    if len(places) != len(examples) or any(
        x.target != torch.ops.aten.copy_.default for x in effects
    ):
        return []
    written = sorted({places.index(x.args[0]) if x.args[0] in places else -1 for x in effects})
    if not all(i in buffers and not examples[i].requires_grad for i in written):
        return []
    results = tree_leaves([getattr(x, "meta", {}).get("example_value") for x in results_of(traced)])
    others = [*results, *(x for i, x in enumerate(examples) if i not in written)]
    storages = [*_storages([examples[i] for i in written]), *set(_storages(others))]
    return written if len(set(storages)) == len(storages) else []


def _storages(values: Sequence[Any]) -> list[int]:
    return [storage_of(x) for x in values if has_type(x)]


def returning_writes(module: fx.GraphModule, written: Sequence[int]) -> fx.GraphModule:
    """Return a module that leaves those arguments alone, and gives their new values last."""
    graph = deepcopy(module.graph)
    places, copies = graph.find_nodes(op="placeholder"), []
    with graph.inserting_before(places[-1].next):
        for place in (places[i] for i in written):
            copies.append(copy := graph.call_method("clone", (place,)))
            place.replace_all_uses_with(copy, lambda user: user is not copies[-1])
    graph.output_node().args = ((*results_of(graph), *copies),)
    return fx.GraphModule(module, graph)
