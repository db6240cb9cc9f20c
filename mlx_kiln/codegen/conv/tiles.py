"""The matrix tiles on which a convolution can run. A new one is a function here and a template."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from mlx_kiln.codegen.conv.windows import Loader, into_registers
from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.emit.index_maps import INDEX_MAPS, lane_limit
from mlx_kiln.codegen.emit.writer import KernelWriter
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.codegen.work import Unit, filled
from mlx_kiln.ir import Node, Settings
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.movement import fill_of

_HOPPER_LANES = 8
_HOPPER_ALIGNMENT = 1024
_DEEP = 2048
"""Products a result from which a 256-wide tile is faster, as measured on an H200: it loads less,
but fills a whole SM, so that nothing hides its epilogue."""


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
    load: Loader
    stages: int = 1
    headers: tuple[str, ...] = ()
    is_dynamic: bool = False
    """Whether its threadgroup memory is given at launch, which only CUDA can do."""

    @property
    def floats(self) -> int:
        """Staged operands, finished results and partial moments take turns in one array."""
        return max(self.staging_floats, self.rows * self.stride, self.threads * 8 * 3)

    @property
    def shared_bytes(self) -> int:
        return (4 * self.floats + _HOPPER_ALIGNMENT) * self.is_dynamic


def tile_for(conv: Node, writer: KernelWriter, settings: Settings) -> Tile:
    return _hopper_tile(conv, writer, settings) or _simdgroup_tile(conv, writer)


def utilisation(conv: Node, settings: Settings) -> float:
    """The share of a matrix tile's rate that a convolution reaches, on ours or on a library's.

    With few output channels the loads take the time, and with few results some of a GPU is idle.
    """
    outputs = conv.shape[-1] // conv.attrs["groups"]
    if settings.machine.name != "cuda":
        return filled(outputs, 32)
    return filled(outputs, 64) * min(
        1, max(1, conv.size) / max(1, settings.threshold("conv.wave_results"))
    )


def suits_tensor_cores(conv: Node, settings: Settings) -> bool:
    x = conv.inputs[0]
    return settings.machine.hopper and x.dtype.is_half and x.shape[-1] % _HOPPER_LANES == 0


def _columns(outputs: int, widest: int) -> int:
    return min(widest, max(8, 1 << (outputs - 1).bit_length()))


def _simdgroup_tile(conv: Node, writer: KernelWriter) -> Tile:
    rows, columns, depth = 64, _columns(conv.shape[-1], 64), 32
    staging, lanes = (rows + columns) * (depth + 4), writer.lanes(conv.inputs, 4)
    return Tile(
        "simdgroup",
        Unit.SIMDGROUP_TILE,
        rows,
        columns,
        depth,
        128,
        columns + 4,
        staging,
        lanes,
        into_registers,
    )


def _hopper_tile(conv: Node, writer: KernelWriter, settings: Settings) -> Tile | None:
    (x, weight), outputs = conv.inputs, conv.shape[-1]
    is_copyable = all(_is_copyable(operand, writer.stored) for operand in conv.inputs)
    if not (suits_tensor_cores(conv, settings) and x.dtype is weight.dtype and is_copyable):
        return None
    # A list of rows may be a sparse tensor, whose kernels must serve any number of them.
    fills_device = conv.rank < 4 or conv.size > settings.threshold("conv.wave_results")
    is_wide = outputs % 256 == 0 and weight.size // outputs >= _DEEP and fills_device
    rows, columns, depth = 128, 256 if is_wide else _columns(outputs, 128), 64
    stages = 3 if columns == 128 else 4  # at 128, three leave room for two threadgroups an SM
    sizes = (rows, columns, depth, 2 * rows, columns + 8, stages * (rows + columns) * depth // 2)
    return Tile(
        "hopper",
        Unit.HOPPER_TILE,
        *sizes,
        _HOPPER_LANES,
        Expressions.point,
        stages,
        ("hopper.h",),
        True,
    )


def _is_copyable(operand: Node, stored: Container[Node]) -> bool:
    """Whether 16-byte copies and zeros can stage the operand, with no arithmetic."""
    maps = list(ancestors([operand], stored))
    return (
        all(x.op in INDEX_MAPS and x.op != "broadcast" and not fill_of(x) for x in maps)
        and all(x.size >= MIN_ELEMENTS for x in ancestors([operand]) if x in stored)
        and lane_limit(operand, stored) % _HOPPER_LANES == 0
    )
