"""Apple's GPUs: their thresholds, and MLX's routes on Metal, read from its source."""

from __future__ import annotations

import math
import platform
from dataclasses import replace
from typing import ClassVar

import mlx.core as mx

from mlx_kiln.codegen.devices.apple_chips import PEAKS, Shares, apple_chip, reaches_tensor_units
from mlx_kiln.codegen.devices.base import (
    Device,
    channel_padding,
    conv_like,
    conv_product,
    copying,
    unfolded_size,
)
from mlx_kiln.codegen.devices.chip import Chip
from mlx_kiln.codegen.devices.thresholds import SHARED, MiB, Threshold
from mlx_kiln.codegen.devices.tiles import (
    HALF_LANES,
    Tile,
    depth_of,
    has_whole_groups,
    power_of_two_columns,
    widest_in_a_group,
)
from mlx_kiln.codegen.work import Unit, Work, filled
from mlx_kiln.ir import DType, Node
from mlx_kiln.ir.ops.conv import WINDOW_ATTRS, reaches_winograd
from mlx_kiln.ir.types import ceil_div

_CORE_FLOATS, _CORE_THREADS = 60 * 256, 24 * 32
"""The threadgroup memory of an M1's or an M2's core, and the threads that keep it busy."""
_CORE_TILES = 3
_CORE_RESULTS = _CORE_TILES * 64**2
"""The results of the tiles that keep one core busy."""
_TENSOR_ROWS, _TENSOR_COLUMNS = 64, (16, 32, 48, 64)
"""The tensor op wants multiples of 16. A wider tile's results would not fit a threadgroup."""
_STAGING_INSTRUCTIONS = 4
"""For each element of a stored operand."""
_WINOGRAD_TILE, _WINOGRAD_POINTS = 6, 8
"""MLX's Winograd is F(6x6, 3x3)."""
_CHANNELS = 16
"""MLX's convolution kernels take channels in multiples of this."""
_FEW_POSITIONS, _MOST_DEPTH_TAPS = 256, 7
_PACKED_TILE = 32
_MANY_POSITIONS = 8192
"""From here, MLX's convolution of 64 channels or more takes tiles of 64 rows."""
_LOADING_COLUMNS = 16
"""Loading a tile's rows takes MLX's convolution as long as multiplying this many columns."""
_CHIPS = {name: apple_chip(name, peak, Shares()) for name, peak in PEAKS.items()}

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
    "conv.wave_results": Threshold(40 * _CORE_RESULTS, "modelled: three tiles for each core"),
    "memory.window_bytes": Threshold(256 * MiB, "modelled: a wait costs under 1% of such a run"),
    "memory.slack_bytes": Threshold(256 * MiB, "modelled: one window"),
    "memory.window_percent": Threshold(25, "modelled: less work would not hide a wait"),
    "memory.slack_percent": Threshold(0, "modelled: a window's work hides the wait before it"),
    "launch.flops": Threshold(10**12, "modelled: half a second on a base M1"),
}


