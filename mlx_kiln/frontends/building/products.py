"""Matrix products."""

from __future__ import annotations

from mlx_kiln.frontends.building.basics import squeeze, unsqueeze
from mlx_kiln.ir import Builder, Node


def product_of(b: Builder, op: str, x: Node, y: Node) -> Node:
    """A matrix product in which, as in NumPy, either side may be a vector."""
    left = unsqueeze(b, x, 0) if x.rank == 1 else x
    right = unsqueeze(b, y, 1) if y.rank == 1 else y
    product = b.emit(op, left, right)
    added = [product.rank - 2] * (x.rank == 1) + [product.rank - 1] * (y.rank == 1)
    return squeeze(b, product, added)
