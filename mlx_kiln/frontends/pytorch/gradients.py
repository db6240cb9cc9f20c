"""PyTorch's own gradients through a compiled graph."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from mlx_kiln.frontends.pytorch.importer import results_of
from mlx_kiln.frontends.pytorch.lowering import Function


def needs_gradient(graph: fx.Graph) -> bool:
    """Whether autograd recorded any op of a graph that Dynamo traced."""
    values = (x.meta.get("example_value") for x in graph.nodes if x.op != "placeholder")
    return any(getattr(x, "grad_fn", None) is not None for x in tree_leaves(list(values)))


def ends_without_gradient(graph: fx.Graph) -> bool:
    """Whether it turns gradients off for the code after it, as an autograd function cannot."""
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    return bool(switches) and not switches[-1].args[0]


def recomputing(forward: Function, module: fx.GraphModule) -> Function:
    """`forward`, which keeps only its inputs. Its backward pass runs `module` again, in PyTorch.

    So a call outside `torch.no_grad()` has the same plan, time and memory as one inside.
    """
    examples = (getattr(x, "meta", {}).get("example_value") for x in results_of(module.graph))
    is_tracked = list(map(_is_tracked, examples))

    class CompiledGraph(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *arguments: Any) -> tuple[Any, ...]:
            context.set_materialize_grads(False)
            context.save_for_backward(*(x if torch.is_tensor(x) else None for x in arguments))
            context.autocasts = _autocasts()
            # Detached, since autograd would forbid a later write to a view.
            outputs = [x.detach() if torch.is_tensor(x) else x for x in forward(*arguments)]
            untracked = (x for x, tracked in zip(outputs, is_tracked, strict=True) if not tracked)
            context.mark_non_differentiable(*filter(torch.is_tensor, untracked))
            return tuple(outputs)

        @staticmethod
        def backward(context: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
            with torch.enable_grad(), ExitStack() as modes:
                for setting in context.autocasts:
                    modes.enter_context(torch.autocast(*setting))
                # Aliases, so that an input which was computed from another is not counted twice.
                inputs = [x.view_as(x) if _is_tracked(x) else x for x in context.saved_tensors]
                outputs = module.forward(*inputs)
            return pulled_back(outputs, inputs, cotangents, torch.is_grad_enabled())

    function: Function = CompiledGraph.apply
    return function


def _is_tracked(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad


def _autocasts() -> list[tuple[str, torch.dtype, bool]]:
    devices = ("cpu", "cuda", "mps")
    enabled = filter(torch.is_autocast_enabled, devices)
    return [(x, torch.get_autocast_dtype(x), True) for x in enabled]


def pulled_back(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], keeps_graph: bool
) -> tuple[torch.Tensor | None, ...]:
    """Each input's gradient, or None. An output whose cotangent is None contributes nothing."""
    every_pair = zip(outputs, cotangents, strict=True)
    pairs = [(y, g) for y, g in every_pair if g is not None and _is_tracked(y)]
    wanted = list(filter(_is_tracked, inputs))
    if not (pairs and wanted):
        return (None,) * len(inputs)
    ends, seeds = zip(*pairs, strict=True)
    found = torch.autograd.grad(ends, wanted, seeds, create_graph=keeps_graph, allow_unused=True)
    by_input = dict(zip(map(id, wanted), found, strict=True))
    return tuple(by_input.get(id(x)) for x in inputs)
