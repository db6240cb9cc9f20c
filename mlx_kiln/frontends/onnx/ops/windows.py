"""Reads the window attributes that convolutions and pools share."""

from __future__ import annotations

from typing import Literal

from mlx_kiln.frontends.building.windows import Slide
from mlx_kiln.frontends.onnx.registry import Ints
from mlx_kiln.ir.types import ceil_div, require

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def kernel_of(taps: Ints, declared: Ints) -> Ints:
    require(declared in ((), taps), f"kernel_shape is {list(declared)}, the weight's {list(taps)}")
    return taps


def split_padding(total: int, auto_pad: AutoPad) -> tuple[int, int]:
    low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return low, total - low


def slides(
    sizes: Ints, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
) -> list[Slide]:
    rank = len(sizes)
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * rank
    fits = rank and len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank
    require(fits, f"its window does not have the input's {rank} spatial axes")
    require(min(*kernel, *strides, *dilations) > 0, "a window attribute is below 1")
    require(max(*kernel, *strides, *dilations) < 2**31, "a window attribute is impossibly large")
    require(min(pads) >= 0, "the padding is negative")
    result = []
    for size, taps, stride, dilation, low, high in zip(
        sizes, kernel, strides, dilations, pads[:rank], pads[rank:], strict=True
    ):
        if auto_pad.startswith("SAME"):
            reach = (ceil_div(size, stride) - 1) * stride + (taps - 1) * dilation + 1
            low, high = split_padding(max(reach - size, 0), auto_pad)
        result.append(Slide(size, taps, stride, dilation, low, high))
    return result