class Apple(Device):
    """An Apple GPU."""

    name, defaults, usual_chip = "metal", _THRESHOLDS, "M4 Max"
    shares: ClassVar[Shares] = Shares()
    chips = _CHIPS
    attention_heads = (64, 72, 80, 96, 128)
    is_binned = has_stock_winograd = True
    split_depth, lean_floats, unrolled_multiplies = 1024, _CORE_FLOATS * 128 // _CORE_THREADS, 1024

    @classmethod
    def is_present(cls) -> bool:
        return mx.metal.is_available()

    @classmethod
    def chip_at_hand(cls) -> Chip:
        info = mx.device_info(mx.gpu)
        name = str(info["device_name"]).removeprefix("Apple ")
        reaches = reaches_tensor_units(str(info["architecture"]), platform.mac_ver()[0])
        peak = PEAKS.get(name, PEAKS[cls.usual_chip])._replace(has_tensor_units=reaches)
        return apple_chip(name, peak, cls.shares)

    @classmethod
    def limits(cls) -> dict[str, int]:
        if not cls.is_present():
            return {}
        info = mx.device_info(mx.gpu)
        return {
            "memory.working_set_bytes": int(info["max_recommended_working_set_size"]),
            "memory.buffer_bytes": int(info["max_buffer_length"]),
        }

    @classmethod
    def thresholds_of(cls, chip: Chip) -> dict[str, int]:
        return {"conv.wave_results": chip.cores * _CORE_RESULTS}

    def takes_tensor_tile(self, conv: Node) -> bool:
        group_outputs = conv.shape[-1] // conv.attrs["groups"]
        fits = conv.attrs["groups"] == 1 or not group_outputs % _TENSOR_COLUMNS[0]
        return fits and super().takes_tensor_tile(conv)

    def tile(self, conv: Node) -> Tile:
        if not self.takes_tensor_tile(conv):
            return super().tile(conv)
        columns = max(_TENSOR_COLUMNS[0], power_of_two_columns(conv.shape[-1], _TENSOR_COLUMNS[-1]))
        if has_whole_groups(conv):
            columns = widest_in_a_group(conv, _TENSOR_COLUMNS)
        rows, depth = _TENSOR_ROWS, 32 if depth_of(conv) <= 32 else 64
        sizes = (rows, columns, depth, 128, columns + 4, (rows + columns) * depth // 2, HALF_LANES)
        return Tile("tensor", Unit.TENSOR_TILE, *sizes, headers=("tensor_ops.h",))

    def tile_share(self, conv: Node, staging: float = 0, splits: int = 1) -> float:
        if not self.takes_tensor_tile(conv):
            return super().tile_share(conv, staging, splits)
        # A step takes as long as staging its operands does.
        tile = self.tile(conv)
        pace = 2 * tile.columns / (tile.rows * (1 + staging / _STAGING_INSTRUCTIONS) + tile.columns)
        full = filled(conv.shape[-1], tile.columns) * filled(depth_of(conv), tile.depth)
        return pace * full * min(1, splits * self.occupancy(conv))

    def occupancy(self, conv: Node) -> float:
        if not self.is_deep(conv):  # then a tile takes little longer than its launch
            return 1
        tile, rows = self.tile(conv), math.prod(conv.shape[:-1])
        tiles = max(1, ceil_div(rows, tile.rows) * ceil_div(conv.shape[-1], tile.columns))
        return min(1, tiles * tile.rows**2 / max(1, self.threshold("conv.wave_results")))

    def residency(self, floats: int, threads: int) -> float:
        return min(1, _CORE_FLOATS // floats * threads / _CORE_THREADS)

    def takes_stock_winograd(self, conv: Node) -> bool:
        (x, weight), attrs = conv.inputs, conv.attrs
        steps = (*attrs["strides"], *attrs["dilations"])
        return reaches_winograd(x.shape, weight.shape, steps, attrs["low"], attrs["groups"])

    def copies_for_groups(self, conv: Node) -> bool:
        return conv.rank == 5 or not _has_kernel(conv)

    @property
    def slow_pass_share(self) -> float:
        return self.shares.slow_pass

    def even_conv_work(self, conv: Node) -> list[Work]:
        if not (conv.dtype.is_half and self.takes_stock_winograd(conv)):
            return self.conv_general_work(conv)
        wide = conv_like(conv, *(x.shape for x in conv.inputs), dtype=DType.f32)
        casts = (copying(x.type.nbytes) for x in (*wide.inputs, wide))
        return [*casts, *self.conv_general_work(wide)]

    def conv_general_work(self, conv: Node) -> list[Work]:
        """Return the work of one call to `mx.conv_general` itself."""
        x, weight = conv.inputs
        product = conv_product(conv, self._stock_conv_share(conv))
        if conv.rank == 5:
            if weight.shape[-1] % _CHANNELS or not _are_outputs_aligned(conv):
                return [product, *channel_padding(conv, _CHANNELS)]
            is_plain = [conv.attrs[key][0] for key in WINDOW_ATTRS] == [1, 1, 0, 0]
            if x.shape[0] > 1 or weight.shape[1] > _MOST_DEPTH_TAPS or not is_plain:
                return [product]
            shapes = (conv.shape[1], *x.shape[2:]), (weight.shape[0], *weight.shape[2:])
            planes = conv_like(conv, *shapes, **{x: conv.attrs[x][1:] for x in WINDOW_ATTRS})
            each = [copying(planes.inputs[1].type.nbytes), *self.conv_general_work(planes)]
            return each * weight.shape[1] + [copying(conv.type.nbytes)] * (weight.shape[1] - 1)
        if self.takes_stock_winograd(conv):
            return _winograd_work(conv, self.shares.slow_pass)
        if _has_kernel(conv):
            return [product]
        positions = math.prod(conv.shape[:-1])
        if conv.rank == 4 and conv.attrs["groups"] == 1 and positions >= _FEW_POSITIONS:
            return [product, *channel_padding(conv, _CHANNELS)]
        return [copying(unfolded_size(conv) * conv.dtype.itemsize + weight.type.nbytes), product]

    def _stock_conv_share(self, conv: Node) -> float:
        """Return the utilisation of MLX's convolution, by the tile that it takes."""
        outputs, positions = conv.shape[-1] // conv.attrs["groups"], math.prod(conv.shape[:-1])
        rows = 64 if positions >= _MANY_POSITIONS and conv.inputs[1].shape[-1] >= 64 else 32
        columns = 8 if outputs <= _CHANNELS else 64 if rows == 64 or outputs >= 64 else 32
        tiles = ceil_div(positions, rows) * ceil_div(conv.shape[-1], columns)
        busy = min(1, max(1, tiles) / (_CORE_TILES * self.chip.cores)) if self.is_deep(conv) else 1
        loading = (1 + _LOADING_COLUMNS / 64) / (1 + _LOADING_COLUMNS / columns)
        return filled(outputs, columns) * loading * busy

    def product_work(self, call: Node, plain: Work) -> Work:
        sums = call.type.nbytes * (len(call.inputs) > 2)  # stored before the bias is added
        return replace(plain, scratch_bytes=plain.scratch_bytes + sums)

    def packed_product_work(self, call: Node, plain: Work) -> Work:
        scratch = plain.scratch_bytes + self.packed_partials(call) * call.type.nbytes
        return replace(
            plain, utilisation=plain.utilisation * self.shares.packed, scratch_bytes=scratch
        )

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

    def attention_work(self, call: Node, plain: Work) -> Work:
        return replace(plain, utilisation=self.shares.attention)


def _has_kernel(conv: Node) -> bool:
    inputs = conv.inputs[1].shape[-1]
    return _are_outputs_aligned(conv) and (inputs <= 4 or inputs % _CHANNELS == 0)


def _are_outputs_aligned(conv: Node) -> bool:
    outputs = conv.shape[-1] // conv.attrs["groups"]
    return bool(outputs <= _CHANNELS or outputs % _CHANNELS == 0)


def _winograd_work(conv: Node, share: float) -> list[Work]:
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
        Work(
            transforms, utilisation=share, launches=5, scratch_bytes=padded + left + right + product
        ),
        Work(left + right + product, products, Unit.STOCK_MATMUL, conv.dtype),
    ]
