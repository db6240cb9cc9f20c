"""NVIDIA's GPUs: their rates and thresholds, Hopper's tile, and MLX's routes on CUDA.

The tile's times are counted in columns: what one more column adds to a step of a tile. Its
constants are fitted to 454 layers on an H200, with a mean error of 15%, and the halo tile's to 12.
"""

from __future__ import annotations

import math
from dataclasses import replace

import mlx.core as mx

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices.base import Device, channel_padding, conv_product, copying
from mlx_kiln.codegen.devices.chip import Chip
from mlx_kiln.codegen.devices.thresholds import SHARED, MiB, Threshold
from mlx_kiln.codegen.devices.tiles import (
    GROUP_MULTIPLE,
    HALF_LANES,
    HALO_HEIGHT,
    Tile,
    depth_of,
    has_any_rows,
    has_whole_groups,
    power_of_two_columns,
    widest_in_a_group,
)
from mlx_kiln.codegen.work import Unit, Work, filled
from mlx_kiln.ir import DType, Kind, Node, kind_of
from mlx_kiln.ir.ops.conv import CUDNN_BYTES, may_be_misaligned
from mlx_kiln.ir.types import ceil_div

_HOPPER = 9
_SIDE, _DEPTH, _ALIGNMENT = 128, 64, 1024
_HEADERS = ("hopper.h", "warpgroups.h")
_HALF_A_CORE = 113 * 1024
"""The most threadgroup memory with which two threadgroups share a core."""
_SHARING_COLUMNS = 160
"""The widest tile of which two fit on a core, so that one's epilogue hides behind the other."""
_MOST_COLUMNS, _DEEP = 256, 512
"""The widest of all, and the products a result from which its fewer loads outweigh that."""
_COLUMN_MULTIPLE = 16
"""In a finished tile of such a width, neighbouring rows fall on different banks."""
_STEP, _START, _EPILOGUE_STEPS = 128, 200, 6.5
"""A step's time besides its columns', a tile's before its steps, and each column's after them."""
_STAGING_INSTRUCTION = 25
"""What a step takes more, for each instruction that staging spends on an element."""
_STAGES_ALONE = 6
"""With a core to itself, a threadgroup has only its own loads to hide the memory's latency."""

_HALO_DEPTH, _HALO_SQUARES = 16, {16: 4, 32: 4, 48: 3, 64: 2, 80: 2, 96: 2}
"""By its columns, the squares of 64 pixels whose sums a warpgroup has registers for."""
_HALO_STEP, _HALO_EPILOGUE_STEPS, _HALO_GAIN, _HALO_ALONE = 42, 28, 2.14, 1.35
"""As for the other tile; how much quicker a column is; and a lone threadgroup's time for a tile."""
_MOMENTS_BYTES = 24 * 1024
"""Moments are merged in one stage's memory."""

_CUDNN_CHANNELS, _CUDNN_COLUMNS = 8, 88
"""cuDNN's multiple of channels, and the outputs up to which its rate is in proportion to them."""
_CUDNN_DEPTH, _CUDNN_RAGGED_SHARE = 32, 0.27
"""The share of its rate where input channels are not in such multiples, as measured for 48."""
_CUDNN_SCORE_PRODUCTS = 130
"""The softmax of one score, in products, as fitted to cuDNN's times for heads of 40 to 72."""
_CUDNN_QUERIES, _MASKED_TILE_INSTRUCTIONS = 128, 1.5e6
"""The least that cuDNN's kernel takes for so many masked queries of one head. It is fitted to the
4 TFLOP/s measured at best for windows of 49 tokens."""
_CUBLAS_BYTES, _UNALIGNED_SHARE = 16, 0.1
"""Rows that are no multiple of this get cuBLAS's older kernels, measured at about this share."""
_PACKED_SHARE = 0.5
"""A guess at a quantised product's share of cuBLAS's rate."""

