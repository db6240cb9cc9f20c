"""Quantised ops. Integer products are exact, and stored weights stay packed."""

from __future__ import annotations

from mlx_kiln.frontends.building.basics import (
    along,
    apply,
    axis_of,
    part,
    plus,
    reduced,
    saturate,
    squeeze,
    unsqueeze,
    where,
)
from mlx_kiln.frontends.building.convolutions import convolve_by_product
from mlx_kiln.frontends.building.products import product_of
from mlx_kiln.frontends.onnx.ops.packed import blocks_along, stays_packed, unpacked
from mlx_kiln.frontends.onnx.ops.windows import AutoPad, kernel_of, slides
from mlx_kiln.frontends.onnx.registry import MICROSOFT, Ints, converter
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require


def _spread(b: Builder, values: Node, x: Node, axis: int, block_size: int) -> Node:
    """A scale or zero point of the tensor, of an axis or of blocks, shaped to broadcast."""
    if values.size == 1:
        return b.reshape(values, ())
    axis = axis_of(axis, x.rank)
    if not block_size:
        require(values.shape == (x.shape[axis],), f"{values.type} does not fit {x.type}")
        return along(b, values, axis, x.rank)
    factors = tuple(block_size if other == axis else 1 for other in range(x.rank))
    return part(b, b.emit("upsample", values, factors=factors), axis, 0, x.shape[axis])


def _centred(b: Builder, x: Node, zero: Node | None, dtype: DType) -> Node:
    wide = b.cast(x, dtype)
    return wide if zero is None else b.emit("sub", wide, b.cast(zero, dtype))


def _quantise(b: Builder, steps: Node, zero: Node | None, dtype: DType) -> Node:
    whole = b.cast(b.emit("round", steps), DType.f32)
    return saturate(b, plus(b, whole, zero and b.cast(zero, DType.f32)), dtype)


@converter("QuantizeLinear")
@converter("QuantizeLinear", domain=MICROSOFT)
def quantize(
    b: Builder,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: bool = True,
) -> Node:
    """`saturate` only concerns 8-bit floats."""
    dtype = zero.dtype if zero else output_dtype or DType.u8
    require(not dtype.is_float, f"{dtype} is no quantised type")
    real = precision or (scale.dtype if scale.dtype.is_float else DType.f32)
    steps = b.emit("div", b.cast(x, real), b.cast(_spread(b, scale, x, axis, block_size), real))
    return _quantise(b, steps, zero and _spread(b, zero, x, axis, block_size), dtype)


