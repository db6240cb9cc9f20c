"""Apple's GPUs: their rates and thresholds, and MLX's routes on Metal, read from its source."""

from __future__ import annotations

import math
from dataclasses import replace

import mlx.core as mx

from mlx_kiln.codegen.devices.base import (
    Chip,
    Device,
    channel_padding,
    conv_like,
    conv_product,
    copying,
    unfolded_size,
)
from mlx_kiln.codegen.devices.thresholds import SHARED, MiB, Threshold
from mlx_kiln.codegen.devices.tiles import is_deep, simdgroup_share, simdgroup_tile
from mlx_kiln.codegen.work import Unit, Work
from mlx_kiln.ir import DType, Node
from mlx_kiln.ir.ops.conv import reaches_winograd
from mlx_kiln.ir.types import ceil_div

_CORE_RESULTS = 2 * 64**2
"""The results of the tiles that keep one core busy."""
_WINOGRAD_TILE, _WINOGRAD_POINTS = 6, 8
"""MLX's Winograd is F(6x6, 3x3)."""
_CHANNELS = 16
"""MLX's convolution kernels take channels in multiples of this."""
_FEW_POSITIONS, _MOST_DEPTH_TAPS = 256, 7
_PACKED_TILE, _PACKED_SHARE = 32, 0.85
"""A quantised product's tile, and a guess at its share of a dense product's rate."""

_THRESHOLDS = {
    **SHARED,
    "group_norm.fused_elements": Threshold(
        32768, "modelled: a second read of this much comes from cache, and saves two launches"
    ),
    "group_norm.blocks": Threshold(512, "modelled: a dozen threadgroups for each of 40 cores"),
    "group_norm.apply_steps": Threshold(8, "modelled: spreads the loads of the affine"),
    "attention.score_bytes": Threshold(128 * MiB, "modelled: milliseconds of work in each launch"),
    "conv.band_bytes": Threshold(256 * MiB, "modelled: milliseconds of work in each launch"),
    "conv.plane_bytes": Threshold(128 * MiB, "modelled: milliseconds of work in each launch"),
    "conv.wave_results": Threshold(40 * _CORE_RESULTS, "modelled: two tiles for each core"),
    "memory.window_bytes": Threshold(256 * MiB, "modelled: a wait costs under 1% of such a run"),
    "memory.slack_bytes": Threshold(256 * MiB, "modelled: one window"),
    "memory.window_percent": Threshold(25, "modelled: less work would not hide a wait"),
    "memory.slack_percent": Threshold(0, "modelled: a window's work hides the wait before it"),
    "launch.flops": Threshold(10**12, "modelled: half a second on a base M1"),
}


def _chip(name: str, cores: int, teraflops: float, gigabytes: float, tensor_gain: int = 1) -> Chip:
    """Derive a chip's real rates from its peak ones.

    The shares are fitted to published timings, except for our tiles', which are guesses. An M5's
    tensor units multiply halves `tensor_gain` times as fast, in `mx.matmul` alone.
    """
    shares = dict.fromkeys(Unit, 0.6) | {Unit.SCALAR: 0.3, Unit.STOCK_CONV: 0.7}
    rates = {unit: (share * teraflops, share * teraflops) for unit, share in shares.items()}
    rates[Unit.STOCK_MATMUL] = (0.7 * teraflops * tensor_gain, 0.7 * teraflops)
    bandwidths = 0.62 * gigabytes, 0.3 * gigabytes
    return Chip(name, cores, rates, *bandwidths, 0.3e12 * teraflops, 10e-6, {})


