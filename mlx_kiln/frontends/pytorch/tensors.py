"""Passes tensors between PyTorch and MLX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import mlx.core as mx
import torch
from torch.utils.dlpack import from_dlpack

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.pytorch import cuda_copies
from mlx_kiln.ir import Array, DType, Shape, TensorType
from mlx_kiln.ir.ops.movement import inverse
from mlx_kiln.ir.tracing import submit

TORCH_TYPES: dict[DType, torch.dtype] = {x: getattr(torch, x.numpy_name) for x in DType}
DTYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
Orders = Mapping[int, Shape]
"""How a plan stores some of its arrays, by position: their axes, from the outermost."""
NO_ORDERS: Orders = MappingProxyType({})
_GPU_TYPES = DTYPES.keys() - {torch.float64}
_DLPACK_CPU, _FIRST_GPU = (1, 0), mx.Device(mx.gpu, 0)
_KEPT_LAYOUTS = 4096
address_of: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
"""Where a tensor's storage starts. Unlike `data_ptr`, it does not count as a write."""


def has_type(value: Any) -> bool:
    """Whether it is a tensor that the IR can describe."""
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in DTYPES
        and value.layout is torch.strided
        and not value.is_meta
        and all(isinstance(size, int) for size in value.shape)
    )


def storage_of(tensor: torch.Tensor) -> int:
    """Return the identity of its storage, which its views share."""
    return int(tensor.untyped_storage()._cdata)


def users_of_storage(tensor: torch.Tensor) -> int:
    """Return how many tensors have its storage, with itself."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # `storage` counts too


def type_of(tensor: torch.Tensor) -> TensorType:
    if tensor.dtype not in DTYPES:
        raise UnsupportedError(f"a tensor of {tensor.dtype} has no counterpart in MLX")
    return TensorType(DTYPES[tensor.dtype], tuple(tensor.shape))


def to_numpy(tensor: torch.Tensor) -> Array:
    """A copy, so that PyTorch does not mark the tensor's own memory as lent out."""
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    raw = copy.flatten().view(torch.uint8).numpy()
    return raw.view(type_of(tensor).dtype.numpy).reshape(tensor.shape)


def to_arrays(tensors: Sequence[torch.Tensor], orders: Orders = NO_ORDERS) -> list[mx.array]:
    """Each shares a CPU tensor's memory where MLX can, as on a Mac. A copy takes its `orders`."""
    on_cuda = {i: _dense(x) for i, x in enumerate(tensors) if _is_beside_mlx(x)}
    copies = dict(
        zip(on_cuda, cuda_copies.read(_jobs(on_cuda, orders, into_array=True)), strict=True)
    )
    return [copies[i] if i in copies else _through_cpu(x) for i, x in enumerate(tensors)]


def to_array(tensor: torch.Tensor) -> mx.array:
    return to_arrays([tensor])[0]


def _through_cpu(tensor: torch.Tensor) -> mx.array:
    dtype = type_of(tensor).dtype.mlx  # without one, MLX narrows float64
    if not tensor.numel():
        return mx.zeros(tensor.shape, dtype, stream=mx.cpu)
    order = _axes_by_stride(tensor.stride())
    array = mx.asarray(tensor.detach().resolve_neg().permute(order).cpu().contiguous(), dtype)
    return array.transpose(inverse(order), stream=mx.cpu if dtype == mx.float64 else None)


@dataclass(frozen=True)
class Layout:
    """Where and how PyTorch expects a result to be stored."""

    device: torch.device
    strides: Shape

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tensor.device, tensor.stride())

    def empty(self, like: mx.array) -> torch.Tensor:
        dtype = _torch_type(like)
        return torch.empty_strided(like.shape, self.strides, dtype=dtype, device=self.device)

    def copy(self, values: torch.Tensor) -> torch.Tensor:
        own = values.new_empty_strided(values.shape, self.strides, device=self.device)
        once = tuple(slice(None if stride else 1) for stride in self.strides)
        own[once].copy_(values[once])  # PyTorch refuses a write along an expanded axis
        return own


