"""Which keys a query of causal or sliding-window attention sees."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from mlx_kiln.ir.graph import Node


class Band(NamedTuple):
    """As in MLX, the last query stands at the last key. No query is without a key."""

    queries: int
    keys: int
    causal: bool = False
    """Whether the keys after a query's own are hidden."""
    window: int = 0
    """Unless it is 0, keys this far from a query's own are hidden, and those beyond."""

    @staticmethod
    def of(attention: Node) -> Band:
        (q, k), attrs = attention.inputs[:2], attention.attrs
        return Band(q.shape[1], k.shape[1], attrs.get("causal", False), attrs.get("window", 0))

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes of the op. It has none that would hide no key."""
        causal = {"causal": True} if self.causal and self.queries > 1 else {}
        return causal | ({"window": self.window} if 0 < self.window < self.keys else {})

    @property
    def scores(self) -> int:
        """How many pairs of a query and a key are seen."""
        if not self.attrs:
            return self.queries * self.keys
        first, end = self.reach(np.arange(self.queries))
        return int((end - first).sum())

    def reach(self, queries: npt.NDArray[np.int_]) -> tuple[npt.NDArray[np.int_], ...]:
        """Return the first key that each of these queries sees, and the one after its last."""
        own, window = queries + self.keys - self.queries, self.window or self.keys + self.queries
        ends = own - window + 1, own + (1 if self.causal else window)
        return tuple(np.clip(x, 0, self.keys) for x in ends)

    def seen(self, queries: slice = slice(None)) -> npt.NDArray[np.bool_]:
        """Return whether each of these queries sees each key."""
        first, end = self.reach(np.arange(self.queries)[queries, None])
        keys = np.arange(self.keys)
        return (first <= keys) & (keys < end)
