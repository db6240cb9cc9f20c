"""What a launch asks of a device, in the terms that the cost model turns into seconds."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass

from mlx_kiln.ir import DType, Kind, Node, kind_of, traits
from mlx_kiln.ir.types import ceil_div


class Unit(enum.Enum):
    """The code that does the multiplies. Each has its own rate on a chip."""

    SCALAR = enum.auto()
    HALO_TILE = enum.auto()
    SIMDGROUP_TILE = enum.auto()
    TENSOR_TILE = enum.auto()
    STOCK_MATMUL = enum.auto()
    STOCK_CONV = enum.auto()


@dataclass(frozen=True)
class Work:
    """One launch, or the sum of several that are alike."""

    bytes_moved: float
    multiplies: float = 0
    """Those that are executed, which Winograd's algorithm makes fewer."""
    unit: Unit = Unit.SCALAR
    dtype: DType = DType.f32
    """Of the factors."""
    utilisation: float = 1
    """The share of the unit's rate that it reaches; for a pass of MLX's, of the bandwidth."""
    instructions: float = 0
    """Scalar ones, for a kernel without products in which they may take longer than its traffic."""
    launches: int = 1
    is_stock: bool = True
    scratch_bytes: int = 0
    """What MLX allocates inside a stock op. A variant's own buffers are nodes, and so are seen."""
    is_tf32: bool = False
    """Whether MLX may shorten its float32 factors, as the caller's setting allows."""


def traffic(node: Node) -> int:
    """Return the bytes of a node's operands and results. A gather reads no more than it writes."""
    if traits(node).in_place:
        return 2 * node.inputs[1].type.nbytes
    most = node.type.nbytes if kind_of(node) is Kind.INDEX_MAP else math.inf
    read = sum(min(x.type.nbytes, most) for x in node.inputs)
    return int(read) + sum(type_.nbytes for type_ in node.types)


def filled(count: int, tile: int) -> float:
    """Return the share of whole tiles that `count` items fill."""
    return max(1, count) / (ceil_div(max(1, count), tile) * tile)
