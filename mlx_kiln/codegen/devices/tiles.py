"""What a matrix tile is, and the `simdgroup_matrix` one that every device can run."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from mlx_kiln.codegen.work import Unit, filled
from mlx_kiln.ir import Node
from mlx_kiln.ir.types import ceil_power_of_two

GROUP_MULTIPLE = 8
"""The narrowest tile, and the most channels that one stages at once."""
HALF_LANES = 8
"""The halves that a thread of a tile on tensor units stages at once."""
HALO_HEIGHT = 16
"""Of a tile on tensor units that is staged with its halo."""
_SIMDGROUP_COLUMNS = (8, 16, 24, 32, 48, 64)
"""Above 32, two simdgroups stand side by side."""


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
    alignment: int = 0
    """Of threadgroup memory that is given at launch; 0 if the text declares it."""
    resident: int = 0
    """The threadgroups that fill the device, if each can take one tile after another."""

    @property
    def floats(self) -> int:
        """The size of the one array that staged operands, results and moments use in turn."""
        return max(self.staging_floats, self.rows * self.stride, self.threads * 8 * 3)

    @property
    def shared_bytes(self) -> int:
        return self.alignment and 4 * self.floats + self.alignment


def simdgroup_tile(conv: Node) -> Tile:
    rows, columns, depth = 64, power_of_two_columns(conv.shape[-1], _SIMDGROUP_COLUMNS[-1]), 32
    if has_whole_groups(conv):
        columns = widest_in_a_group(conv, _SIMDGROUP_COLUMNS)
    sizes = (rows, columns, depth, 128, columns + 4, (rows + columns) * (depth + 4), 4)
    return Tile("simdgroup", Unit.SIMDGROUP_TILE, *sizes)


def simdgroup_share(outputs: int, staging: float = 0) -> float:
    """Return the utilisation of our simdgroup tile, or MLX's, with so many outputs to a group."""
    columns = max(32, power_of_two_columns(outputs, 64))
    return filled(outputs, 32) * columns / (columns + staging)


def power_of_two_columns(outputs: int, widest: int) -> int:
    return min(widest, max(8, ceil_power_of_two(outputs)))


def depth_of(conv: Node) -> int:
    """Return the products that each result sums."""
    return math.prod(conv.inputs[1].shape[1:])


def has_any_rows(conv: Node) -> bool:
    """Whether it may be a sparse layer, whose kernels must serve any number of rows."""
    return conv.rank < 4


def has_whole_groups(conv: Node) -> bool:
    """Whether it has several groups, and each can have matrix tiles to itself."""
    groups, (outputs, *_, inputs) = conv.attrs["groups"], conv.inputs[1].shape
    return bool(groups > 1 and outputs and not math.gcd(outputs // groups, inputs) % GROUP_MULTIPLE)


def widest_in_a_group(conv: Node, widths: Iterable[int]) -> int:
    """Return the greatest of these widths of tile that never lies across two groups."""
    return max(width for width in widths if not conv.shape[-1] // conv.attrs["groups"] % width)
