"""Calls PyTorch code with MLX or NumPy arrays, and gives MLX arrays back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch

from mlx_kiln.errors import InputError
from mlx_kiln.frontends.pytorch.containers import Copier, entries, is_plain_object, refill
from mlx_kiln.frontends.pytorch.replays import pulled_back
from mlx_kiln.frontends.pytorch.tensors import DTYPES, TORCH_TYPES, to_array, to_tensor
from mlx_kiln.ir import DType
from mlx_kiln.ir.constant import copied
from mlx_kiln.ir.tracing import submit
from mlx_kiln.ir.transforms import Cotangents, outside_transforms, with_gradient
from mlx_kiln.ir.types import Value, to_mlx


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | mx.array | np.ndarray)


def arrays_in(value: Any) -> list[Any]:
    found = []

    def noted(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    Copier(noted, is_plain_object)(value)
    return list(filter(is_array, found))


def are_placeholders(arguments: Any) -> bool:
    """Whether MLX arrays among them have no contents, as under `mx.compile`."""
    given = [x for x in arrays_in(arguments) if isinstance(x, mx.array)]
    return bool(given) and _raises_when_traced(mx.eval, given)


def _raises_when_traced(evaluate: Callable[[Any], None], arrays: Sequence[Any]) -> bool:
    """`mx.async_eval` raises under any transform, and `mx.eval` if the arrays have no contents."""
    aliases = [mx.stop_gradient(x, stream=mx.cpu) for x in arrays if isinstance(x, mx.array)]
    return not submit(aliases, evaluate)


def dtype_for(array: Any, owner: torch.nn.Module) -> torch.dtype:
    """NumPy's float64 is its default and no choice, so only a module that has that type gets it."""
    if isinstance(array, torch.Tensor):
        return array.dtype
    is_numpy = isinstance(array, np.ndarray)
    native = np.empty(0, array.dtype.newbyteorder("=")) if is_numpy else array
    try:
        dtype = TORCH_TYPES[DType.of(native)]
    except KeyError:
        raise InputError(f"an argument holds {array.dtype}, and not real numbers") from None
    if not is_numpy or dtype is not torch.float64:
        return dtype
    attributes = (x for module in owner.modules() for x in vars(module).values())
    held = (*owner.parameters(), *owner.buffers(), *attributes)
    return dtype if any(getattr(x, "dtype", None) is dtype for x in held) else torch.float32


def device_of(owner: torch.nn.Module) -> torch.device:
    first = next(owner.parameters(), next(owner.buffers(), None))
    return torch.device("cpu") if first is None else first.device


def exact_tensor(array: Value) -> torch.Tensor:
    """A copy on the CPU, with the array's own element type."""
    return to_tensor(to_mlx(array), torch.device("cpu"))


def as_tensor(array: Value, owner: torch.nn.Module) -> torch.Tensor:
    """A copy, on the module's device."""
    if isinstance(array, np.ndarray):
        array = to_mlx(np.array(array, DTYPES[dtype_for(array, owner)].numpy, order="C"))
    return to_tensor(array, device_of(owner))


def with_tensors(value: Any, owner: torch.nn.Module) -> Any:
    """With a tensor in place of each MLX array."""

    def converted(x: Any) -> Any:
        return as_tensor(x, owner) if isinstance(x, mx.array) else x

    return Copier(converted, is_plain_object)(value)


def as_array(tensor: torch.Tensor) -> mx.array:
    """A copy, since the module may write to the tensor later."""
    mx.eval(array := copied(to_array(tensor)))
    return array


def call_with_arrays(
    function: Callable[..., Any],
    positional: Sequence[Any],
    named: Mapping[str, Any],
    owner: torch.nn.Module,
) -> Any:
    """The function's changes to its arguments, such as to a cache, reach the caller's own."""
    given = [x for x in arrays_in((positional, named)) if isinstance(x, mx.array)]
    is_differentiated = _raises_when_traced(mx.async_eval, given)
    leaves: list[tuple[mx.array, torch.Tensor]] = []

    def inward(value: Any) -> Any:
        if not isinstance(value, mx.array | np.ndarray):
            return value
        tensor = as_tensor(value, owner)
        if is_differentiated and isinstance(value, mx.array) and tensor.is_floating_point():
            leaves.append((value, tensor.requires_grad_()))
            return tensor.clone()  # which may be written to
        return tensor

    # Outside inference mode, tensors count their writes.
    with torch.inference_mode(False), torch.set_grad_enabled(is_differentiated):
        copier = Copier(inward, is_plain_object)
        positional, named = copier((positional, named))
        originals = {id(tensor): array for array, tensor in copier.pairs() if is_array(array)}
        inputs = [(tensor, tensor._version) for array, tensor in copier.pairs() if is_array(array)]
        result = function(*positional, **named)
    written = [tensor for tensor, version in inputs if tensor._version != version]
    containers = [
        (x, twin) for x, twin in copier.pairs() if not (is_array(x) or isinstance(x, tuple))
    ]
    kept = (x for x in arrays_in([twin for _, twin in containers]) if id(x) not in originals)
    tensors = [x for x in arrays_in([result, written, list(kept)]) if torch.is_tensor(x)]
    arrays = dict(zip(map(id, tensors), _attached(leaves, tensors), strict=True))
    for tensor in written:
        originals[id(tensor)][...] = arrays[id(tensor)]
    outward = Copier(lambda x: arrays.get(id(x), originals.get(id(x), x)), is_plain_object)
    for container, twin in containers:
        outward.take_as(twin, container)
    for container, twin in containers:
        refill(container, {key: outward(value) for key, value in entries(twin).items()})
    return outward(result)


def _attached(
    leaves: Sequence[tuple[mx.array, torch.Tensor]], tensors: Sequence[torch.Tensor]
) -> list[mx.array]:
    """The tensors as arrays. MLX's gradient with respect to the leaves' arrays is PyTorch's."""
    arrays = list(map(as_array, tensors))
    inputs = [leaf for _, leaf in leaves]

    def pullback(primals: Sequence[mx.array], cotangents: Cotangents) -> list[mx.array]:
        floats = {i: x for i, x in cotangents.items() if tensors[i].is_floating_point()}
        seeds = {i: to_tensor(x, tensors[i].device).requires_grad_() for i, x in floats.items()}
        every = list(map(seeds.get, range(len(tensors))))
        found = outside_transforms(partial(pulled_back, tensors, inputs, every, keeps_graph=True))
        gradients = [
            torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)
        ]
        pairs = zip((*primals, *floats.values()), (*inputs, *seeds.values()), strict=True)
        return _attached(list(pairs), gradients)

    return with_gradient([array for array, _ in leaves], arrays, pullback)