@converter("DequantizeLinear")
@converter("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    b: Builder,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Node:
    dtype = output_dtype or scale.dtype
    if stays_packed(x, scale, dtype):
        is_whole = all(term.size == 1 for term in (scale, zero) if term)
        blocks = x.shape if is_whole else blocks_along(x.shape, axis, block_size)
        return unpacked(b, x, scale, zero, blocks, dtype)
    steps = _centred(b, x, zero and _spread(b, zero, x, axis, block_size), DType.f32)
    factor = b.cast(_spread(b, scale, x, axis, block_size), DType.f32)
    return b.cast(b.emit("mul", steps, factor), dtype)


@converter("DynamicQuantizeLinear")
def dynamic_quantize(b: Builder, x: Node) -> list[Node]:
    axes = range(x.rank)
    low = apply(b, "minimum", squeeze(b, reduced(b, x, "min", *axes), axes), 0)
    high = apply(b, "maximum", squeeze(b, reduced(b, x, "max", *axes), axes), 0)
    scale = where(b, b.emit("equal", low, high), 1, apply(b, "div", b.emit("sub", high, low), 255))
    zero = saturate(b, b.emit("neg", b.emit("div", low, scale)), DType.u8)
    return [quantize(b, x, scale, zero), scale, zero]


def _per_row(b: Builder, values: Node) -> Node:
    return unsqueeze(b, values, 1) if values.rank == 1 and values.size > 1 else values


def _bytes(b: Builder, x: Node, zero: Node | None) -> Node:
    require(x.dtype in (DType.i8, DType.u8), f"{x.type} is not of 8-bit integers")
    return _centred(b, x, zero, DType.i16)


def _weight_bytes(b: Builder, x: Node, zero: Node | None, axis: int) -> Node:
    """The same for a weight, with zero points along an axis. If it stays packed, as float32."""
    one = b.constant(1, DType.f32)
    if stays_packed(x, one, DType.f32) and (zero is None or zero.rank <= 1):
        blocks = blocks_along(x.shape, axis, 0) if zero and zero.size > 1 else x.shape
        return unpacked(b, x, one, zero, blocks, DType.f32)
    return _bytes(b, x, along(b, zero, 0, x.rank) if zero and axis == 0 else zero)


@converter("MatMulInteger")
def matmul_integer(
    b: Builder, x: Node, y: Node, x_zero: Node | None = None, y_zero: Node | None = None
) -> Node:
    left, right = _bytes(b, x, x_zero and _per_row(b, x_zero)), _weight_bytes(b, y, y_zero, -1)
    return product_of(b, "byte_matmul", left, right)


def _requantise(b: Builder, total: Node, factor: Node, scale: Node, zero: Node) -> Node:
    ratio = b.emit("div", factor, b.cast(scale, DType.f32))
    return _quantise(b, b.emit("mul", b.cast(total, DType.f32), ratio), zero, zero.dtype)


def _product_scale(b: Builder, first: Node, second: Node) -> Node:
    return b.emit("mul", b.cast(first, DType.f32), b.cast(second, DType.f32))


@converter("QLinearMatMul")
def qlinear_matmul(
    b: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    y: Node,
    y_scale: Node,
    y_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    factor = _product_scale(b, _per_row(b, x_scale), y_scale)
    total = matmul_integer(b, x, y, x_zero, y_zero)
    return _requantise(b, total, factor, _per_row(b, scale), _per_row(b, zero))


@converter("ConvInteger")
def conv_integer(
    b: Builder,
    x: Node,
    weight: Node,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    """Not by `conv`, whose fast algorithms need not be exact."""
    kernel = kernel_of(weight.shape[2:], kernel_shape)
    path = slides(x.shape[2:], kernel, strides, dilations, pads, auto_pad)
    image = _bytes(b, x, x_zero and b.reshape(x_zero, ()))
    filters = _weight_bytes(b, weight, weight_zero, 0)
    last = b.channels_last(image), b.channels_last(filters)
    return b.channels_first(convolve_by_product(b, "byte_matmul", *last, path, group))


@converter("QLinearConv")
def qlinear_conv(
    b: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    weight: Node,
    weight_scale: Node,
    weight_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    total = conv_integer(
        b,
        x,
        weight,
        x_zero,
        weight_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    factor = _product_scale(b, x_scale, along(b, weight_scale, 1, x.rank))
    return _requantise(b, plus(b, total, bias and along(b, bias, 1, x.rank)), factor, scale, zero)


@converter("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    b: Builder,
    x: Node,
    y: Node,
    x_scale: Node,
    y_scale: Node,
    x_zero: Node | None = None,
    y_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    total = b.cast(matmul_integer(b, x, y, x_zero, y_zero), DType.f32)
    real = b.emit("mul", total, _product_scale(b, x_scale, y_scale))
    return plus(b, b.cast(real, x_scale.dtype), bias)


@converter("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    b: Builder,
    x: Node,
    y: Node,
    y_scale: Node,
    y_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    steps, scale, zero = dynamic_quantize(b, x)
    return matmul_integer_to_float(b, steps, y, scale, y_scale, zero, y_zero, bias)


@converter("QLinearAdd", domain=MICROSOFT, op="add")
@converter("QLinearMul", domain=MICROSOFT, op="mul")
def qlinear_binary(
    b: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    y: Node,
    y_scale: Node,
    y_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
    *,
    op: str,
) -> Node:
    real = b.emit(op, dequantize(b, x, x_scale, x_zero), dequantize(b, y, y_scale, y_zero))
    return quantize(b, real, scale, zero, output_dtype=x.dtype)


@converter("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_pool(
    b: Builder,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    scale: Node,
    zero: Node,
    *,
    channels_last: bool = False,
) -> Node:
    axes = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return quantize(b, reduced(b, dequantize(b, x, x_scale, x_zero), "mean", *axes), scale, zero)
