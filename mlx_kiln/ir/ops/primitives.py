"""MLX's primitives that no other op stands for. Each runs again through MLX's Python functions.

A complex value is held as float32, with a last axis for its real and imaginary parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_kiln.ir.ops.movement import inverse
from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import DType, Shape, TensorType

COMPLEX = "complex64"
Replay = Callable[..., Any]
"""Takes the operands, the first result's shape and type, and then the primitive's arguments."""
Arrays = Sequence[mx.array]

_UPDATES = ("maximum", "minimum", "add", "multiply")
"""By MLX's number for each. The next one replaces."""


def held_type(dtype: str, shape: Shape) -> TensorType:
    if dtype == COMPLEX:
        return TensorType(DType.f32, (*shape, 2))
    return TensorType(DType[dtype], shape)


def _mlx_type(dtype: str) -> mx.Dtype:
    return mx.complex64 if dtype == COMPLEX else DType[dtype].mlx


def _plain(function: Callable[..., Any]) -> Replay:
    """For a primitive whose arguments are those of the function, in order."""
    return lambda arrays, shape, dtype, *arguments: function(*arrays, *arguments)


def _on_cpu(function: Callable[..., Any]) -> Replay:
    return _plain(lambda *arguments: function(*arguments, stream=mx.cpu))


def _reshape(arrays: Arrays, shape: Shape, *_: Any) -> mx.array:
    return arrays[0].reshape(shape)


def slices(starts: Shape, counts: Shape, steps: Shape) -> tuple[slice, ...]:
    stops = (start + n * step for start, n, step in zip(starts, counts, steps, strict=True))
    return tuple(map(slice, starts, (x if x >= 0 else None for x in stops), steps))


def _updated(x: mx.array, index: Any, values: mx.array, how: int) -> mx.array:
    if how < len(_UPDATES):
        combined: mx.array = getattr(x.at[index], _UPDATES[how])(values)
        return combined
    result = mx.array(x)
    result[index] = values
    return result


def _slice_update(
    arrays: Arrays, shape: Shape, dtype: mx.Dtype, how: int, starts: Shape, _: Shape, steps: Shape
) -> mx.array:
    x, values = arrays
    return _updated(x, slices(starts, values.shape, steps), values, how)


def _windows(x: mx.array, starts: Arrays, axes: Shape, window: Shape) -> tuple[Shape, Any]:
    """Return the order that puts the indexed axes first, and the index of the windows in it."""
    others, index = [axis for axis in range(x.ndim) if axis not in axes], list[Any]()
    for place, (at, axis) in enumerate(zip(starts, axes, strict=True)):
        at = at.reshape(*at.shape, *(1,) * len(axes))
        if window[axis] > 1:
            along = mx.arange(window[axis]).reshape(-1, *(1,) * (len(axes) - 1 - place))
            at = mx.where(at < 0, at + x.shape[axis], at) + along.astype(at.dtype)
        index.append(at)
    return (*axes, *others), (*index, *(slice(window[axis]) for axis in others))


def _last_axes_in(order: Shape, x: mx.array) -> mx.array:
    outer = x.ndim - len(order)
    return x.transpose([*range(outer), *(outer + axis for axis in order)])


def _gather(arrays: Arrays, shape: Shape, _: mx.Dtype, axes: Shape, window: Shape) -> mx.array:
    x, *starts = arrays
    order, index = _windows(x, starts, axes, window)
    return _last_axes_in(inverse(order), x.transpose(order)[index]).reshape(shape)


def _scatter(arrays: Arrays, shape: Shape, _: mx.Dtype, how: int, axes: Shape) -> mx.array:
    x, *starts, values = arrays
    order, index = _windows(x, starts, axes, values.shape[values.ndim - x.ndim :])
    result = _updated(x.transpose(order), index, _last_axes_in(order, values), how)
    return result.transpose(inverse(order))


def _masked_scatter(arrays: Arrays, *_: Any) -> mx.array:
    """Each place along the first axis has its own values."""
    each = zip(*arrays, strict=True)
    return mx.stack([_updated(x, mask, new.flatten(), len(_UPDATES)) for x, mask, new in each])