_THRESHOLDS = {
    **SHARED,
    "group_norm.fused_elements": Threshold(65536, "measured: the variants cross above this"),
    "group_norm.blocks": Threshold(2048, "measured: no faster at half or at twice this"),
    "group_norm.apply_steps": Threshold(8, "measured: no faster at half or at twice this"),
    "attention.score_bytes": Threshold(256 * MiB, "measured: larger chunks are no faster"),
    "conv.band_bytes": Threshold(640 * MiB, "measured: slower at half and at twice this"),
    "conv.reread_bytes": Threshold(8 * MiB, "measured: 29% slower at six times this"),
    "conv.volume_band_bytes": Threshold(4096 * MiB, "measured: slabs cost a clip a fifth more"),
    "conv.generated_depth": Threshold(512, "measured: faster at 512, and slower at 1,152"),
    "conv.generated_flops": Threshold(4 * 10**10, "measured: faster here, and slower at twice"),
    "conv.wave_results": Threshold(132 * 128**2, "exact: a tile for each of an H200's SMs"),
    "conv.direct_channels": Threshold(8, "measured: the variants cross about here"),
    "resize.fused_elements": Threshold(2**21, "measured: either takes under 0.1 ms here"),
    "memory.slab_bytes": Threshold(1024 * MiB, "modelled: a millisecond of work in each launch"),
    "memory.window_bytes": Threshold(512 * MiB, "measured: as fast as never waiting"),
    "memory.slack_bytes": Threshold(
        224 * MiB, "measured: 5% of the time, for a quarter of the peak"
    ),
    "memory.window_percent": Threshold(30, "modelled: 0.3 ms of work, while MLX frees"),
    "memory.slack_percent": Threshold(25, "measured: with less, a transformer is 8% slower"),
    "memory.workspace_bytes": Threshold(4 * MiB, "modelled: above what cuDNN and cuBLAS took"),
}


def _hopper(name: str, gigabytes: float) -> Chip:
    """Return measured rates. The simdgroup tile is only emulated. TF32 is taken as half of half."""
    rates = {
        Unit.SCALAR: (12.0, 12.0),
        Unit.HALO_TILE: (40.0, 40.0),
        Unit.SIMDGROUP_TILE: (24.0, 24.0),
        Unit.TENSOR_TILE: (527.0, 527.0),
        Unit.STOCK_MATMUL: (660.0, 46.0),
        Unit.STOCK_CONV: (720.0, 34.0),
    }
    host = dict.fromkeys(Unit, 12e-6) | {Unit.STOCK_MATMUL: 40e-6, Unit.STOCK_CONV: 160e-6}
    shortened = {unit: rates[unit][0] / 2 for unit in (Unit.STOCK_MATMUL, Unit.STOCK_CONV)}
    return Chip(name, 132, rates, shortened, gigabytes, 0.8 * gigabytes, 19e12, 6e-6, host)


_CHIPS = {"H100": _hopper("H100", 2500), "H200": _hopper("H200", 3400)}


