"""Convolutions, and their transposes."""

from __future__ import annotations

from dataclasses import replace

from mlx_kiln.frontends.building.convolutions import biased, convolve, convolve_transposed
from mlx_kiln.frontends.onnx.ops.windows import AutoPad, kernel_of, slides, split_padding
from mlx_kiln.frontends.onnx.registry import MICROSOFT, Ints, converter
from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.types import require


@converter("Conv", channels_first=True)
@converter("NhwcConv", domain=MICROSOFT, channels_first=False)
def conv(
    b: Builder,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    channels_first: bool = True,
) -> Node:
    require(x.rank == weight.rank > 2, f"cannot convolve {x.type} with {weight.type}")
    if channels_first:
        x, weight = b.channels_last(x), b.channels_last(weight)
    kernel = kernel_of(weight.shape[1:-1], kernel_shape)
    path = slides(x.shape[1:-1], kernel, strides, dilations, pads, auto_pad)
    y = biased(b, convolve(b, x, weight, path, group), bias)
    return b.channels_first(y) if channels_first else y


@converter("ConvTranspose")
def conv_transpose(
    b: Builder,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Node:
    fits = x.rank == weight.rank > 2 and x.shape[1] == weight.shape[0]
    require(fits and x.shape[1] % group == 0, f"cannot convolve {x.type} with {weight.type}")
    rank, kernel = x.rank - 2, kernel_of(weight.shape[2:], kernel_shape)
    path = slides(x.shape[2:], kernel, strides, dilations, pads, auto_pad)
    sizes = []
    for axis, (slide, extra) in enumerate(zip(path, output_padding or (0,) * rank, strict=True)):
        full = (slide.size - 1) * slide.stride + slide.span + extra
        size = full - slide.low - slide.high
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else slide.size * slide.stride
            path[axis] = replace(slide, low=split_padding(max(full - size, 0), auto_pad)[0])
        require(size > 0, f"its padding leaves nothing of {x.type}")
        sizes.append(size)
    y = convolve_transposed(b, b.channels_last(x), weight, path, sizes, group)
    return b.channels_first(biased(b, y, bias))
