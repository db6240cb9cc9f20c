"""The matrix tiles on which a convolution can run. A new one is a function here and a template."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

from mlx_kiln.codegen.emit.index_maps import INDEX_MAPS, lane_limit
from mlx_kiln.codegen.emit.writer import KernelWriter
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.codegen.work import Unit, filled
from mlx_kiln.ir import Kind, Node, Settings, kind_of
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.movement import fill_of

_HOPPER_LANES = 8
_HOPPER_ALIGNMENT = 1024
_DEEP = 2048
"""Products a result from which a 256-wide tile is faster, as measured on an H200: it loads less,
but fills a whole SM, so that nothing hides its epilogue."""
_HOPPER_SIDE, _HOPPER_DEPTH = 128, 64
_STEP_COLUMNS = 256
"""A step's time, besides its columns', in columns: 32 of them were measured at a third of the rate
of 128."""
_SPLIT_DEPTH, _LEAST_DEPTH = 3072, 512
"""Products a result from which a split saves more than a launch, and the fewest in a share."""
_COLUMNS_AN_INSTRUCTION = 37
"""What it adds to that, if staging takes one instruction for each element."""


@dataclass(frozen=True)
class Tile:
    """A threadgroup makes `rows` x `columns` results, `depth` products at a time."""

    name: str
    """Its template is `tile_NAME.metal`."""
    unit: Unit
    rows: int
    columns: int
    depth: int
    threads: int
    stride: int
    """Floats from one row of the finished tile to the next, padded to spread over the banks."""
    staging_floats: int
    lanes: int
    """The neighbouring products that a thread stages at once."""
    stages: int = 1
    headers: tuple[str, ...] = ()
    can_copy: bool = False
    """Whether it can stage an operand without passing it through registers."""
    is_dynamic: bool = False
    """Whether its threadgroup memory is given at launch, which only CUDA can do."""

    @property
    def floats(self) -> int:
        """Staged operands, finished results and partial moments take turns in one array."""
        return max(self.staging_floats, self.rows * self.stride, self.threads * 8 * 3)

    @property
    def shared_bytes(self) -> int:
        return (4 * self.floats + _HOPPER_ALIGNMENT) * self.is_dynamic


def tile_for(conv: Node, settings: Settings) -> Tile:
    x, weight = conv.inputs
    has_tensor_cores = settings.machine.hopper and x.dtype.is_half and x.dtype is weight.dtype
    return _hopper_tile(conv, settings) if has_tensor_cores else _simdgroup_tile(conv)


def utilisation(conv: Node, settings: Settings, staging: float = 0) -> float:
    """The share of a matrix tile's rate that a convolution reaches, on ours or on a library's.

    With few output channels the loads take the time, and with few results some of a GPU is idle.
    `staging` is the instructions for each element of the operand, beyond those of a plain copy.
    """
    outputs = conv.shape[-1] // conv.attrs["groups"]
    if settings.machine.name != "cuda":
        columns = max(32, _columns(outputs, 64))
        return filled(outputs, 32) * columns / (columns + staging)
    columns = _columns(outputs, _HOPPER_SIDE)
    step = _STEP_COLUMNS + columns + _COLUMNS_AN_INSTRUCTION * staging
    rate = columns / _HOPPER_SIDE * (_STEP_COLUMNS + _HOPPER_SIDE) / step
    return filled(outputs, min(columns, 64)) * rate * _occupancy(conv, settings)


def most_splits(conv: Node, settings: Settings) -> int:
    """The threadgroups to share each tile's sums, where a few tiles would leave the device idle."""
    depth = math.prod(conv.inputs[1].shape[1:])
    # A list of rows may be a sparse tensor, whose kernels must serve any number of them.
    if conv.rank < 4 or depth < _SPLIT_DEPTH:
        return 1
    return min(int(1 / _occupancy(conv, settings)), depth // _LEAST_DEPTH)


def _occupancy(conv: Node, settings: Settings) -> float:
    """The share of the device that its tiles keep busy, if the target says how large that is."""
    columns = _columns(conv.shape[-1] // conv.attrs["groups"], _HOPPER_SIDE)
    wave = settings.machine.thresholds.get("conv.wave_results", 0)
    return min(1, max(1, conv.size) * _HOPPER_SIDE / columns / max(1, wave))


def staging_instructions(x: Node, tile: Tile, writer: KernelWriter) -> float:
    """Roughly, for each element: those of the prologue, and of gathering by short vectors."""
    if is_copied(x, tile, writer):
        return 0
    prologue = sum(kind_of(node) is Kind.ELEMENTWISE for node in ancestors([x], writer.stored))
    lanes = math.gcd(tile.lanes, lane_limit(x, writer.stored))
    return 2 * prologue + tile.can_copy * (2 + 16 / lanes)


def suits_tensor_cores(conv: Node, settings: Settings) -> bool:
    """Whether they can run it at their full rate."""
    x = conv.inputs[0]
    return settings.machine.hopper and x.dtype.is_half and x.shape[-1] % _HOPPER_LANES == 0


def is_copied(operand: Node, tile: Tile, writer: KernelWriter) -> bool:
    return tile.can_copy and _is_copyable(operand, writer.stored)


def _columns(outputs: int, widest: int) -> int:
    return min(widest, max(8, 1 << (outputs - 1).bit_length()))


def _simdgroup_tile(conv: Node) -> Tile:
    rows, columns, depth = 64, _columns(conv.shape[-1], 64), 32
    staging = (rows + columns) * (depth + 4)
    return Tile(
        "simdgroup", Unit.SIMDGROUP_TILE, rows, columns, depth, 128, columns + 4, staging, 4
    )


def _hopper_tile(conv: Node, settings: Settings) -> Tile:
    weight, outputs = conv.inputs[1], conv.shape[-1]
    # A list of rows may be a sparse tensor, whose kernels must serve any number of them.
    fills_device = conv.rank < 4 or conv.size > settings.threshold("conv.wave_results")
    is_wide = outputs % 256 == 0 and weight.size // outputs >= _DEEP and fills_device
    rows, depth = _HOPPER_SIDE, _HOPPER_DEPTH
    columns = 256 if is_wide else _columns(outputs, _HOPPER_SIDE)
    stages = 3 if columns == 128 else 4  # at 128, three leave room for two threadgroups an SM
    sizes = (rows, columns, depth, 2 * rows, columns + 8, stages * (rows + columns) * depth // 2)
    return Tile(
        "hopper", Unit.HOPPER_TILE, *sizes, _HOPPER_LANES, stages, ("hopper.h",), True, True
    )


def _is_copyable(operand: Node, stored: Container[Node]) -> bool:
    """Whether 16-byte copies and zeros can stage the operand, with no arithmetic."""
    maps = list(ancestors([operand], stored))
    return (
        all(x.op in INDEX_MAPS and x.op != "broadcast" and not fill_of(x) for x in maps)
        and all(x.size >= MIN_ELEMENTS for x in ancestors([operand]) if x in stored)
        and lane_limit(operand, stored) % _HOPPER_LANES == 0
    )
