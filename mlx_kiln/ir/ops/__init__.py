"""The IR's ops. Importing this package fills the op table."""

from mlx_kiln.ir.ops import (
    attention,
    cells,
    collective,
    conv,
    elementwise,
    fusion,
    gathers,
    indexing,
    linear,
    moments,
    movement,
    norms,
    recurrence,
    reductions,
    resample,
    special,
)

__all__ = [
    "attention",
    "cells",
    "collective",
    "conv",
    "elementwise",
    "fusion",
    "gathers",
    "indexing",
    "linear",
    "moments",
    "movement",
    "norms",
    "recurrence",
    "reductions",
    "resample",
    "special",
]