def to_tensors(
    arrays: Sequence[mx.array],
    layouts: Sequence[Layout],
    others: Sequence[torch.Tensor],
    orders: Orders = NO_ORDERS,
) -> list[torch.Tensor]:
    """Tensors that take over the arrays' memory, unless one of the `others` or of them has it.

    Those on CUDA are copies, which are fastest if the arrays are stored in these `orders`.
    """
    pairs = list(zip(arrays, layouts, strict=True))
    blanks = {
        i: layout.empty(x) for i, (x, layout) in enumerate(pairs) if _is_mlx_gpu(layout.device)
    }
    filled = {i: _dense(x) for i, x in blanks.items() if _is_beside_mlx(x)}
    cuda_copies.write(_jobs(filled, orders, into_array=False), [arrays[i] for i in filled])
    rest = [i for i in range(len(pairs)) if i not in filled]
    found = dict(zip(rest, _from_cpu([pairs[i] for i in rest], others), strict=True))
    found |= {i: x if x is blanks[i] else layouts[i].copy(x) for i, x in filled.items()}
    return [found[i] for i in range(len(pairs))]


def to_tensor(array: mx.array, device: torch.device) -> torch.Tensor:
    """A copy."""
    strides = torch.empty(array.shape, device="meta").stride()
    (tensor,) = to_tensors([array], [Layout(device, strides)], [])
    return tensor.clone() if tensor.is_cpu else tensor


def _from_cpu(
    results: Sequence[tuple[mx.array, Layout]], others: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    orders = [_axes_by_stride(layout.strides) for _, layout in results]
    stored = [_in_order(x, order) for (x, _), order in zip(results, orders, strict=True)]
    submit(stored, mx.eval)
    taken, tensors = [_span(x) for x in others if x.is_cpu], []
    for array, order, (_, layout) in zip(stored, orders, results, strict=True):
        tensor = _cpu_view(array).permute(inverse(order))
        start, stop = span = _span(tensor)
        is_free = not any(low < stop and start < high for low, high in taken)
        if is_free and layout == Layout.of(tensor):
            taken.append(span)
            tensors.append(tensor.data)  # which autograd does not take for a view
        else:
            tensors.append(layout.copy(tensor))
    return tensors


@lru_cache(_KEPT_LAYOUTS)
def _axes_by_stride(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _in_order(array: mx.array, order: Shape) -> mx.array:
    with mx.stream(mx.cpu if array.dtype == mx.float64 else mx.default_device()):
        return mx.contiguous(array.transpose(order))


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = address_of(tensor)
    return start, start + tensor.untyped_storage().nbytes()


def _torch_type(array: mx.array) -> torch.dtype:
    return TORCH_TYPES[DType.of(array)]


def _cpu_view(array: mx.array) -> torch.Tensor:
    if not array.size:
        return torch.empty(array.shape, dtype=_torch_type(array))
    if not array.ndim:  # PyTorch refuses one of these that lies within a larger buffer
        return _cpu_view(array.reshape(1, stream=mx.cpu))[0]
    return from_dlpack(array.__dlpack__(dl_device=_DLPACK_CPU))


def _is_mlx_gpu(device: torch.device) -> bool:
    """Whether it is the NVIDIA GPU that MLX runs on."""
    return device.type == "cuda" and not device.index and mx.default_device() == _FIRST_GPU


def _is_beside_mlx(tensor: torch.Tensor) -> bool:
    """Whether it has elements, and MLX would keep them on the same NVIDIA GPU."""
    return _is_mlx_gpu(tensor.device) and tensor.dtype in _GPU_TYPES and tensor.numel() > 0


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return it if its memory holds its values and nothing between them, and else a copy."""
    if not tensor.is_neg() and _has_no_gaps(tensor.shape, tensor.stride()):
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


@lru_cache(_KEPT_LAYOUTS)
def _has_no_gaps(shape: Shape, strides: Shape) -> bool:
    blank = torch.empty_strided(shape, strides, device="meta")
    return blank.permute(_axes_by_stride(strides)).is_contiguous()


def _jobs(
    tensors: Mapping[int, torch.Tensor], orders: Orders, *, into_array: bool
) -> list[cuda_copies.Job]:
    return [
        (
            address_of(x) + int(x.storage_offset()) * x.element_size(),
            _route(x.dtype, x.shape, x.stride(), orders.get(i), into_array),
        )
        for i, x in tensors.items()
    ]


@lru_cache(_KEPT_LAYOUTS)
def _route(
    dtype: torch.dtype, shape: Shape, strides: Shape, wanted: Shape | None, into_array: bool
) -> cuda_copies.Route:
    type_, order = TensorType(DTYPES[dtype], tuple(shape)), _axes_by_stride(strides)
    return cuda_copies.route(type_, order, wanted or order, into_array=into_array)
