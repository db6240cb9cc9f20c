"""Lowers a graph of PyTorch calls to a functional ATen graph, through AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.aot_autograd import aot_module_simplified
from torch.export.exported_program import _override_composite_implicit_decomp

from mlx_kiln.frontends.pytorch.decompositions import composites, decompositions

Function = Callable[..., Any]


def lowered(
    module: fx.GraphModule,
    examples: Sequence[Any],
    compiler: Callable[[fx.GraphModule], Function],
    *,
    trains: bool = False,
) -> Function:
    """A function like `module`, for arguments like these, whose forward graph `compiler` runs.

    If it `trains`, there is a backward graph too, which PyTorch runs. Composite ops have no
    derivative of their own, so they are kept whole only if it does not.
    """
    if not trains:
        examples = [x.detach() if isinstance(x, torch.Tensor) else x for x in examples]
    whole = nullcontext() if trains else _override_composite_implicit_decomp(composites())
    # Tracing leaves the gradient mode as the graph does.
    with compile_lock, whole, torch.set_grad_enabled(torch.is_grad_enabled()):
        function: Function = aot_module_simplified(
            module,
            examples,
            fw_compiler=lambda graph, _: make_boxed_func(compiler(graph)),
            bw_compiler=lambda graph, _: make_boxed_func(graph.forward),
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )
    return function


def first_line(error: Exception) -> str:
    """PyTorch's errors from tracing go on for pages."""
    return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