def _scatter_axis(arrays: Arrays, shape: Shape, _: mx.Dtype, how: int, axis: int) -> mx.array:
    x, indices, values = arrays
    if how:
        return mx.put_along_axis(x, indices, values, axis)
    # Python has no name for the form that adds, but it is the gradient of the gather.
    return x + mx.vjp(lambda y: mx.take_along_axis(y, indices, axis), [x], [values])[1][0]


def _pad(arrays: Arrays, shape: Shape, _: mx.Dtype, axes: Shape, low: Shape, high: Shape) -> Any:
    widths = dict(zip(axes, zip(low, high, strict=True), strict=True))
    x, fill = arrays
    return mx.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], constant_values=fill)


def _fft(
    arrays: Arrays, shape: Shape, _: mx.Dtype, axes: Shape, inverse: bool, real: bool, *odd: bool
) -> mx.array:
    function = getattr(mx.fft, f"{'i' * inverse}{'r' * real}fftn")
    sizes = shape if inverse else arrays[0].shape
    result: mx.array = function(arrays[0], [sizes[axis] for axis in axes], list(axes))
    return result


def _random_bits(arrays: Arrays, shape: Shape, dtype: mx.Dtype, *_: Any) -> mx.array:
    """A split of a key is its bits. An odd number of them are the same once cast to float32."""
    (key,), count = arrays, math.prod(shape)
    if dtype != mx.uint32 or key.ndim != 1:
        raise ValueError("it draws fewer than 32 bits, or from several keys")
    if count % 2:
        return (mx.random.uniform(shape=shape, key=key) * 2.0**32).astype(dtype)
    return mx.random.split(key, count // 2).reshape(shape)


def _scan(
    arrays: Arrays, shape: Shape, _: mx.Dtype, how: int, axis: int, reverse: bool, inclusive: bool
) -> mx.array:
    running = (mx.cummax, mx.cummin, mx.cumsum, mx.cumprod, mx.logcumsumexp)[how]
    return running(arrays[0], axis, reverse=reverse, inclusive=inclusive)


def _reduce(arrays: Arrays, shape: Shape, _: mx.Dtype, how: int, axes: Shape) -> mx.array:
    return (mx.all, mx.any, mx.sum, mx.prod, mx.min, mx.max)[how](arrays[0], axes, keepdims=True)


def _convolve(arrays: Arrays, shape: Shape, _: mx.Dtype, *arguments: Any) -> mx.array:
    strides, low, high, *rest = arguments
    if low != high:  # Metal's routes are told only the low padding
        raise ValueError("its padding is unequal")
    return mx.conv_general(arrays[0], arrays[1], strides, low, *rest)


def _rotary(
    arrays: Arrays, shape: Shape, _: mx.Dtype, width: int, in_pairs: bool, base: float, *rest: Any
) -> mx.array:
    (x, offset, *periods), (scale, is_forward) = arrays, rest
    if not is_forward:
        raise ValueError("it is a gradient")
    rates: Any = {"base": None, "freqs": periods[0]} if periods else {"base": base}
    return mx.fast.rope(x, width, traditional=in_pairs, scale=scale, offset=offset, **rates)


def _gather_product(arrays: Arrays, shape: Shape, _: mx.Dtype, *is_sorted: bool) -> mx.array:
    x, y, left, right = arrays
    return mx.gather_mm(x, y, left, right)


_SAME_NAME = (
    "Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh ArgPartition ArgSort Conjugate "
    "Cos Cosh Divide DivMod ErfInv Exp Imag Log1p LogAddExp Matmul Multiply Negative Partition "
    "Power Real Sin Sinh Sort Square Subtract Tan Tanh Transpose"
)

REPLAYS: dict[str, Replay] = {
    **{name: _plain(getattr(mx, name.lower())) for name in _SAME_NAME.split()},
    **dict.fromkeys(("ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"), _reshape),
    **dict.fromkeys(("AsType", "Broadcast", "Full"), lambda arrays, *_: arrays[0]),
    "AddMM": _plain(lambda x, y, added, alpha, beta: mx.addmm(added, x, y, alpha, beta)),
    "AsStrided": _plain(mx.as_strided),
    "Cholesky": _on_cpu(mx.linalg.cholesky),
    "Concatenate": lambda arrays, shape, dtype, axis: mx.concatenate(list(arrays), axis),
    "Convolution": _convolve,
    "DynamicSlice": _plain(lambda x, at, axes, sizes: mx.slice(x, at, axes, sizes)),
    "DynamicSliceUpdate": _plain(mx.slice_update),
    "Equal": _plain(lambda x, y, nan: (x == y) | (nan and mx.isnan(x) & mx.isnan(y))),
    "FFT": _fft,
    "FloorDivide": _plain(mx.floor_divide),
    "Gather": _gather,
    "GatherAxis": _plain(mx.take_along_axis),
    "GatherMM": _gather_product,
    "Hadamard": _plain(mx.hadamard_transform),
    "Inverse": _plain(
        lambda x, is_triangular, upper: (
            mx.linalg.tri_inv(x, upper, stream=mx.cpu)
            if is_triangular
            else mx.linalg.inv(x, stream=mx.cpu)
        )
    ),
    "Log": _plain(lambda x, base: (mx.log2, mx.log10, mx.log)[base](x)),
    "LogSumExp": _plain(lambda x: mx.logsumexp(x, -1, keepdims=True)),
    "MaskedScatter": _masked_scatter,
    "Pad": _pad,
    "QRF": _on_cpu(mx.linalg.qr),
    "RandomBits": _random_bits,
    "Reduce": _reduce,
    "RoPE": _rotary,
    "Scan": _scan,
    "Scatter": _scatter,
    "ScatterAxis": _scatter_axis,
    "SearchSorted": _plain(lambda x, y, right: mx.searchsorted(x, y, "right" if right else "left")),
    "Select": _plain(mx.where),
    "Slice": lambda x, shape, dtype, starts, _, steps: x[0][slices(starts, shape, steps)],
    "SliceUpdate": _slice_update,
    "Split": _plain(lambda x, places, axis: mx.split(x, list(places), axis)),
    "Sqrt": _plain(lambda x, reciprocal: (mx.rsqrt if reciprocal else mx.sqrt)(x)),
    "SVD": _on_cpu(mx.linalg.svd),
    "View": lambda arrays, shape, dtype, _: arrays[0].view(dtype),
}


def _result_types(
    *operands: TensorType, shapes: tuple[Shape, ...], gives: tuple[str, ...], **_: Any
) -> tuple[TensorType, ...]:
    return tuple(map(held_type, gives, shapes))


@op("primitive", _result_types, side_operands=True, strided=True)
def primitive(
    *operands: mx.array,
    name: str,
    arguments: tuple[object, ...],
    takes: tuple[str, ...],
    gives: tuple[str, ...],
    shapes: tuple[Shape, ...],
) -> Any:
    """It computes in the types that it was traced with, whatever the precision around it."""
    arrays = [
        x[..., 0] + 1j * x[..., 1] if dtype == COMPLEX else x.astype(_mlx_type(dtype))
        for x, dtype in zip(operands, takes, strict=True)
    ]
    made = REPLAYS[name](arrays, shapes[0], _mlx_type(gives[0]), *arguments)
    results = []
    for y, dtype, shape in zip(
        [made] if isinstance(made, mx.array) else made, gives, shapes, strict=True
    ):
        y = mx.broadcast_to(y.astype(_mlx_type(dtype)), shape)
        results.append(mx.stack([y.real, y.imag], -1) if dtype == COMPLEX else y)
    return results if len(results) > 1 else results[0]


@op("user_kernel", _result_types, side_operands=True)
def user_kernel(
    *operands: mx.array,
    launch: object,
    takes: tuple[str, ...],
    gives: tuple[str, ...],
    shapes: tuple[Shape, ...],
) -> Any:
    """A call of the model's own `mx.fast.metal_kernel`."""
    assert callable(launch)
    results = launch([x.astype(_mlx_type(dtype)) for x, dtype in zip(operands, takes, strict=True)])
    return list(results) if len(results) > 1 else results[0]
