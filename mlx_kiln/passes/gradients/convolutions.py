"""Rules for the convolutions of a backward pass, and for weights that are not constants."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from mlx_kiln.ir import Array, DType, Graph, Node, traits
from mlx_kiln.ir.ops.conv import is_dense
from mlx_kiln.ir.ops.movement import regroupings
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.passes.matching.patterns import Op, Value
from mlx_kiln.passes.matching.rewriter import Context, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.simplify import TIDYING


def _is_block_sum(node: Node) -> bool:
    """Whether it sums blocks that do not overlap, as the gradient of a nearest upsample does."""
    if node.op != "pool" or node.attrs["how"] != "sum" or max(node.attrs["dilations"]) > 1:
        return False
    return bool(node.attrs["window"] == node.attrs["strides"])


@rule(Op("reduce", Op("reshape", Op(("conv", "pool"), name="image"), name="split")))
def sum_as_pool(build: Rewriter, node: Node, split: Node, image: Node) -> Node | None:
    """Make a pool of a sum over the inner part of each axis: MLX's gradient of an upsample."""
    if node.attrs["how"] != "sum" or not node.size or image.rank < 3 or node.size == image.size:
        return None
    window = [1] * image.rank
    for source, result in regroupings(image.shape, split.shape):
        kept = [axis for axis in result if axis not in node.attrs["axes"]]
        if kept != result and (len(source) > 1 or not kept or kept != result[: len(kept)]):
            return None
        window[source[0]] = math.prod(split.shape[axis] for axis in result[len(kept) :])
    if window[0] > 1 or window[-1] > 1:
        return None
    block = tuple(window[1:-1])
    if _is_block_sum(image):
        block = tuple(map(math.prod, zip(block, image.attrs["window"], strict=True)))
        image = image.inputs[0]
    ones = (1,) * len(block)
    pooled = build.emit("pool", image, how="sum", window=block, strides=block, dilations=ones)
    return build.reshape(pooled, node.shape)


@rule(Op("pool", Op("conv", name="conv")))
def pool_into_convolution(build: Rewriter, node: Node, conv: Node) -> Node | None:
    """Sum the blocks in the weights, and convolve each block's pixels as one pixel's channels.

    That is the transpose of folding an upsample by phases, and saves as many multiplies.
    """
    (x, weight), block = conv.inputs, node.attrs["window"]
    is_plain = _is_block_sum(node) and is_dense(conv)
    if not is_plain or build.is_shared(conv) or build.settings.is_exact:
        return None
    shares = list(map(_block_shares, weight.shape[1:-1], block))
    taps = [len(each) // side for each, side in zip(shares, block, strict=True)]
    counts = [n + reach - 1 for n, reach in zip(node.shape[1:-1], taps, strict=True)]
    along = zip(counts, block, x.shape[1:-1], conv.attrs["low"], strict=True)
    high = [count * side - size - low for count, side, size, low in along]
    if math.prod(taps) >= math.prod(weight.shape[1:-1]) or min(high) < 0:
        return None
    build.absorb(conv)
    flat = (weight.shape[0], math.prod(weight.shape[1:-1]), weight.shape[-1])
    by_tap = build.reshape(build.cast(weight, DType.f32), flat)
    merged = build.emit("matmul", build.constant(reduce(np.kron, shares), DType.f32), by_tap)
    merged = build.cast(build.blocks_as_channels(merged, taps, block), weight.dtype)
    padded = build.pad(x, (0, *conv.attrs["low"], 0), (0, *high, 0))
    none = (0,) * len(block)
    blocks = build.blocks_as_channels(padded, counts, block)
    return build.rebuild(conv, [blocks, merged], low=none, high=none)


def _block_shares(taps: int, side: int) -> Array:
    """[merged tap, tap]: one where some output of a block reads that pixel through that tap."""
    lags = np.arange(ceil_div(taps + side - 1, side) * side)[:, None] - np.arange(taps)
    shares: Array = (lags >= 0) & (lags < side)
    return shares


@rule(Op("conv", Value("x"), Value("weight")))
def store_weight(build: Rewriter, node: Node, x: Node, weight: Node) -> Node | None:
    """Store a weight in training, so that it is rearranged once a call and not by each tile."""
    if weight.op in ("constant", "stored") or traits(weight).expands or weight.rank < 3:
        return None
    return build.rebuild(node, [x, build.emit("stored", weight)]) if weight.size else None


def prepare_convolutions(graph: Graph, context: Context) -> Graph:
    if any(x.op == "reduce" and x.attrs["how"] == "sum" for x in graph.nodes):
        graph = rewriting(*TIDYING, sum_as_pool)(graph, context)
    if any(map(_is_block_sum, graph.nodes)):
        graph = rewriting(*TIDYING, pool_into_convolution)(graph, context)
    if any(x.op == "weight_gradient" for x in graph.nodes):
        graph = rewriting(store_weight)(graph, context)
    return graph
