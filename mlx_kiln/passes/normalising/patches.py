"""Turns a patch embedding into one matrix product."""

from __future__ import annotations

from mlx_kiln.ir import Node
from mlx_kiln.passes.matching.patterns import Op, Value
from mlx_kiln.passes.matching.rewriter import Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.simplify import TIDYING

_FEW_CHANNELS = 8
"""With more, a convolution's own gather reads whole vectors, and copying patches gains nothing."""


@rule(Op("conv", Value("x"), Value("weight")))
def patches_as_product(build: Rewriter, node: Node, x: Node, weight: Node) -> Node | None:
    window, attrs = weight.shape[1:-1], node.attrs
    tiles = window == attrs["strides"] and not any((*attrs["low"], *attrs["high"]))
    plain = attrs["groups"] == 1 and set(attrs["dilations"]) == {1} and x.dtype is node.dtype
    if not (tiles and plain and node.size and max(window) > 1 and x.shape[-1] < _FEW_CHANNELS):
        return None
    image, counts = build.channels_first(x), node.shape[1:-1]
    split = list(image.shape[:2])
    for axis, (count, taps) in enumerate(zip(counts, window, strict=True), 2):
        image = build.slice(image, axis, 0, count * taps)
        split += [count, taps]
    order = (0, *range(2, len(split), 2), *range(1, len(split), 2))
    depth = weight.size // weight.shape[0]
    patches = build.transpose(build.reshape(image, split), order)
    matrix = build.reshape(build.channels_first(weight), (weight.shape[0], depth))
    patches = build.reshape(patches, (*node.shape[:-1], depth))
    return build.emit("matmul", patches, build.transpose(matrix, (1, 0)))


patches = rewriting(*TIDYING, patches_as_product)
