"""The matrix tiles on which a convolution can run, and the choice between them."""

from __future__ import annotations

from dataclasses import dataclass

_DEEP = 2048
"""Products a result from which a 256-wide tile is faster, as measured on an H200: it loads less,
but fills a whole SM, so that nothing hides its epilogue."""


@dataclass(frozen=True)
class Tile:
    """A threadgroup makes `rows` x `columns` results, `depth` products at a time."""

    name: str
    rows: int
    columns: int
    depth: int
    threads: int
    stride: int
    """Floats from one row of the finished tile to the next, padded to spread over the banks."""
    staging_floats: int
    stages: int = 1

    @property
    def floats(self) -> int:
        """Staged operands, finished results and partial moments take turns in one array."""
        return max(self.staging_floats, self.rows * self.stride, self.threads * 8 * 3)


def _columns(outputs: int, widest: int) -> int:
    return min(widest, max(8, 1 << (outputs - 1).bit_length()))


def simdgroup_tile(outputs: int) -> Tile:
    rows, columns, depth = 64, _columns(outputs, 64), 32
    return Tile("simdgroup", rows, columns, depth, 128, columns + 4, (rows + columns) * (depth + 4))


def hopper_tile(outputs: int, products: int, *, fills_device: bool) -> Tile:
    is_wide = outputs % 256 == 0 and products >= _DEEP and fills_device
    rows, columns, depth = 128, 256 if is_wide else _columns(outputs, 128), 64
    stages = 3 if columns == 128 else 4  # at 128, three leave room for two threadgroups an SM
    staging = stages * (rows + columns) * depth // 2
    return Tile("hopper", rows, columns, depth, 2 * rows, columns + 8, staging, stages)
