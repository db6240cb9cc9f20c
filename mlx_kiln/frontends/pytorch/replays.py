"""Runs one of Dynamo's graphs in PyTorch, for a gradient that only autograd itself can give."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import compress
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils.checkpoint import checkpoint

from mlx_kiln.frontends.pytorch.lowering import Function

_DEVICES = ("cpu", "cuda", "mps")


def uncompiled(module: fx.GraphModule) -> Function:
    """Return what runs one of Dynamo's graphs in PyTorch, with the original code's gradient."""
    return _with_real_checkpoints(module).forward


def _with_real_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's mark for a checkpoint does not restore the generator when it computes again."""
    twin = fx.GraphModule(module, deepcopy(module.graph))
    for name, child in twin.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(twin, name, _with_real_checkpoints(child))
    for node in twin.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
        node.target = _checkpoint
    twin.recompile()
    return twin


def _checkpoint(body: Function, *operands: Any, use_reentrant: bool = True, **named: Any) -> Any:
    """Dynamo has made operands of the body's buffers too, whose versions must not be checked."""
    whole: dict[str, Any] = {"early_stop": False} if use_reentrant else {}
    on_devices = (x.data for x in operands if torch.is_tensor(x))  # which names their generators
    return checkpoint(lambda *_: body(*operands), *on_devices, use_reentrant=False, **named | whole)


class Conditions:
    """What a call meets besides its arguments: autocast, and the generators of some devices."""

    def __init__(self, drawing: Collection[torch.device]) -> None:
        self._generators = _states(drawing)
        self._autocasts = [
            (x, torch.get_autocast_dtype(x), torch.is_autocast_enabled(x)) for x in _DEVICES
        ]

    @contextmanager
    def casting(self) -> Iterator[None]:
        with ExitStack() as modes:
            for device, dtype, is_enabled in self._autocasts:
                if is_enabled or torch.is_autocast_enabled(device):
                    modes.enter_context(torch.autocast(device, dtype, is_enabled))
            yield

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Draw the call's numbers again, and then put the generators back."""
        present = _states(self._generators)
        _set_states(self._generators)
        try:
            yield
        finally:
            _set_states(present)


def _states(devices: Collection[torch.device]) -> dict[torch.device, torch.Tensor]:
    return {
        x: torch.get_rng_state() if x.type == "cpu" else torch.get_device_module(x).get_rng_state(x)
        for x in devices
    }


def _set_states(states: Mapping[torch.device, torch.Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


class Change(NamedTuple):
    """What has become of an argument or a result since the call."""

    old: torch.Tensor
    new: torch.Tensor
    is_in_place: bool
    is_counted: bool

    def undone(self) -> torch.Tensor:
        """Return a copy with the values and the history that the call met."""
        tensor = (self.new if self.new.is_leaf else self.old).clone()
        tensor.data = self.old.detach().clone()
        return tensor

    def repeat(self, tensor: torch.Tensor) -> None:
        if self.is_in_place and tensor.shape == self.new.shape:
            tensor.data.copy_(self.new.data)
        else:
            tensor.data = self.new.data
        if self.is_counted:
            torch.autograd.graph.increment_version(tensor)


def replayed(
    in_eager: Callable[[], Function],
    conditions: Conditions,
    read: Sequence[bool],
    operands: Sequence[Any],
    keeps_graph: bool,
    changes: Mapping[int, Change] = MappingProxyType({}),
) -> tuple[Any, ...]:
    """Return the arguments' gradients. The cotangents that are `read` follow the arguments.

    The `changes`, by position among the arguments and then the results, are made again between
    the passes. So autograd itself uses, ignores or refuses each.
    """
    count = len(operands) - sum(read)
    with torch.enable_grad(), conditions.casting(), conditions.drawing():
        given = enumerate(aliases(operands[:count]))
        inputs = [changes[i].undone() if i in changes else x for i, x in given]
        results = in_eager()(*inputs)
    for position, change in changes.items():
        change.repeat((*inputs, *results)[position])
    return pulled_back(list(compress(results, read)), inputs, operands[count:], keeps_graph)


def aliases(values: Sequence[Any]) -> list[Any]:
    """So that an input which was computed from another is not counted twice."""
    return [x.view_as(x) if is_tracked(x) else x for x in values]


def is_tracked(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad


def pulled_back(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], keeps_graph: bool
) -> tuple[torch.Tensor | None, ...]:
    """Each input's gradient, or None. An output whose cotangent is None contributes nothing."""
    every_pair = zip(outputs, cotangents, strict=True)
    pairs = [(y, g) for y, g in every_pair if g is not None and is_tracked(y)]
    wanted = list(filter(is_tracked, inputs))
    if not (pairs and wanted):
        return (None,) * len(inputs)
    ends, seeds = zip(*pairs, strict=True)
    found = torch.autograd.grad(ends, wanted, seeds, create_graph=keeps_graph, allow_unused=True)
    by_input = dict(zip(map(id, wanted), found, strict=True))
    return tuple(by_input.get(id(x)) for x in inputs)
