"""Moves a graph's writes to its arguments outside it, as for a batch norm's running statistics.

What remains has no effects, so its backward pass can be compiled with it and compute it again.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import fx

from mlx_kiln.frontends.pytorch.examples import examples_of, storages_of
from mlx_kiln.frontends.pytorch.importer import results_of

_WRITES = (torch.ops.aten.copy_.default, torch.ops.aten.set_.source_Tensor)


def written_arguments(traced: fx.Graph, lowered: fx.Graph) -> dict[int, bool]:
    """Return their positions, each with whether it is given other memory, as by `x.data = y`.

    `traced` is Dynamo's graph, and `lowered` its functional form. There are none if any has a
    history, or shares its memory.
    """
    given, places = traced.find_nodes(op="placeholder"), lowered.find_nodes(op="placeholder")
    if len(places) != len(given):
        return {}
    written = {
        places.index(x.args[0]): target is _WRITES[1]
        for target in _WRITES
        for x in lowered.find_nodes(op="call_function", target=target)
        if x.args[0] in places
    }
    own = examples_of([given[i] for i in written])
    others = examples_of([results_of(traced), [x for i, x in enumerate(given) if i not in written]])
    is_apart = len(storages_of(own) - storages_of(others)) == len(written)
    return written if is_apart and not any(x.grad_fn for x in own) else {}


def returning_writes(module: fx.GraphModule, written: Collection[int]) -> fx.GraphModule:
    """Return a module that leaves those arguments alone, and gives their new values last."""
    graph = deepcopy(module.graph)
    places, copies = graph.find_nodes(op="placeholder"), []
    with graph.inserting_before(places[-1].next):
        for place in (places[i] for i in written):
            copies.append(copy := graph.call_method("clone", (place,)))
            place.replace_all_uses_with(copy, lambda user: user is not copies[-1])
    with graph.inserting_before(graph.output_node()):
        values = [graph.call_method("detach", (x,)) for x in copies]
    graph.output_node().args = ((*results_of(graph), *values),)
    return fx.GraphModule(module, graph)


def store(
    arguments: Sequence[Any], written: Mapping[int, bool], values: Sequence[torch.Tensor]
) -> None:
    """Make the writes that `returning_writes` took out."""
    copies = []
    for (position, is_rebound), value in zip(written.items(), values, strict=True):
        if is_rebound:
            arguments[position].data = value
        else:
            copies.append((arguments[position], value))
    if copies:
        torch._foreach_copy_(*zip(*copies, strict=True))
