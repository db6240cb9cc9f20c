"""The matrix tiles on which a convolution can run. A new one is a function here and a template."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

from mlx_kiln.codegen.emit.index_maps import INDEX_MAPS, lane_limit
from mlx_kiln.codegen.emit.writer import KernelWriter
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.codegen.kernels.conv import hopper
from mlx_kiln.codegen.kernels.conv.windows import has_whole_groups, widest_in_a_group
from mlx_kiln.codegen.work import Unit, filled
from mlx_kiln.ir import Kind, Node, kind_of
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.movement import fill_of
from mlx_kiln.settings import Settings

_SIMDGROUP_COLUMNS = (8, 16, 24, 32, 48, 64)
"""Above 32, two simdgroups stand side by side."""
_HOPPER_LANES = 8
_HOPPER_ALIGNMENT = 1024
_STAGES_ALONE = 6
"""With a core to itself, a threadgroup has only its own loads to hide the memory's latency."""
_SPLIT_DEPTH, _LEAST_DEPTH = 3072, 512
"""Products a result from which a split saves more than a launch, and the fewest in a share."""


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
    return _hopper_tile(conv, settings) if takes_hopper(conv, settings) else _simdgroup_tile(conv)


def utilisation(conv: Node, settings: Settings, staging: float = 0, splits: int = 1) -> float:
    """The share of its tile's rate that a convolution reaches.

    `staging` is the instructions for each element of the operand, beyond those of a plain copy.
    """
    if takes_hopper(conv, settings):
        return hopper.utilisation(conv, settings, staging, splits)
    outputs = _simdgroup_columns(conv) if has_whole_groups(conv) else conv.shape[-1]
    return simdgroup_utilisation(outputs, staging) * min(1, splits * occupancy(conv, settings))


def simdgroup_utilisation(outputs: int, staging: float = 0) -> float:
    """On our tile or on MLX's. With few outputs to a group, some of it is padding."""
    columns = max(32, power_of_two_columns(outputs, 64))
    return filled(outputs, 32) * columns / (columns + staging)


def most_splits(conv: Node, settings: Settings) -> int:
    """The threadgroups to share each tile's sums, where a few tiles would leave the device idle."""
    depth = math.prod(conv.inputs[1].shape[1:])
    if hopper.has_any_rows(conv) or depth < _SPLIT_DEPTH:
        return 1
    return min(int(1 / occupancy(conv, settings)), depth // _LEAST_DEPTH)


def occupancy(conv: Node, settings: Settings) -> float:
    """The share of the device that its tiles keep busy."""
    return min(1, hopper.waves(conv, settings, hopper.columns_for(conv, settings)))


def staging_instructions(x: Node, tile: Tile, writer: KernelWriter) -> float:
    """Roughly, for each element: those of the prologue, and of gathering by short vectors."""
    if is_copied(x, tile, writer):
        return 0
    prologue = sum(kind_of(node) is Kind.ELEMENTWISE for node in ancestors([x], writer.stored))
    return 2 * prologue + tile.can_copy * _through_registers(lane_limit(x, writer.stored))


def least_staging(conv: Node) -> float:
    """Those of Hopper's tile for a stored operand, which it copies if the channels allow."""
    channels = conv.inputs[0].shape[-1]
    return _through_registers(channels) if channels % _HOPPER_LANES else 0


def _through_registers(neighbours: int) -> float:
    return 2 + 16 / math.gcd(_HOPPER_LANES, neighbours)


def suits_tensor_cores(conv: Node, settings: Settings) -> bool:
    """Whether they can run it at their full rate."""
    x = conv.inputs[0]
    return settings.machine.hopper and x.dtype.is_half and x.shape[-1] % _HOPPER_LANES == 0


def is_copied(operand: Node, tile: Tile, writer: KernelWriter) -> bool:
    return tile.can_copy and _is_copyable(operand, writer.stored)


def power_of_two_columns(outputs: int, widest: int) -> int:
    return min(widest, max(8, 1 << (outputs - 1).bit_length()))


def _simdgroup_columns(conv: Node) -> int:
    if has_whole_groups(conv):
        return widest_in_a_group(conv, _SIMDGROUP_COLUMNS)
    return power_of_two_columns(conv.shape[-1], max(_SIMDGROUP_COLUMNS))


def _simdgroup_tile(conv: Node) -> Tile:
    rows, columns, depth = 64, _simdgroup_columns(conv), 32
    staging = (rows + columns) * (depth + 4)
    return Tile(
        "simdgroup", Unit.SIMDGROUP_TILE, rows, columns, depth, 128, columns + 4, staging, 4
    )


def takes_hopper(conv: Node, settings: Settings) -> bool:
    x, weight = conv.inputs
    return settings.machine.hopper and x.dtype.is_half and x.dtype is weight.dtype


def _hopper_tile(conv: Node, settings: Settings) -> Tile:
    rows, columns, depth = hopper.SIDE, hopper.columns_for(conv, settings), hopper.DEPTH
    is_alone = not hopper.has_any_rows(conv) and hopper.waves(conv, settings, columns) <= 1
    # Three stages leave room on a core for two threadgroups, or for three narrow ones.
    stages = 4 if columns > hopper.SHARING_COLUMNS else _STAGES_ALONE if is_alone else 3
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