class Apple(Device):
    """An Apple GPU."""

    name, defaults, usual_chip = "metal", _THRESHOLDS, "M4 Max"
    chips = (
        _chip("M1", 8, 2.6, 68),
        _chip("M1 Pro", 16, 5.3, 200),
        _chip("M1 Max", 32, 10.6, 400),
        _chip("M2", 10, 3.6, 100),
        _chip("M2 Max", 38, 13.6, 400),
        _chip("M3", 10, 3.5, 100),
        _chip("M3 Max", 40, 15, 400),
        _chip("M4", 10, 4, 120),
        _chip("M4 Max", 40, 17, 546),
        _chip("M5", 10, 4, 153, tensor_gain=4),
        _chip("M5 Max", 40, 18, 614, tensor_gain=4),
    )
    attention_heads = (64, 72, 80, 96, 128)
    has_stock_winograd = True

    @classmethod
    def is_present(cls) -> bool:
        return mx.metal.is_available()

    @classmethod
    def limits(cls, chip: Chip) -> dict[str, int]:
        found = {"conv.wave_results": chip.cores * _CORE_RESULTS}
        if cls.is_present():
            info = mx.device_info(mx.gpu)
            found["memory.working_set_bytes"] = int(info["max_recommended_working_set_size"])
            found["memory.buffer_bytes"] = int(info["max_buffer_length"])
        return found

    def occupancy(self, conv: Node) -> float:
        if not is_deep(conv):  # then a tile takes little longer than its launch
            return 1
        tile, rows = simdgroup_tile(conv), math.prod(conv.shape[:-1])
        tiles = max(1, ceil_div(rows, tile.rows) * ceil_div(conv.shape[-1], tile.columns))
        return min(1, tiles * tile.rows**2 / max(1, self.threshold("conv.wave_results")))

    def takes_stock_winograd(self, conv: Node) -> bool:
        (x, weight), attrs = conv.inputs, conv.attrs
        steps = (*attrs["strides"], *attrs["dilations"])
        return reaches_winograd(x.shape, weight.shape, steps, attrs["low"], attrs["groups"])

    def copies_for_groups(self, conv: Node) -> bool:
        return conv.rank == 5 or not _has_kernel(conv)

    def even_conv_work(self, conv: Node) -> list[Work]:
        if not (conv.dtype.is_half and self.takes_stock_winograd(conv)):
            return self.conv_general_work(conv)
        wide = conv_like(conv, *(x.shape for x in conv.inputs), dtype=DType.f32)
        casts = (copying(x.type.nbytes) for x in (*wide.inputs, wide))
        return [*casts, *self.conv_general_work(wide)]

    def conv_general_work(self, conv: Node) -> list[Work]:
        """Return the work of one call to `mx.conv_general` itself."""
        x, weight = conv.inputs
        share = simdgroup_share(conv.shape[-1] // conv.attrs["groups"]) * self.occupancy(conv)
        product = conv_product(conv, share)
        if conv.rank == 5:
            if weight.shape[-1] % _CHANNELS or not _are_outputs_aligned(conv):
                return [product, *channel_padding(conv, _CHANNELS)]
            keys = ("strides", "dilations", "low", "high")
            is_plain = [conv.attrs[key][0] for key in keys] == [1, 1, 0, 0]
            if x.shape[0] > 1 or weight.shape[1] > _MOST_DEPTH_TAPS or not is_plain:
                return [product]
            shapes = (conv.shape[1], *x.shape[2:]), (weight.shape[0], *weight.shape[2:])
            planes = conv_like(conv, *shapes, **{key: conv.attrs[key][1:] for key in keys})
            each = [copying(planes.inputs[1].type.nbytes), *self.conv_general_work(planes)]
            return each * weight.shape[1] + [copying(conv.type.nbytes)] * (weight.shape[1] - 1)
        if self.takes_stock_winograd(conv):
            return _winograd_work(conv)
        if _has_kernel(conv):
            return [product]
        positions = math.prod(conv.shape[:-1])
        if conv.rank == 4 and conv.attrs["groups"] == 1 and positions >= _FEW_POSITIONS:
            return [product, *channel_padding(conv, _CHANNELS)]
        return [copying(unfolded_size(conv) * conv.dtype.itemsize + weight.type.nbytes), product]

    def product_work(self, call: Node, plain: Work) -> Work:
        sums = call.type.nbytes * (len(call.inputs) > 2)  # stored before the bias is added
        return replace(plain, scratch_bytes=plain.scratch_bytes + sums)

    def packed_product_work(self, call: Node, plain: Work) -> Work:
        scratch = plain.scratch_bytes + self.packed_partials(call) * call.type.nbytes
        return replace(plain, utilisation=plain.utilisation * _PACKED_SHARE, scratch_bytes=scratch)

    def packed_partials(self, call: Node) -> int:
        """Return the most partial results that MLX stores when it splits a quantised product."""
        rows, depth = math.prod(call.shape[:-1]), call.inputs[0].shape[-1]
        if not call.attrs["transpose"]:
            return (32 if depth > 8192 else 8) * (rows < 4 and depth >= 1024)
        tiles = max(1, ceil_div(rows, _PACKED_TILE) * ceil_div(call.shape[-1], _PACKED_TILE))
        splits: int = min(512 // tiles, depth // max(_PACKED_TILE, call.attrs["group_size"]))
        return splits * (splits > 1 and rows >= 6)

    def streams_attention(self, node: Node) -> bool:
        return True


def _has_kernel(conv: Node) -> bool:
    inputs = conv.inputs[1].shape[-1]
    return _are_outputs_aligned(conv) and (inputs <= 4 or inputs % _CHANNELS == 0)


def _are_outputs_aligned(conv: Node) -> bool:
    outputs = conv.shape[-1] // conv.attrs["groups"]
    return bool(outputs <= _CHANNELS or outputs % _CHANNELS == 0)


def _winograd_work(conv: Node) -> list[Work]:
    """Return the work of a padded copy, three transforms and a batched product, on whole tiles."""
    (x, weight), itemsize = conv.inputs, conv.dtype.itemsize
    counts = [ceil_div(size, _WINOGRAD_TILE) for size in conv.shape[1:3]]
    padded = itemsize * x.shape[0] * math.prod(_WINOGRAD_TILE * n + 2 for n in counts) * x.shape[-1]
    rows = _WINOGRAD_POINTS**2 * x.shape[0] * math.prod(counts)
    left, product = (itemsize * rows * n.shape[-1] for n in (x, conv))
    right = weight.type.nbytes // 9 * _WINOGRAD_POINTS**2
    transforms = (
        3 * padded + x.type.nbytes + left + weight.type.nbytes + right + product + conv.type.nbytes
    )
    products = rows * x.shape[-1] * conv.shape[-1]
    return [
        Work(transforms, launches=5, scratch_bytes=padded + left + right + product),
        Work(left + right + product, products, Unit.STOCK_MATMUL, conv.dtype),
    ]
