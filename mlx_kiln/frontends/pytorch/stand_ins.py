"""Updated and adapted weights. They take the module's places only while the compiled model runs."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch.func import functional_call

from mlx_kiln.errors import InputError, UnsupportedError
from mlx_kiln.frontends.pytorch.snapshots import Snapshot, forget
from mlx_kiln.ir import Array


class Change(NamedTuple):
    """`scale * up @ down`, in the layout of PyTorch's linear layers and convolutions."""

    down: Array
    up: Array
    scale: float


class _StandIn(NamedTuple):
    tensor: torch.Tensor
    basis: Snapshot
    """Of the weight that it replaces. It serves for as long as that stays the same."""


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Tied weights have several names."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    return {**parameters, **dict(module.named_buffers(remove_duplicate=False))}


def scope_of(weights: Mapping[str, torch.Tensor], owner: torch.nn.Module) -> str:
    """The path, within `owner`, of the module that has these weights under these names."""
    paths = {id(tensor): name for name, tensor in weights_of(owner).items()} if weights else {}
    for name, tensor in weights.items():
        if (path := paths.get(id(tensor), "")).endswith(name):
            return path.removesuffix(name).rstrip(".")
    return ""


class StandIns:
    """Being in the module, they also reach the ops and the gradients that PyTorch computes."""

    def __init__(self, owner: torch.nn.Module) -> None:
        self._owner = owner
        self._assigned: dict[str, _StandIn] = {}
        self._merged: dict[str, _StandIn] = {}
        self._changes: Mapping[str, Sequence[Change]] = {}
        self._last_used: dict[str, torch.Tensor] = {}

    @property
    def assigned(self) -> dict[str, torch.Tensor]:
        """A weight that the module has changed since has its own values again."""
        own = weights_of(self._owner) if self._assigned else {}
        items = self._assigned.items()
        self._assigned = {k: x for k, x in items if k in own and x.basis.holds_for(own[k])}
        return {name: each.tensor for name, each in self._assigned.items()}

    def assign(self, values: Mapping[str, torch.Tensor]) -> None:
        own = weights_of(self._owner)
        new = {id(own[name]): _stand_in(own[name], value) for name, value in values.items()}
        self._assigned |= {name: new[id(x)] for name, x in own.items() if id(x) in new}

    def adapt(self, changes: Mapping[str, Sequence[Change]]) -> None:
        """`changes` are by the name of the weight. If one does not fit, nothing is changed."""
        weights = weights_of(self._owner) | self.assigned
        present = [name for name in changes if name in weights]
        for name in present:
            _check_no_copy(self._owner, name, changes)
        self._merged = {x: self._merge(x, weights[x], changes[x]) for x in present}
        self._changes = changes

    @contextmanager
    def in_place(self) -> Iterator[None]:
        if not (self._assigned or self._changes or self._last_used):
            yield
            return
        own, used = weights_of(self._owner), self.assigned
        for name, changes in self._changes.items():
            if (weight := used.get(name, own.get(name))) is None:
                message = f"an adapter no longer changes {name!r}, which the module lacks"
                warnings.warn(message, stacklevel=6)
                continue
            if name not in self._merged or not self._merged[name].basis.holds_for(weight):
                self._merged[name] = self._merge(name, weight, changes)
            used[name] = self._merged[name].tensor
        self._put(used)
        try:
            yield
        finally:
            self._put({name: own[name] for name in used})
        # Only now, since the plans for the new weights were made from those for the old.
        for name in used.keys() - self._last_used.keys():
            forget(own[name])
        self._last_used = used

    def _put(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            layer = self._owner.get_submodule(path)
            places: dict[str, Any] = (
                layer._parameters if leaf in layer._parameters else layer._buffers
            )
            places[leaf] = tensor

    @torch.no_grad()
    def _merge(self, name: str, weight: torch.Tensor, changes: Sequence[Change]) -> _StandIn:
        path = name.rpartition(".")[0]
        if not weight.is_floating_point() or weight.ndim < 2:
            raise UnsupportedError(
                f"an adapter cannot be applied to {path!r}, a weight of {weight.dtype}"
            )
        total = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
        for down, up, scale in changes:
            shape = [len(up), *down.shape[1:]]
            is_turned = weight.ndim == 2 and _is_by_inputs(
                self._owner.get_submodule(path), path, len(up)
            )
            target = total.T if is_turned else total
            if [n for n in shape if n > 1] != [n for n in target.shape if n > 1]:
                raise InputError(
                    f"the adapter is for a weight of {shape}, and {path!r} has {list(target.shape)}"
                )
            product = torch.tensor(up) @ torch.tensor(down).flatten(1)
            target += scale * product.reshape(target.shape).to(total.device)
        return _stand_in(weight, total)


def _check_no_copy(owner: torch.nn.Module, name: str, adapted: Container[str]) -> None:
    """Raise if the layer's parent keeps its weight joined to others, or cached in another form."""
    path = name.rpartition(".")[0]
    parent, weight = path.rpartition(".")[0], owner.get_submodule(path).weight
    if not isinstance(weight, torch.Tensor) or weight.ndim != 2 or not weight[0].any():
        return
    children = dict(owner.get_submodule(parent).named_children())
    for child, module in {"": owner.get_submodule(parent), **children}.items():
        for key, other in (vars(module) | module._buffers | module._parameters).items():
            other_name = ".".join(filter(None, (parent, child, key)))
            if not isinstance(other, torch.Tensor) or other_name in adapted:
                continue
            if other.ndim != 2 or not other.is_floating_point():
                continue
            # A parameter of the same size is another layer's, which may have started out equal.
            least = weight.numel() + isinstance(other, torch.nn.Parameter)
            row = weight[0].detach().to(other)
            lines = (x for x in (other, other.T) if x.shape[1] == len(row))
            if other.numel() >= least and any(x.eq(row).all(1).any() for x in lines):
                raise UnsupportedError(
                    f"an adapter cannot act on {path!r}, since {other_name!r} holds a copy of its "
                    "weight that the model may read in its place"
                )


@torch.inference_mode(False)
def _stand_in(weight: torch.Tensor, values: torch.Tensor) -> _StandIn:
    tensor = torch.empty_like(weight).copy_(values.detach())
    if isinstance(weight, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, weight.requires_grad)
    if tensor.requires_grad:  # its gradient goes on to the weight

        def pass_on(own: torch.Tensor) -> None:
            gradient, own.grad = own.grad, None
            torch.autograd.backward(weight, gradient)

        tensor.register_post_accumulate_grad_hook(pass_on)
    return _StandIn(tensor, Snapshot(weight))


def _is_by_inputs(layer: torch.nn.Module, path: str, outputs: int) -> bool:
    """Whether a layer's matrix is [inputs, outputs]. For a square one, its results show that."""
    weight = layer.get_parameter("weight")
    if isinstance(layer, torch.nn.Linear) or len(set(weight.shape)) > 1:
        return len(weight) != outputs and not isinstance(layer, torch.nn.Linear)
    with suppress(Exception):  # it may be no linear layer, and raise anything
        units = torch.eye(outputs, dtype=weight.dtype, device=weight.device)
        probe = torch.ones_like(units).triu()
        rows, bias = (functional_call(layer, {"weight": probe}, x) for x in (units, 0 * units))
        for is_by_inputs, expected in ((True, probe), (False, probe.T)):
            if torch.equal(rows - bias > 0.5 * (rows - bias).max(), expected.bool()):
                return is_by_inputs
    message = f"no product shows the layout of {path!r}, so it is taken as [outputs, inputs]"
    warnings.warn(message, stacklevel=2)
    return False
