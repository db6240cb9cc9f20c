"""Lowers a graph of PyTorch calls to a functional ATen graph, through AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import default_partition
from torch.export.exported_program import _override_composite_implicit_decomp

from mlx_kiln.frontends.pytorch.decompositions import composites, decompositions
from mlx_kiln.frontends.pytorch.layers import layers_kept_whole

Function = Callable[..., Any]
_SETTINGS = {
    # A result's elements may share memory, as after `unfold`. Its cotangent's may not.
    "guess_tangent_strides_as_outputs": False,
    # In a checkpoint, this pass takes any attention for a draw, and refuses it.
    "remat_using_tags_for_fwd_loss_bwd_graph": False,
    # It would give such an attention on CUDA a generator of its own.
    "graphsafe_rng_functionalization": False,
}


def lowered(
    module: fx.GraphModule,
    examples: Sequence[Any],
    compiler: Callable[[fx.GraphModule], Function],
    *,
    trains: bool = False,
    partition: Function = default_partition,
) -> Function:
    """A function like `module`, for arguments like these, whose forward graph `compiler` runs.

    If it `trains`, there is a backward graph too, which `compiler` also runs.
    """
    if not trains:
        examples = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
    whole = layers_kept_whole() if trains else _override_composite_implicit_decomp(composites())
    settings = config.patch({k: x for k, x in _SETTINGS.items() if hasattr(config, k)})
    # Tracing leaves the gradient mode as the graph does.
    with compile_lock, whole, settings, torch.set_grad_enabled(torch.is_grad_enabled()):
        function: Function = aot_module_simplified(
            module,
            examples,
            fw_compiler=lambda graph, _: make_boxed_func(compiler(graph)),
            bw_compiler=lambda graph, _: make_boxed_func(compiler(_without_idle_draws(graph))),
            partition_fn=partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )
    return function


def _without_idle_draws(backward: fx.GraphModule) -> fx.GraphModule:
    """The partitioner leaves in it each forward draw whose operands the saved values can give.

    Nothing reads such a copy, but it would move PyTorch's generator on.
    """
    backward.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    backward.recompile()
    return backward


class _FoundError(Exception):
    """Ends AOTAutograd's work early."""


def joint_module(module: fx.GraphModule, examples: Sequence[Any]) -> fx.GraphModule:
    """Return the graph of `module` and of its gradient, with PyTorch's own derivatives.

    It takes the arguments and then a cotangent for each result that needs one. It gives the
    results, and then a gradient or None for each argument.
    """
    found = []

    def keep(joint: fx.GraphModule, *_: Any, **__: Any) -> None:
        found.append(joint)
        raise _FoundError

    with suppress(_FoundError), torch.enable_grad():
        lowered(module, examples, lambda graph: graph.forward, trains=True, partition=keep)
    (joint,) = found
    joint.graph.set_codegen(fx.graph.CodeGen())
    return joint


def first_line(error: Exception) -> str:
    """PyTorch's errors from tracing go on for pages."""
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
