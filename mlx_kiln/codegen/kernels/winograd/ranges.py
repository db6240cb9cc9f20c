"""The scales that keep float16 scratch in range, whatever the values and the weights.

Each tile's inputs are divided by a power of two above their largest, its *range*, and each output
channel's weights by their sum. Then no point and no product can pass float16's largest value, and
what a tile loses at the small end depends on that tile alone.
"""

from __future__ import annotations

from dataclasses import dataclass

WEIGHT_SUM = 16
"""Of one output channel's absolute weights at a point, once scaled."""


@dataclass(frozen=True)
class Ranges:
    """How a tile's range follows from its largest value. The first three are exponents of two."""

    grain: int
    """Unusual ranges are multiples of this, so that a volume's planes mostly agree on one."""
    usual: int = 9
    """The range that is tried first. A tile that it does not suit is transformed again."""
    span: int = 16
    """The usual range suits a largest value that is up to this far below it."""
    headroom: int = 128
    """The range, once scaled. Each transformed axis can make a value 5.43 times as large."""


PLANAR, SUMMED_PLANES = Ranges(grain=1), Ranges(grain=8)
CUBIC = Ranges(grain=1, usual=8, span=13, headroom=16)
