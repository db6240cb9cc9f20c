"""The shape of Hopper's matrix tile for a convolution, and the time that it takes there.

Times are counted in columns: what one more column adds to a step of a tile. The constants are
fitted to 454 layers on an H200, with a mean error of 15%.
"""

from __future__ import annotations

import math

from mlx_kiln.codegen.kernels.conv.windows import (
    GROUP_MULTIPLE,
    has_whole_groups,
    widest_in_a_group,
)
from mlx_kiln.ir import Node
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Settings

SIDE, DEPTH = 128, 64
SHARING_COLUMNS = 160
"""The widest tile of which two fit on a core, so that one's epilogue hides behind the other."""
_MOST_COLUMNS, _DEEP = 256, 512
"""The widest of all, and the products a result from which its fewer loads outweigh that."""
_COLUMN_MULTIPLE = 16
"""In a finished tile of such a width, neighbouring rows fall on different banks."""
_STEP, _START, _EPILOGUE_STEPS = 128, 200, 6.5
"""A step's time besides its columns', a tile's before its steps, and each column's after them."""
_STAGING_INSTRUCTION = 25
"""What a step takes more, for each instruction that staging spends on an element."""


def columns_for(conv: Node, settings: Settings) -> int:
    """The width whose tiles are finished soonest. It need not be a power of two."""
    if has_whole_groups(conv):
        return widest_in_a_group(conv, range(GROUP_MULTIPLE, SHARING_COLUMNS + 1, GROUP_MULTIPLE))
    outputs = conv.shape[-1]
    if outputs <= _COLUMN_MULTIPLE // 2:
        return _COLUMN_MULTIPLE // 2
    widest = _MOST_COLUMNS if _depth(conv) >= _DEEP else SHARING_COLUMNS
    counts = range(ceil_div(outputs, SIDE), ceil_div(outputs, widest) - 1, -1)
    widths = (ceil_div(outputs, count * _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE for count in counts)

    def time(columns: int) -> int:
        if has_any_rows(conv):
            return ceil_div(outputs, columns) * (_STEP + columns)
        return math.ceil(waves(conv, settings, columns)) * (_STEP + columns)

    return min(widths, key=time)


def has_any_rows(conv: Node) -> bool:
    """A list of rows may be a sparse tensor, whose kernels must serve any number of them."""
    return conv.rank < 4


def waves(conv: Node, settings: Settings, columns: int) -> float:
    """Its tiles for each of the device's cores, which count as one if the target does not say."""
    cores = max(1, settings.machine.thresholds.get("conv.wave_results", 0) // SIDE**2)
    tiles = ceil_div(math.prod(conv.shape[:-1]), SIDE) * ceil_div(conv.shape[-1], columns)
    return max(1, tiles) / cores


def utilisation(conv: Node, settings: Settings, staging: float, splits: int) -> float:
    """Its rate, over that of a square tile which is in the midst of its steps on every core."""
    columns = columns_for(conv, settings)
    steps, wanted = _depth(conv) / DEPTH / splits, waves(conv, settings, columns) * splits
    taken = math.ceil(wanted) if columns > SHARING_COLUMNS else max(1, wanted)
    step = _STEP + columns + _STAGING_INSTRUCTION * staging
    time = taken * (math.ceil(steps) * step + _START + _EPILOGUE_STEPS * columns)
    tile_results = ceil_div(math.prod(conv.shape[:-1]), SIDE) * SIDE
    tile_results *= ceil_div(conv.shape[-1], columns) * columns
    return wanted * steps * columns * (1 + _STEP / SIDE) * conv.size / tile_results / time


def _depth(conv: Node) -> int:
    return math.prod(conv.inputs[1].shape[1:])
