"""How MLX runs a convolution on each target, and so what it costs. Metal's is from MLX's source."""

from __future__ import annotations

import math
from dataclasses import replace

from mlx_kiln.codegen.conv.tiles import utilisation
from mlx_kiln.codegen.work import Unit, Work, traffic
from mlx_kiln.ir import Builder, Node, Settings, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div

WINOGRAD_CHANNELS, WINOGRAD_POSITIONS = 256, 4096
"""From here, in input and output channels together and in input positions, Metal takes Winograd."""

_TILE, _POINTS = 6, 8
"""MLX's Winograd is F(6x6, 3x3)."""
_METAL_CHANNELS, _CUDNN_CHANNELS = 16, 8
_FEW_POSITIONS = 256
_MOST_DEPTH_TAPS = 7


def has_winograd_form(conv: Node, channels: int) -> bool:
    """Whether planes of this many channels would take Metal's Winograd, if large enough."""
    is_plain = {*conv.attrs["strides"], *conv.attrs["dilations"], conv.attrs["groups"]} == {1}
    is_3x3 = conv.rank in (4, 5) and conv.inputs[1].shape[-3:-1] == (3, 3)
    return is_plain and is_3x3 and channels > 0 and channels % 32 == conv.shape[-1] % 32 == 0


def takes_winograd(conv: Node) -> bool:
    """Whether MLX on Metal runs a 2-D convolution by Winograd's algorithm."""
    *positions, channels = conv.inputs[0].shape
    is_large = (
        channels + conv.shape[-1] >= WINOGRAD_CHANNELS
        and math.prod(positions) >= WINOGRAD_POSITIONS
    )
    return conv.rank == 4 and is_large and has_winograd_form(conv, channels)


