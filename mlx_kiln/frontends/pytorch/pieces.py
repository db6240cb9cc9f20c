"""Cuts one of Dynamo's graphs into pieces that autograd can take for one op each.

Such an op has no path between its results, and they share no memory. So a cut follows each result
from which another is computed, as one that a hook keeps. PyTorch itself makes the views that are
returned, and the writes to an argument that has a history.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from mlx_kiln.frontends.pytorch.examples import example_of, examples_of, storages_of, version_of
from mlx_kiln.frontends.pytorch.importer import results_of
from mlx_kiln.frontends.pytorch.lowering import Function
from mlx_kiln.frontends.pytorch.tensors import storage_of
from mlx_kiln.ir.graph import ancestors

Compiler = Callable[[fx.GraphModule], Function]


def in_pieces(module: fx.GraphModule, compiled: Compiler) -> Function:
    """Return what runs the graph, as `compiled` pieces and PyTorch's ops between them."""
    inner, left = _inner_results(module.graph), _sharing_memory(module.graph)
    if not (inner or left):
        return compiled(module)
    nodes = list(module.graph.nodes)
    cuts = (x in inner or (x in left) != (y in left) for x, y in pairwise(nodes))
    numbers = dict(zip(nodes, accumulate(cuts, initial=0), strict=True))
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    kept = {f"submod_{numbers[x]}" for x in left}
    for call in (x for x in whole.graph.nodes if x.op == "call_module" and x.target not in kept):
        call.op, call.target = "call_function", _piece(getattr(whole, call.target), compiled)
    whole.recompile()
    function: Function = whole.forward
    return function


def _sharing_memory(graph: fx.Graph) -> set[fx.Node]:
    """Return the views of, and writes to, memory that a graph with a gradient shares."""
    places = graph.find_nodes(op="placeholder")
    ops = [x for x in graph.nodes if x.op in ("call_function", "call_method")]
    results = examples_of(results_of(graph))
    if not any(x.grad_fn for x in examples_of(ops)) and not any(x.requires_grad for x in results):
        return set()
    given, returned = storages_of(examples_of(places)), Counter(map(storage_of, results))
    shared = {x for x, count in returned.items() if count > 1 or x in given}
    shared |= storages_of([x for x in examples_of(places) if x.grad_fn and version_of(x)])
    found = set()
    for node in ops:
        if node.target is operator.getitem and not torch.is_tensor(example_of(node.args[0])):
            is_found = node.args[0] in found  # one of an op's results, which no cut parts from it
        else:
            own = storages_of(
                examples_of(node.args[0] if node.target is operator.setitem else node)
            )
            is_found = bool(own & shared & storages_of(examples_of(node.all_input_nodes)))
        if is_found:
            found.add(node)
    return found


def _inner_results(graph: fx.Graph) -> set[fx.Node]:
    """A tensor that is changed in place counts from its last change."""
    values = {x: example_of(x) for x in graph.nodes if x.op != "placeholder"}
    recorded = {x: id(y) for x, y in values.items() if getattr(y, "grad_fn", None) is not None}
    latest = {identity: node for node, identity in recorded.items()}
    results = {latest[recorded[x]] for x in results_of(graph) if x in recorded}

    def operands_of(node: fx.Node) -> list[fx.Node]:
        now = (latest.get(recorded.get(x, 0), x) for x in node.all_input_nodes)
        return [*node.all_input_nodes, *(x for x in now if x < node)]

    operands = [x for result in results for x in operands_of(result)]
    return results.intersection(ancestors(operands, operands_of=operands_of))


def _piece(module: fx.GraphModule, compiled: Compiler) -> Function:
    """A piece returns a lone result bare, where Dynamo's graphs return a tuple."""
    end = module.graph.output_node()
    if is_lone := not isinstance(end.args[0], tuple):
        end.args = (end.args,)
        module.recompile()
    function = in_pieces(module, compiled)

    def piece(*arguments: Any) -> Any:
        results = function(*arguments)
        return results[0] if is_lone else results

    return piece
