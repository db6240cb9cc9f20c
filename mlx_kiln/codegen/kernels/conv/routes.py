"""How MLX runs a convolution on each target, and so what it costs. Metal's is from MLX's source."""

from __future__ import annotations

import math
from dataclasses import replace

from mlx_kiln.codegen.kernels.conv.tiles import (
    most_splits,
    occupancy,
    power_of_two_columns,
    simdgroup_utilisation,
)
from mlx_kiln.codegen.work import Unit, Work, filled, traffic
from mlx_kiln.ir import Builder, DType, Node, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.conv import CUDNN_BYTES, is_pointwise, reaches_winograd
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Settings

_TILE, _POINTS = 6, 8
"""MLX's Winograd is F(6x6, 3x3)."""
_METAL_CHANNELS, _CUDNN_CHANNELS = 16, 8
_CUDNN_COLUMNS = 88
"""Up to this many outputs, its rate was measured to be in proportion to them."""
_CUDNN_DEPTH, _CUDNN_RAGGED_SHARE = 32, 0.27
"""The share of its rate where input channels are not in such multiples, as measured for 48."""
_FEW_POSITIONS = 256
_MOST_DEPTH_TAPS = 7


def takes_winograd(conv: Node) -> bool:
    """Whether the `conv` op's meaning would run in float32 on Metal, for Winograd's sake."""
    (x, weight), attrs = conv.inputs, conv.attrs
    steps = (*attrs["strides"], *attrs["dilations"])
    return reaches_winograd(x.shape, weight.shape, steps, attrs["low"], attrs["groups"])


def route(conv: Node, settings: Settings) -> list[Work]:
    """The work of one call to the `conv` op's meaning."""
    x, weight = conv.inputs
    groups = conv.attrs["groups"]
    padding = (*conv.attrs["low"], *conv.attrs["high"])
    if is_pointwise(weight.shape, conv.attrs["strides"], padding, groups):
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
    elif conv.attrs["low"] != conv.attrs["high"]:
        equal = tuple(map(min, conv.attrs["low"], conv.attrs["high"]))
        sides = zip(x.shape[1:-1], conv.attrs["low"], conv.attrs["high"], strict=True)
        image = (x.shape[0], *(n + abs(low - high) for n, low, high in sides), x.shape[-1])
        even = _like(conv, image, weight.shape, low=equal, high=equal)
        return [_copy(even.inputs[0].type.nbytes, 2), *route(even, settings)]
    elif settings.machine.name == "cuda":
        works = _on_cuda(conv, settings)
    elif conv.dtype.is_half and takes_winograd(conv):
        wide = _like(conv, x.shape, weight.shape, dtype=DType.f32)
        works = [*(_copy(n.type.nbytes) for n in (*wide.inputs, wide)), *on_metal(wide, settings)]
    else:
        works = on_metal(conv, settings)
    if settings.machine.name == "host":  # which chooses as Metal does, but allocates as a CPU
        sides = zip(x.shape[1:-1], conv.attrs["low"], conv.attrs["high"], strict=True)
        padded = x.shape[0] * math.prod(map(sum, sides)) * x.shape[-1]
        elements = _unfolded(conv) + padded + x.size + 2 * weight.size + 2 * conv.size
        works = [replace(work, scratch_bytes=0) for work in works]
        works.append(Work(0, launches=0, scratch_bytes=max(4, conv.dtype.itemsize) * elements))
    return works


def _like(conv: Node, image: tuple[int, ...], weight: tuple[int, ...], **changes: object) -> Node:
    attrs = {**conv.attrs, **changes}
    operands = (input_node("", TensorType(attrs["dtype"], shape)) for shape in (image, weight))
    return Builder().emit("conv", *operands, **attrs)


def _copy(size: int, launches: int = 1) -> Work:
    return Work(2 * size, launches=launches, scratch_bytes=size)


def _unfolded(conv: Node) -> int:
    """The elements of every window."""
    return math.prod((*conv.shape[:-1], *conv.inputs[1].shape[1:-1], conv.inputs[0].shape[-1]))


def _product(conv: Node, settings: Settings, scratch: int = 0) -> Work:
    if conv.inputs[1].shape[-1] == 1 < conv.attrs["groups"]:  # depthwise, with no matrix tile
        return Work(traffic(conv), multiplies(conv), scratch_bytes=scratch)
    is_cuda = settings.machine.name == "cuda"
    outputs = conv.shape[-1] // conv.attrs["groups"]
    share = _cudnn_share(conv, settings) if is_cuda else simdgroup_utilisation(outputs)
    return Work(
        traffic(conv), multiplies(conv), Unit.STOCK_CONV, conv.dtype, share, scratch_bytes=scratch
    )


