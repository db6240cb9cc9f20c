"""The IR's ops. Importing this package fills the op table."""

from mlx_kiln.ir.ops import (
    attention,
    elementwise,
    fused,
    indexing,
    linear,
    movement,
    norms,
    reductions,
    special,
)

__all__ = [
    "attention",
    "elementwise",
    "fused",
    "indexing",
    "linear",
    "movement",
    "norms",
    "reductions",
    "special",
]
