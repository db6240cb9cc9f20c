"""How a convolution is cut into Winograd's tiles.

Each of the last two spatial axes takes six inputs to six points, which give 7 - taps results. A
third axis is not transformed, since that doubles the error in half: the product sums its taps.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mlx_kiln.codegen.kernels.conv.windows import Axis, axes_of
from mlx_kiln.ir import Node
from mlx_kiln.ir.types import ceil_div

FINITE_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
"""The sixth is infinity. These have a quarter of the error of the textbook's 0, 1, -1, 2 and -2."""
POINTS = len(FINITE_POINTS) + 1


@dataclass(frozen=True)
class TiledAxis(Axis):
    @property
    def points(self) -> int:
        return POINTS if self.taps > 1 else 1

    @property
    def tile(self) -> int:
        """The results that one tile has along it."""
        return self.points - self.taps + 1

    @property
    def tiles(self) -> int:
        return ceil_div(self.results, self.tile)


def tiled_axes(conv: Node) -> list[TiledAxis]:
    return [TiledAxis(x.size, x.results, x.taps, x.low) for x in axes_of(conv)]
