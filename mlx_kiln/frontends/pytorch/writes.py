"""Finds the writes in one of Dynamo's graphs that bear on its gradient.

Autograd saves a tensor's memory, and a compiled graph its values. They differ after a write.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.nn import functional

from mlx_kiln.frontends.pytorch.examples import examples_of, storages_of, version_of
from mlx_kiln.frontends.pytorch.importer import results_of
from mlx_kiln.frontends.pytorch.lowering import Function
from mlx_kiln.frontends.pytorch.tensors import storage_of

_STATISTICS = {
    functional.batch_norm: slice(1, 3),
    functional.instance_norm: slice(1, 3),
    torch.batch_norm: slice(3, 5),
    torch.ops.aten.batch_norm.default: slice(3, 5),
    torch.ops.aten.instance_norm.default: slice(3, 5),
}
"""Where each norm takes its running statistics. Its sixth argument says whether it updates them."""


def writes_what_its_gradient_reads(module: fx.GraphModule, weights: Collection[int]) -> bool:
    """Whether autograd may save memory that a call writes to, or a checkpoint repeat a write.

    `weights` has the positions of the parameters and buffers.
    """
    places = module.graph.find_nodes(op="placeholder")
    changed = {
        i: examples_of(x) for i, x in enumerate(places) if any(map(version_of, examples_of(x)))
    }
    repeated = storages_of(*changed.values())
    written = _uncounted(module) | storages_of(*(x for i, x in changed.items() if i in weights))
    if not (written or repeated):
        return False
    needed = storages_of(examples_of(results_of(module.graph)))
    for node in reversed(module.graph.nodes):
        results = examples_of(node) or examples_of(node.args[:1])  # as `x[i] = y` has none
        if node.op == "placeholder" or not needed & storages_of([x for x in results if x.grad_fn]):
            continue
        operands = [x for x in node.all_input_nodes if x not in _updated_statistics(node)]
        needed |= (read := storages_of(results, examples_of(operands)))
        if read & written or (node.target is tag_activation_checkpoint and read & repeated):
            return True
    return False


def counting_like_pytorch(function: Function, module: fx.GraphModule) -> Function:
    """Return `function`, leaving alone the versions of the arguments whose writes have no count."""
    uncounted, places = _uncounted(module), module.graph.find_nodes(op="placeholder")
    quiet = [
        i
        for i, place in enumerate(places)
        if any(storage_of(x) in uncounted and not version_of(x) for x in examples_of(place))
    ]

    def call(*arguments: Any) -> Any:
        tensors = tuple(arguments[i] for i in quiet if not arguments[i].is_inference())
        with torch.autograd.grad_mode._unsafe_preserve_version_counter(tensors):
            return function(*arguments)

    return call if quiet else function


def saved_results(graph: fx.Graph) -> list[int]:
    """Return the positions of the results that their own gradient reads, as a sigmoid's does."""
    made = examples_of([x for x in graph.nodes if x.op != "placeholder"])
    saved = storages_of([x for x in made if hasattr(x.grad_fn, "_raw_saved_result")])
    return [i for i, x in enumerate(results_of(graph)) if storages_of(examples_of(x)) & saved]


def _uncounted(module: fx.GraphModule) -> set[int]:
    """Return the storages that it writes to through `.data`, or as a norm's statistics."""
    found: list[Any] = []
    for node in _nodes(module):
        if node.target is torch._C._autograd._get_data_attr:  # type: ignore[attr-defined]
            found += filter(version_of, examples_of(node))
        elif node.target is torch.Tensor.set_:  # as Dynamo spells `x.data = y`
            found += examples_of(node)
        found += examples_of(_updated_statistics(node))
    return storages_of(found)


def _updated_statistics(node: fx.Node) -> tuple[Any, ...]:
    """A norm's gradient does not read these."""
    updates = node.args[5:6] == (True,) and node.target in _STATISTICS
    return node.args[_STATISTICS[node.target]] if updates else ()


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (
        x for each in module.modules() if isinstance(each, fx.GraphModule) for x in each.graph.nodes
    )
