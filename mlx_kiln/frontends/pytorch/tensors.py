"""Passes tensors between PyTorch and MLX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import torch
from torch.utils.dlpack import from_dlpack

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir import Array, DType, Shape, TensorType
from mlx_kiln.ir.ops.movement import inverse
from mlx_kiln.ir.tracing import submit

TORCH_TYPES: dict[DType, torch.dtype] = {x: getattr(torch, x.numpy_name) for x in DType}
DTYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
_DLPACK_CPU = (1, 0)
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


def type_of(tensor: torch.Tensor) -> TensorType:
    if tensor.dtype not in DTYPES:
        raise UnsupportedError(f"a tensor of {tensor.dtype} has no counterpart in MLX")
    return TensorType(DTYPES[tensor.dtype], tuple(tensor.shape))


def to_numpy(tensor: torch.Tensor) -> Array:
    """A copy, so that PyTorch does not mark the tensor's own memory as lent out."""
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    raw = copy.flatten().view(torch.uint8).numpy()
    return raw.view(type_of(tensor).dtype.numpy).reshape(tensor.shape)


def to_arrays(tensors: Sequence[torch.Tensor]) -> list[mx.array]:
    """Each shares a CPU tensor's memory where MLX can, as on a Mac."""
    orders = [_axes_by_stride(x.stride()) for x in tensors]
    stored = [x.detach().resolve_neg().permute(y) for x, y in zip(tensors, orders, strict=True)]
    on_cuda = {i: _blank(x) for i, x in enumerate(stored) if _is_beside_mlx(x.device, x.dtype)}
    for index, memory in _cuda_views(on_cuda).items():
        memory.copy_(stored[index])
    if on_cuda:
        torch.cuda.current_stream().synchronize()
    arrays = (on_cuda[i] if i in on_cuda else _through_cpu(x) for i, x in enumerate(stored))
    return [
        x.transpose(inverse(order), stream=mx.cpu if x.dtype == mx.float64 else None)
        for x, order in zip(arrays, orders, strict=True)
    ]


def to_array(tensor: torch.Tensor) -> mx.array:
    return to_arrays([tensor])[0]


def _blank(like: torch.Tensor) -> mx.array:
    return mx.contiguous(mx.zeros(like.shape, type_of(like).dtype.mlx))


def _through_cpu(tensor: torch.Tensor) -> mx.array:
    dtype = type_of(tensor).dtype.mlx  # without one, MLX narrows float64
    if not tensor.numel():
        return mx.zeros(tensor.shape, dtype, stream=mx.cpu)
    return mx.asarray(tensor.cpu().contiguous(), dtype)


@dataclass(frozen=True)
class Layout:
    """Where and how PyTorch expects a result to be stored."""

    device: torch.device
    strides: Shape

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(tensor.device, tensor.stride())


def to_tensors(
    arrays: Sequence[mx.array], layouts: Sequence[Layout], others: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Tensors that take over the arrays' memory, unless one of the `others` or of them has it."""
    orders = [_axes_by_stride(layout.strides) for layout in layouts]
    stored = [_in_order(*pair) for pair in zip(arrays, orders, strict=True)]
    submit(stored, mx.eval)
    taken, tensors = [_span(x) for x in others if x.is_cpu], []
    views = _views(stored, [layout.device for layout in layouts])
    for view, order, layout in zip(views, orders, layouts, strict=True):
        tensor = view.permute(inverse(order))
        start, stop = span = _span(tensor)
        is_free = tensor.is_cpu and not any(low < stop and start < high for low, high in taken)
        if is_free and layout == Layout.of(tensor):
            taken.append(span)
            tensors.append(tensor.data)  # which autograd does not take for a view
        else:
            own = torch.empty_strided(
                tensor.shape, layout.strides, dtype=tensor.dtype, device=layout.device
            )
            once = tuple(slice(None if stride else 1) for stride in layout.strides)
            own[once].copy_(tensor[once])  # PyTorch refuses a write along an expanded axis
            tensors.append(own)
    if any(x.is_cuda for x in tensors):
        torch.cuda.current_stream().synchronize()  # before MLX takes its memory back
    return tensors


def to_tensor(array: mx.array, device: torch.device) -> torch.Tensor:
    """A copy."""
    (view,) = _views([_in_order(array, tuple(range(array.ndim)))], [device])
    tensor = view.to(device, copy=True)
    if tensor.is_cuda:
        torch.cuda.current_stream().synchronize()  # before MLX takes its memory back
    return tensor


def _axes_by_stride(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _in_order(array: mx.array, order: Shape) -> mx.array:
    with mx.stream(mx.cpu if array.dtype == mx.float64 else mx.default_device()):
        return mx.contiguous(array.transpose(order))


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = address_of(tensor)
    return start, start + tensor.untyped_storage().nbytes()


def _views(arrays: Sequence[mx.array], devices: Sequence[torch.device]) -> list[torch.Tensor]:
    """Each contiguous array's memory: on its device if it is there already, and else on the CPU."""
    pairs = enumerate(zip(arrays, devices, strict=True))
    on_cuda = _cuda_views({i: x for i, (x, to) in pairs if _is_beside_mlx(to, _torch_type(x))})
    return [on_cuda[i] if i in on_cuda else _cpu_view(x) for i, x in enumerate(arrays)]


def _torch_type(array: mx.array) -> torch.dtype:
    return TORCH_TYPES[DType.of(array)]


def _cpu_view(array: mx.array) -> torch.Tensor:
    if not array.size:
        return torch.empty(array.shape, dtype=_torch_type(array))
    return from_dlpack(array.__dlpack__(dl_device=_DLPACK_CPU))


def _is_beside_mlx(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether MLX keeps such an array on that very NVIDIA GPU."""
    is_first = device.type == "cuda" and not device.index
    return is_first and dtype is not torch.float64 and mx.default_device() == mx.Device(mx.gpu, 0)


def _cuda_views(arrays: Mapping[int, mx.array]) -> dict[int, torch.Tensor]:
    """The memory of those contiguous arrays that have any.

    MLX has no DLPack for CUDA, so a kernel tells each address. One wait serves them all.
    """
    raws = {i: x.flatten().view(mx.uint8) for i, x in arrays.items() if x.size}
    if not raws:
        return {}
    addresses: Any = mx.concatenate(list(map(_address, raws.values()))).tolist()
    views = {}
    for (index, raw), address in zip(raws.items(), addresses, strict=True):
        interface = {"shape": raw.shape, "typestr": "|u1", "data": (address, False), "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=raw))
        views[index] = memory.view(_torch_type(arrays[index])).view(arrays[index].shape)
    return views


def _address(array: mx.array) -> mx.array:
    results: list[mx.array] = _address_kernel()(
        inputs=[array],
        output_shapes=[(1,)],
        output_dtypes=[mx.uint64],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )
    return results[0]


@cache
def _address_kernel() -> Any:
    return mx.fast.cuda_kernel(
        "address_of", ["x"], ["y"], "y[0] = reinterpret_cast<size_t>(&x[0]);"
    )
