"""Lowers a graph of PyTorch calls to a functional ATen graph, through AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.aot_autograd import aot_module_simplified
from torch.export.exported_program import _override_composite_implicit_decomp

from mlx_kiln.frontends.pytorch.dialect import CONVERTERS, PREFIX
from mlx_kiln.frontends.pytorch.importer import op_name

aten = torch.ops.aten
Function = Callable[..., Any]
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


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
    whole = nullcontext() if trains else _override_composite_implicit_decomp(_composites())
    with compile_lock, whole:
        function: Function = aot_module_simplified(
            module,
            examples,
            fw_compiler=lambda graph, _: make_boxed_func(compiler(graph)),
            bw_compiler=lambda graph, _: make_boxed_func(graph.forward),
            decompositions=_decompositions(),
            keep_inference_input_mutations=True,
        )
    return function


def is_taken_apart(op: Any) -> bool:
    """Whether PyTorch turns an op into others before the importer sees it."""
    return op_name(op) not in CONVERTERS and (op in _decompositions() or _is_composite(op))


@cache
def _decompositions() -> dict[Any, Function]:
    """PyTorch's way to core ATen, for the ops that have no converter."""
    settled = {aten._assert_tensor_metadata.default: lambda *_, **__: None}  # by tracing
    return settled | {
        op: function
        for op, function in core_aten_decompositions().items()
        if op_name(op) not in CONVERTERS and "backward" not in op_name(op) and not _is_composite(op)
    }


@cache
def _composites() -> dict[Any, Function]:
    """What to trace in place of the ops that PyTorch would take apart before we saw them."""
    ops = filter(None, map(overload_named, CONVERTERS))
    kept: dict[Any, Function] = {op: _kept_whole for op in ops if _is_composite(op)}
    return kept | {aten.instance_norm.default: _instance_norm}


def overload_named(name: str) -> Any:
    """None if this PyTorch lacks it."""
    path = [*name.removeprefix(PREFIX).split("."), "default"][:2]
    return getattr(getattr(aten, path[0], None), path[1], None)


def _is_composite(op: Any) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, _COMPOSITE
    )


def _kept_whole(*positional: Any, **named: Any) -> Any:
    return NotImplemented


def _instance_norm(x: torch.Tensor, *arguments: Any) -> Any:
    """As a group norm. PyTorch would merge the batch into the channels of a batch norm."""
    scale, shift, mean, variance, uses_input, _, eps, _ = arguments
    if uses_input and mean is None and variance is None:
        return torch.group_norm(x, x.shape[1], scale, shift, eps)
    return aten.instance_norm.default._op_dk(_COMPOSITE, x, *arguments)