class Nvidia(Device):
    """An NVIDIA GPU."""

    name, defaults, usual_chip = "cuda", _THRESHOLDS, "H100"
    chips = _CHIPS
    attention_heads = tuple(range(8, 129, 8))
    multiplies_overlapping_rows = False
    copies_heads = True
    shares_widths = False  # kernels build side by side, and would be 20 to 50% slower
    split_depth, lean_floats, unrolled_multiplies = 3072, 7000, 2**13

    @classmethod
    def is_present(cls) -> bool:
        return mx.cuda.is_available()

    @classmethod
    def chip_at_hand(cls) -> Chip:
        info = mx.device_info(mx.gpu)
        name = str(info["device_name"]).removeprefix("NVIDIA ")
        chip = replace(cls.chips.get(name, cls.chips[cls.usual_chip]), name=name)
        return chip if info["compute_capability_major"] == _HOPPER else chip.without_tensor_tile()

    def tile(self, conv: Node) -> Tile:
        if not self.takes_tensor_tile(conv):
            return super().tile(conv)
        columns = self._columns(conv)
        is_alone = not has_any_rows(conv) and self._waves(conv, columns) <= 1
        # Three stages leave room on a core for two threadgroups, or for three narrow ones.
        stages = 4 if columns > _SHARING_COLUMNS else _STAGES_ALONE if is_alone else 3
        staging = stages * (_SIDE + columns) * _DEPTH // 2
        return self._hopper_tile(_SIDE, columns, _DEPTH, columns + 8, staging, stages)

    def _hopper_tile(
        self, rows: int, columns: int, depth: int, stride: int, staging: int, stages: int
    ) -> Tile:
        sizes = (rows, columns, depth, 2 * _SIDE, stride, staging, HALF_LANES, stages)
        tile = Tile("hopper", Unit.TENSOR_TILE, *sizes, _HEADERS, True, _ALIGNMENT)
        return replace(tile, resident=self._cores * (2 if tile.shared_bytes <= _HALF_A_CORE else 1))

    @property
    def _cores(self) -> int:
        return max(1, self.threshold("conv.wave_results") // _SIDE**2)

    def halo_tile(self, conv: Node, most_sums: int = 128) -> Tile | None:
        if not self.takes_tensor_tile(conv) or not self.suits_tensor_tile(conv):
            return None
        counts = {columns: ceil_div(conv.shape[-1], columns) for columns in _HALO_SQUARES}
        columns = min(counts, key=lambda n: counts[n] * (_HALO_STEP + n))
        squares = max(1, min(_HALO_SQUARES[columns], 2 * most_sums // columns))
        height, width = conv.inputs[1].shape[-3:-1]
        pixels = (HALO_HEIGHT + height - 1) * (8 * squares + width - 1)
        stage = max(2 * _HALO_DEPTH * (pixels + height * width * columns), _MOMENTS_BYTES)
        stage += -stage % 256  # the period of its swizzle
        if (stages := min(3, (_HALF_A_CORE - _ALIGNMENT) // stage)) < 2:
            return None
        staging = stages * stage // 4
        return self._hopper_tile(_SIDE * squares, columns, _HALO_DEPTH, 0, staging, stages)

    def halo_share(self, conv: Node, tile: Tile, staging: float) -> float:
        (*_, height, width, outputs), channels = conv.shape, conv.inputs[0].shape[-1]
        full = filled(height, HALO_HEIGHT) * filled(width, tile.rows // HALO_HEIGHT)
        wanted = conv.size / (tile.rows * tile.columns * self._cores)
        taken = max(_HALO_ALONE, math.ceil(wanted / full / filled(outputs, tile.columns)))
        steps = depth_of(conv) / tile.depth
        staged = _STAGING_INSTRUCTION * staging / math.prod(conv.inputs[1].shape[-3:-1])
        time = steps / filled(channels, tile.depth) * (_HALO_STEP + tile.columns + staged)
        time += _HALO_EPILOGUE_STEPS * tile.columns
        return _HALO_GAIN * wanted * steps * tile.columns / (taken * time)

    def tile_share(self, conv: Node, staging: float = 0, splits: int = 1) -> float:
        if not self.takes_tensor_tile(conv):
            return super().tile_share(conv, staging, splits)
        columns = self._columns(conv)
        steps, wanted = depth_of(conv) / _DEPTH / splits, self._waves(conv, columns) * splits
        taken = math.ceil(wanted) if columns > _SHARING_COLUMNS else max(1, wanted)
        step = _STEP + columns + _STAGING_INSTRUCTION * staging
        time = taken * (math.ceil(steps) * step + _START + _EPILOGUE_STEPS * columns)
        full = filled(math.prod(conv.shape[:-1]), _SIDE) * filled(conv.shape[-1], columns)
        return wanted * steps * columns * (1 + _STEP / _SIDE) * full / time

    def occupancy(self, conv: Node) -> float:
        return min(1, self._waves(conv, self._columns(conv)))

    def _columns(self, conv: Node) -> int:
        """Return the width whose tiles are finished soonest. It need not be a power of two."""
        if has_whole_groups(conv):
            widths = range(GROUP_MULTIPLE, _SHARING_COLUMNS + 1, GROUP_MULTIPLE)
            return widest_in_a_group(conv, widths)
        outputs, multiple = conv.shape[-1], _COLUMN_MULTIPLE
        if outputs <= multiple // 2:
            return multiple // 2
        widest = _MOST_COLUMNS if depth_of(conv) >= _DEEP else _SHARING_COLUMNS
        counts = range(ceil_div(outputs, _SIDE), ceil_div(outputs, widest) - 1, -1)

        def time(columns: int) -> int:
            if has_any_rows(conv):
                return ceil_div(outputs, columns) * (_STEP + columns)
            return math.ceil(self._waves(conv, columns)) * (_STEP + columns)

        return min((ceil_div(outputs, n * multiple) * multiple for n in counts), key=time)

    def _waves(self, conv: Node, columns: int) -> float:
        """Return how many tiles of this width each core gets."""
        tiles = ceil_div(math.prod(conv.shape[:-1]), _SIDE) * ceil_div(conv.shape[-1], columns)
        return max(1, tiles) / self._cores

    def stock_conv_bounds(self, conv: Node) -> list[Bound]:
        """Confine cuDNN to deep and large layers, wherever our tensor-core tile can run."""
        x, weight = conv.inputs
        if not self.suits_tensor_tile(conv) or conv.attrs["groups"] > 1:
            return []
        deep = Bound(depth_of(conv), "products a result", ">", "conv.generated_depth")
        # A view may be unfit for tensor cores, and a new number of rows must need no new kernel.
        if kind_of(x) is Kind.INDEX_MAP or not weight.is_constant or x.rank < 4:
            return [deep]
        # Too few results to occupy the device take as long as enough would.
        flops = 2 * deep.size * max(conv.size, self.threshold("conv.wave_results"))
        return [deep, Bound(flops, "operations", ">", "conv.generated_flops")]

    def even_conv_work(self, conv: Node) -> list[Work]:
        x, weight = conv.inputs
        workspace = self.threshold("memory.workspace_bytes") + weight.type.nbytes
        copies = channel_padding(conv, _CUDNN_CHANNELS)
        if may_be_misaligned(x.shape, conv.dtype.itemsize):
            copies.append(copying(x.size * conv.dtype.itemsize))
        if conv.dtype is DType.f32:
            workspace += x.type.wide_bytes + conv.type.nbytes  # cuDNN works channels-first
            halvings = math.ceil(math.log2(max(1, workspace / CUDNN_BYTES)))
            copies += [copying(x.type.wide_bytes), copying(conv.type.nbytes)] * halvings
        if conv.dtype is DType.f32 and conv.rank == 5:  # a padded copy, and a call a depth tap
            taps, planes = weight.shape[1], x.shape[1] + 2 * conv.attrs["low"][0]
            is_strided = x.shape[0] > 1 or conv.attrs["strides"][0] > 1
            padded = copying(x.type.wide_bytes // max(1, x.shape[1]) * planes, 2)
            copies += [padded] * (1 + taps * is_strided)
            copies += [copying(conv.type.nbytes)] * 2 * (taps - 1)
            workspace *= taps
        return [
            replace(conv_product(conv, self._cudnn_share(conv)), scratch_bytes=workspace),
            *copies,
        ]

    def _cudnn_share(self, conv: Node) -> float:
        """Return cuDNN's utilisation. Its tiles are a power of two wide, and it splits as we do."""
        outputs = conv.shape[-1] // conv.attrs["groups"]
        columns = power_of_two_columns(outputs, 256)
        busy = self.occupancy(conv) * self.splits(conv)
        share = min(1, columns / _CUDNN_COLUMNS) * filled(outputs, columns) * busy
        is_ragged = conv.dtype.is_half and conv.inputs[1].shape[-1] % _CUDNN_DEPTH
        ragged = _CUDNN_RAGGED_SHARE * filled(conv.inputs[1].shape[-1], _CUDNN_CHANNELS)
        return share * ragged if is_ragged else share

    def product_work(self, call: Node, plain: Work) -> Work:
        x = call.inputs[0]
        row_bytes = math.gcd(call.shape[-1], x.shape[-1]) * call.dtype.itemsize
        share = _UNALIGNED_SHARE if call.dtype.is_half and row_bytes % _CUBLAS_BYTES else 1
        # For several ways, a launch first writes cuBLAS's table of addresses.
        launches = 2 if x.op == "stack_rows" and x.attrs["ways"] > 1 else 1
        return replace(plain, utilisation=plain.utilisation * share, launches=launches)

    def packed_product_work(self, call: Node, plain: Work) -> Work:
        # Room for the kernel to lay the scales and biases out in its own order.
        scratch = plain.scratch_bytes + sum(x.type.wide_bytes for x in call.inputs[2:])
        return replace(plain, utilisation=plain.utilisation * _PACKED_SHARE, scratch_bytes=scratch)

    def attends_on_tensor_units(self, node: Node) -> bool:
        q, k, v = node.inputs[:3]
        is_half = q.dtype.is_half and q.dtype is k.dtype is v.dtype is node.attrs["scores"]
        return self.chip.has_tensor_tile and is_half and not math.gcd(q.shape[3], v.shape[3]) % 16

    def streams_attention(self, node: Node) -> bool:
        return node.dtype.is_half if node.shape[1] > 1 else len(node.inputs) == 3

    def attention_work(self, call: Node, plain: Work) -> Work:
        tiles = math.prod(call.shape[::2]) * ceil_div(call.shape[1], _CUDNN_QUERIES)
        masking = tiles * _MASKED_TILE_INSTRUCTIONS * (len(call.inputs) > 3)
        each = call.inputs[0].shape[3] + call.shape[3]
        share = each / (each + _CUDNN_SCORE_PRODUCTS)
        return replace(plain, utilisation=share, instructions=masking)
