"""SiLU for the bit-exact mode. A GPU's `exp` is a few ulp out, so every result is tabulated."""

from __future__ import annotations

from functools import cache

import numpy as np

from mlx_kiln.ir import Constant, Node
from mlx_kiln.ir.graph import constant_node


@cache
def silu_table() -> Node:
    """Return the table of SiLU's results, indexed by the bits of a float16."""
    with np.errstate(all="ignore"):
        x = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
        decay = np.exp(-x.astype(np.float64)).astype(np.float32)
        return constant_node(Constant.of((x / (1 + decay)).astype(np.float16), "silu"))