def _cudnn_share(conv: Node, settings: Settings) -> float:
    """Its tiles are a power of two wide. It splits sums as we do."""
    outputs = conv.shape[-1] // conv.attrs["groups"]
    columns = power_of_two_columns(outputs, 256)
    busy = occupancy(conv, settings) * most_splits(conv, settings)
    share = min(1, columns / _CUDNN_COLUMNS) * filled(outputs, columns) * busy
    is_ragged = conv.dtype.is_half and conv.inputs[1].shape[-1] % _CUDNN_DEPTH
    return share * _CUDNN_RAGGED_SHARE if is_ragged else share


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
    x, weight = conv.inputs
    workspace = settings.threshold("memory.workspace_bytes") + weight.type.nbytes
    copies = _padding_channels(conv, _CUDNN_CHANNELS)
    if conv.dtype is DType.f32:
        workspace += x.type.wide_bytes + conv.type.nbytes  # cuDNN works channels-first
        halvings = math.ceil(math.log2(max(1, workspace / CUDNN_BYTES)))
        copies += [_copy(x.type.wide_bytes), _copy(conv.type.nbytes)] * halvings
    if conv.dtype is DType.f32 and conv.rank == 5:  # a padded copy, and a call for each depth tap
        taps, planes = weight.shape[1], x.shape[1] + 2 * conv.attrs["low"][0]
        is_strided = x.shape[0] > 1 or conv.attrs["strides"][0] > 1
        copies += [_copy(x.type.wide_bytes // max(1, x.shape[1]) * planes, 2)] * (
            1 + taps * is_strided
        )
        copies += [_copy(conv.type.nbytes)] * 2 * (taps - 1)
        workspace *= taps
    return [_product(conv, settings, workspace), *copies]


def on_metal(conv: Node, settings: Settings) -> list[Work]:
    """The work of a call to `mx.conv_general` itself."""
    x, weight = conv.inputs
    groups, inputs = conv.attrs["groups"], weight.shape[-1]
    if conv.rank == 5:
        if inputs % _METAL_CHANNELS or not _are_outputs_aligned(conv):
            return [_product(conv, settings), *_padding_channels(conv, _METAL_CHANNELS)]
        along_depth = [conv.attrs[key][0] for key in ("strides", "dilations", "low", "high")]
        if x.shape[0] > 1 or weight.shape[1] > _MOST_DEPTH_TAPS or along_depth != [1, 1, 0, 0]:
            return [_product(conv, settings)]
        planar = {key: conv.attrs[key][1:] for key in ("strides", "dilations", "low", "high")}
        planes = _like(
            conv, (conv.shape[1], *x.shape[2:]), (weight.shape[0], *weight.shape[2:]), **planar
        )
        each = [_copy(planes.inputs[1].type.nbytes), *on_metal(planes, settings)]
        return each * weight.shape[1] + [_copy(conv.type.nbytes)] * (weight.shape[1] - 1)
    if takes_winograd(conv):
        return _winograd(conv)
    if _has_metal_tile(conv):
        return [_product(conv, settings)]
    if conv.rank == 4 and groups == 1 and math.prod(conv.shape[:-1]) >= _FEW_POSITIONS:
        return [_product(conv, settings), *_padding_channels(conv, _METAL_CHANNELS)]
    return [
        _copy(_unfolded(conv) * conv.dtype.itemsize + weight.type.nbytes),
        _product(conv, settings),
    ]


def copies_for_groups(conv: Node, settings: Settings) -> bool:
    """Whether MLX on Metal has no kernel for these groups, and so copies windows or channels."""
    return settings.machine.name != "cuda" and (conv.rank == 5 or not _has_metal_tile(conv))


def _has_metal_tile(conv: Node) -> bool:
    inputs = conv.inputs[1].shape[-1]
    return _are_outputs_aligned(conv) and (inputs <= 4 or inputs % _METAL_CHANNELS == 0)


def _are_outputs_aligned(conv: Node) -> bool:
    outputs = conv.shape[-1] // conv.attrs["groups"]
    return bool(outputs <= _METAL_CHANNELS or outputs % _METAL_CHANNELS == 0)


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
