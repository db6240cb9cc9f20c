"""How a convolution is cut into Winograd's tiles.

Each of the last two spatial axes takes six inputs to six points, which give 7 - taps results. A
volume's depth takes six or four, or is not transformed: then the product sums its taps.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.kernels.conv.windows import Axis, axes_of
from mlx_kiln.ir import DType, Node
from mlx_kiln.ir.types import ceil_div

POINTS, FEW_POINTS = 6, 4
FINITE_POINTS = {POINTS: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2), FEW_POINTS: (0, 1, -1)}
"""The last is infinity. The six have a quarter of the error of the textbook's 0, ±1 and ±2."""


@dataclass(frozen=True)
class TiledAxis(Axis):
    points: int = 1
    """One, along an axis that is not transformed."""

    @property
    def tile(self) -> int:
        """The results that one tile has along it."""
        return self.points - self.taps + 1 if self.points > 1 else 1

    @property
    def tiles(self) -> int:
        return ceil_div(self.results, self.tile)

    @property
    def summed_taps(self) -> int:
        """The taps that are left for the product to add up."""
        return self.taps if self.points == 1 else 1


def planar_points(conv: Node, device: Device) -> int:
    """Return the points along the height and the width. An upsampler's phases may take fewer."""
    x, weight = conv.inputs
    is_phases = x.dtype is DType.f16 and weight.shape[1:-1] == (2, 2)
    return (
        FEW_POINTS
        if is_phases and device.threshold("conv.float16_phase_points") < POINTS
        else POINTS
    )


def tiled_axes(conv: Node, depth_points: int = 1, points: int = POINTS) -> list[TiledAxis]:
    """Return the depth, the height and the width."""
    axes = axes_of(conv)
    counts = (depth_points, *(points if x.taps > 1 else 1 for x in axes[1:]))
    return [
        TiledAxis(x.size, x.results, x.taps, x.low, count)
        for x, count in zip(axes, counts, strict=True)
    ]
