"""Keeps norms, attention, pools and resizes whole while AOTAutograd traces a gradient.

Autograd would take each apart in its own way on each device, or have its backward op read
statistics. As one op of ours, with one more for its gradient, it has our kernels both ways.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._decomp import decompositions

from mlx_kiln.errors import KilnError
from mlx_kiln.frontends.pytorch.decompositions import overload_named
from mlx_kiln.frontends.pytorch.dialect import CONVERTERS, OPERAND, PREFIX, Result
from mlx_kiln.frontends.pytorch.ops.gradients import NAMESPACE, layer_backward
from mlx_kiln.frontends.pytorch.tensors import type_of
from mlx_kiln.ir import Builder
from mlx_kiln.ir.graph import input_node

Call = tuple[str, list[Any]]
"""The name of an op that has a converter, and its arguments."""

_KEYS = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
_originals: dict[str, Callable[..., Any]] = {}
"""By name, what runs an op while it is replaced."""


def _group_norm(x: Tensor, groups: int, scale: Any, shift: Any, eps: float, _: bool) -> Call:
    images, channels, *space = x.shape
    sizes = images, channels, torch.Size(space).numel()
    return "native_group_norm", [x, scale, shift, *sizes, groups, eps]


def _instance_norm(x: Tensor, scale: Any, shift: Any, *rest: Any) -> Call | None:
    mean, variance, uses_input, _, eps, _ = rest
    is_stateless = uses_input and mean is None and variance is None
    return _group_norm(x, x.shape[1], scale, shift, eps, False) if is_stateless else None


def _batch_norm(x: Tensor, scale: Any, shift: Any, *rest: Any) -> Call | None:
    _, _, is_training, momentum, eps, _ = rest
    arguments = [x, scale, shift, True, momentum, eps]
    return ("_native_batch_norm_legit.no_stats", arguments) if is_training else None


def _update_statistics(x: Tensor, scale: Any, shift: Any, mean: Any, *rest: Any) -> None:
    """A batch norm's effect. Its result is not read, and so is never computed."""
    if mean is not None:
        with torch.no_grad():
            _originals["batch_norm"](x, scale, shift, mean, *rest)


def _attention(*arguments: Any) -> Call | None:
    """PyTorch keeps one with a mask, whose hidden rows have a gradient that ours lack."""
    return None if arguments[3] is not None else ("scaled_dot_product_attention", [*arguments])


def _named(name: str, count: int | None = None) -> Callable[..., Call]:
    return lambda *arguments: (name, [*arguments[:count]])


_RESIZES = [x.removeprefix(PREFIX) for x in CONVERTERS if "upsample_" in x]
_CALLS: dict[str, Callable[..., Call | None]] = {
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _named("native_layer_norm", 5),
    "max_pool1d": _named("max_pool1d"),
    "max_pool2d": _named("max_pool2d_with_indices"),
    "max_pool3d": _named("max_pool3d_with_indices"),
    "scaled_dot_product_attention": _attention,
    **{name: _named(name) for name in ("rms_norm", *_RESIZES)},
}


@contextmanager
def layers_kept_whole() -> Iterator[None]:
    ops = {name: op for name in _CALLS if (op := overload_named(name))}
    with ExitStack() as changes:
        # oneDNN's LSTM keeps nothing for its gradient when gradients are off, as in a traced graph.
        steps = decompositions.one_layer_lstm
        changes.enter_context(
            patch.object(decompositions, "select_one_layer_lstm_function", lambda *_: steps)
        )
        for name, op in ops.items():
            own = op.py_kernels.get(_KEYS[0]) or partial(op._op_dk, _KEYS[0])
            changes.enter_context(patch.dict(_originals, {name: own}))
            changes.callback(op._dispatch_cache.clear)
            stand_in = partial(_traced, name, op)
            changes.enter_context(patch.dict(op.py_kernels, dict.fromkeys(_KEYS, stand_in)))
            op._dispatch_cache.clear()
        yield


def _traced(name: str, op: Any, *positional: Any, **named: Any) -> Any:
    declared = op._schema.arguments
    rest = [named.get(x.name, x.default_value) for x in declared[len(positional) :]]
    if call := _CALLS[name](*positional, *rest):
        target, arguments = call
        operands = list(filter(torch.is_tensor, arguments))
        with suppress(KilnError, ValueError, TypeError, LookupError):
            text = json.dumps([target, [OPERAND if torch.is_tensor(x) else x for x in arguments]])
            _check(operands, text)
            if name == "batch_norm":
                _update_statistics(*positional, *rest)
            return _Layer.apply(text, *operands)  # type: ignore[no-untyped-call]
    return _originals[name](*positional, **named)


def _check(operands: Sequence[Tensor], call: str) -> None:
    """Raise if the call has no converter, since PyTorch could not run its backward op."""
    with torch.fx.experimental.proxy_tensor.disable_proxy_modes_tracing(), torch.no_grad():
        result = type_of(_run(operands, call))
    *inputs, dy = (input_node("", x) for x in (*map(type_of, operands), result))
    layer_backward(Builder(), Result(result.dtype, result.shape), inputs, dy, call, (0,))


def _run(operands: Sequence[Tensor], call: str) -> Any:
    (name, arguments), tensors = json.loads(call), iter(operands)
    op, given = overload_named(name), [next(tensors) if x == OPERAND else x for x in arguments]
    if name == "native_group_norm":
        given[0] = given[0].contiguous()
    pairs = list(zip(op._schema.arguments, given, strict=True))
    named = {declared.name: x for declared, x in pairs if declared.kwarg_only}
    result = _originals.get(name, op)(*given[: len(given) - len(named)], **named)
    return result if torch.is_tensor(result) else result[0]


def _like_operands(
    operands: Sequence[Tensor], cotangent: Tensor, call: str, wanted: Sequence[int]
) -> list[Tensor]:
    return [torch.empty_like(operands[index]) for index in wanted]


_library = torch.library.Library(NAMESPACE, "DEF")
_library.define("layer(Tensor[] operands, str call) -> Tensor")
_library.define("layer_backward(Tensor[] operands, Tensor dy, str call, int[] wanted) -> Tensor[]")
_library.impl("layer", _run, "CompositeExplicitAutograd")
torch.library.register_fake(f"{NAMESPACE}::layer", _run)
torch.library.register_fake(f"{NAMESPACE}::layer_backward", _like_operands)
_ops = getattr(torch.ops, NAMESPACE)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: str, *operands: Tensor) -> Any:
        context.call = call
        context.save_for_backward(*operands)
        return _ops.layer(list(operands), call)

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        operands = list(context.saved_tensors)
        wanted = [i for i, is_wanted in enumerate(context.needs_input_grad[1:]) if is_wanted]
        found = _ops.layer_backward(operands, cotangent, context.call, wanted)
        return None, *map(dict(zip(wanted, found, strict=True)).get, range(len(operands)))
