"""Cuts one of Dynamo's graphs after each result from which another result is computed.

Autograd sees a compiled graph as one op, with no path between its results. Without the cut, the
gradient for a tensor that a hook has kept would lack all that follows from it in the graph.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from torch import fx
from torch.fx.passes.split_module import split_module

from mlx_kiln.frontends.pytorch.importer import results_of
from mlx_kiln.frontends.pytorch.lowering import Function
from mlx_kiln.ir.graph import ancestors

Compiler = Callable[[fx.GraphModule], Function]


def in_pieces(module: fx.GraphModule, compiled: Compiler) -> Function:
    """Return what runs the graph, as `compiled` pieces that have no such inner results."""
    if not (inner := _inner_results(module.graph)):
        return compiled(module)
    nodes = list(module.graph.nodes)
    numbers = dict(zip(nodes, accumulate((x in inner for x in nodes), initial=0), strict=False))
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    for call in (x for x in whole.graph.nodes if x.op == "call_module"):
        call.op, call.target = "call_function", _piece(getattr(whole, call.target), compiled)
    whole.recompile()
    function: Function = whole.forward
    return function


def _inner_results(graph: fx.Graph) -> set[fx.Node]:
    """A tensor that is changed in place counts from its last change."""
    values = {x: x.meta.get("example_value") for x in graph.nodes if x.op != "placeholder"}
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
    function = compiled(module)

    def piece(*arguments: Any) -> Any:
        results = function(*arguments)
        return results[0] if is_lone else results

    return piece