def route(conv: Node, settings: Settings) -> list[Work]:
    """The work of one call to the `conv` op's meaning."""
    x, weight = conv.inputs
    groups = conv.attrs["groups"]
    if conv.rank == 2:
        workspace = settings.threshold("memory.workspace_bytes")
        works = [
            Work(
                traffic(conv),
                multiplies(conv),
                Unit.STOCK_MATMUL,
                conv.dtype,
                scratch_bytes=workspace,
            )
        ]
    elif groups > 1 and conv.rank == 5:  # a call for each group, on copies of its channels
        one = _like(
            conv,
            (*x.shape[:-1], weight.shape[-1]),
            (weight.shape[0] // groups, *weight.shape[1:]),
            groups=1,
        )
        works = [_copy(traffic(conv), groups + 1), *route(one, settings) * groups]
    else:
        works = (
            _on_cuda(conv, settings)
            if settings.machine.name == "cuda"
            else _on_metal(conv, settings)
        )
    if settings.machine.name == "host":  # which chooses as Metal does, but allocates as a CPU
        sides = zip(x.shape[1:-1], conv.attrs["low"], conv.attrs["high"], strict=True)
        padded = x.shape[0] * math.prod(map(sum, sides)) * x.shape[-1]
        elements = _unfolded(conv) + padded + x.size + 2 * weight.size + 2 * conv.size
        works = [replace(work, scratch_bytes=0) for work in works]
        works.append(Work(0, launches=0, scratch_bytes=max(4, conv.dtype.itemsize) * elements))
    return works


def _like(conv: Node, image: tuple[int, ...], weight: tuple[int, ...], **changes: object) -> Node:
    operands = (input_node("", TensorType(conv.dtype, shape)) for shape in (image, weight))
    return Builder().emit("conv", *operands, **{**conv.attrs, **changes})


def _copy(size: int, launches: int = 1) -> Work:
    return Work(2 * size, launches=launches, scratch_bytes=size)


def _unfolded(conv: Node) -> int:
    """The elements of every window."""
    return math.prod((*conv.shape[:-1], *conv.inputs[1].shape[1:-1], conv.inputs[0].shape[-1]))


def _product(conv: Node, settings: Settings, scratch: int = 0) -> Work:
    if conv.inputs[1].shape[-1] == 1 < conv.attrs["groups"]:  # depthwise, with no matrix tile
        return Work(traffic(conv), multiplies(conv), scratch_bytes=scratch)
    share = utilisation(conv, settings)
    return Work(
        traffic(conv), multiplies(conv), Unit.STOCK_CONV, conv.dtype, share, scratch_bytes=scratch
    )


def _padding_channels(conv: Node, multiple: int) -> list[Work]:
    """Copies of the operands and the result, if their channels are not in such multiples."""
    x, weight = conv.inputs
    inputs, outputs = (ceil_div(n, multiple) * multiple for n in (weight.shape[-1], conv.shape[-1]))
    if (inputs, outputs) == (weight.shape[-1], conv.shape[-1]) or conv.attrs["groups"] > 1:
        return []
    sizes = [outputs * math.prod(weight.shape[1:-1]) * inputs]
    sizes += [math.prod(x.shape[:-1]) * inputs] * (inputs != x.shape[-1])
    sizes += [math.prod(conv.shape[:-1]) * outputs] * (outputs != conv.shape[-1])
    return [_copy(size * conv.dtype.itemsize) for size in sizes]


def _on_cuda(conv: Node, settings: Settings) -> list[Work]:
    workspace = settings.threshold("memory.workspace_bytes") + conv.inputs[1].type.nbytes
    return [_product(conv, settings, workspace), *_padding_channels(conv, _CUDNN_CHANNELS)]


def _on_metal(conv: Node, settings: Settings) -> list[Work]:
    x, weight = conv.inputs
    groups, inputs = conv.attrs["groups"], weight.shape[-1]
    outputs = conv.shape[-1] // groups
    are_outputs_aligned = outputs <= _METAL_CHANNELS or outputs % _METAL_CHANNELS == 0
    if conv.rank == 5:
        if inputs % _METAL_CHANNELS or not are_outputs_aligned:
            return [_product(conv, settings), *_padding_channels(conv, _METAL_CHANNELS)]
        along_depth = [conv.attrs[key][0] for key in ("strides", "dilations", "low", "high")]
        if x.shape[0] > 1 or weight.shape[1] > _MOST_DEPTH_TAPS or along_depth != [1, 1, 0, 0]:
            return [_product(conv, settings)]
        planar = {key: conv.attrs[key][1:] for key in ("strides", "dilations", "low", "high")}
        planes = _like(
            conv, (conv.shape[1], *x.shape[2:]), (weight.shape[0], *weight.shape[2:]), **planar
        )
        each = [_copy(planes.inputs[1].type.nbytes), *_on_metal(planes, settings)]
        return each * weight.shape[1] + [_copy(conv.type.nbytes)] * (weight.shape[1] - 1)
    if takes_winograd(conv):
        return _winograd(conv)
    if are_outputs_aligned and (inputs <= 4 or inputs % _METAL_CHANNELS == 0):
        return [_product(conv, settings)]
    if conv.rank == 4 and groups == 1 and math.prod(conv.shape[:-1]) >= _FEW_POSITIONS:
        return [_product(conv, settings), *_padding_channels(conv, _METAL_CHANNELS)]
    return [
        _copy(_unfolded(conv) * conv.dtype.itemsize + weight.type.nbytes),
        _product(conv, settings),
    ]


def _winograd(conv: Node) -> list[Work]:
    """A filled and padded copy, three transforms and a batched product, all on whole tiles."""
    (x, weight), itemsize = conv.inputs, conv.dtype.itemsize
    counts = [ceil_div(size, _TILE) for size in conv.shape[1:3]]
    padded = itemsize * x.shape[0] * math.prod(_TILE * n + 2 for n in counts) * x.shape[-1]
    rows = _POINTS**2 * x.shape[0] * math.prod(counts)
    left, product = (itemsize * rows * n.shape[-1] for n in (x, conv))
    right = weight.type.nbytes // 9 * _POINTS**2
    transforms = (
        3 * padded + x.type.nbytes + left + weight.type.nbytes + right + product + conv.type.nbytes
    )
    products = rows * x.shape[-1] * conv.shape[-1]
    return [
        Work(transforms, launches=5, scratch_bytes=padded + left + right + product),
        Work(left + right + product, products, Unit.STOCK_MATMUL, conv.dtype),
    ]
