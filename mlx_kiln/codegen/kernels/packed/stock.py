"""The variants for weights in MLX's quantised layout, all of which go to MLX."""

from __future__ import annotations

import math

from mlx_kiln.codegen.variant import Bound, BoundStep, Stock, variant
from mlx_kiln.codegen.work import Unit, Work, filled, traffic
from mlx_kiln.ir import Builder, Graph, Node, traits
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.ops.packed import weight_size
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Settings

_TILE = 32
_APPLE_SHARE = 0.85
"""Of the rate of a dense product, since each tile expands its weights again. A guess."""
_NVIDIA_SHARE = 0.5
"""The same, against cuBLAS. A guess."""


def _expansion_scratch(size: int, bits: int, settings: Settings) -> int:
    """A CPU has no kernel to expand a weight. It takes more ops still if codes straddle bytes."""
    return (32 if 8 % bits else 10) * size * (settings.machine.name == "host")


def _metal_splits(product: Node) -> int:
    """At most how many partial results MLX stores, when it splits sums to occupy an Apple GPU."""
    rows, depth = math.prod(product.shape[:-1]), product.inputs[0].shape[-1]
    if not product.attrs["transpose"]:
        return (32 if depth > 8192 else 8) * (rows < 4 and depth >= 1024)
    tiles = max(1, ceil_div(rows, _TILE) * ceil_div(product.shape[-1], _TILE))
    splits: int = min(512 // tiles, depth // max(_TILE, product.attrs["group_size"]))
    return splits * (splits > 1 and rows >= 6)


@variant
class StockDequantise(Stock):
    ops, summary = ("dequantise",), "the weight stays packed, and MLX expands what is read"

    def call_work(self, call: Node, settings: Settings) -> list[Work]:
        scratch = traits(call).scratch(call)
        scratch += _expansion_scratch(call.size, call.attrs["bits"], settings)
        return [Work(traffic(call), is_stock=False, scratch_bytes=scratch)]


@variant
class PackedProduct(Stock):
    ops, summary = ("quantised_matmul",), "mx.quantized_matmul reads the weight packed"

    def call_work(self, call: Node, settings: Settings) -> list[Work]:
        machine, casts = settings.machine.name, traits(call).scratch(call)
        rate = _NVIDIA_SHARE if machine == "cuda" else _APPLE_SHARE
        partials = _metal_splits(call) * call.type.nbytes * (machine == "metal")
        # Room for a CUDA kernel to lay the scales and biases out in its own order.
        relaid = sum(x.type.wide_bytes for x in call.inputs[2:]) * (machine == "cuda")
        product = Work(
            traffic(call),
            multiplies(call),
            Unit.STOCK_MATMUL,
            call.dtype,
            rate * filled(call.shape[-1], _TILE),
            scratch_bytes=casts + partials + relaid,
        )
        return [product, Work(2 * casts, launches=2)] if casts else [product]


@variant
class ExpandedProduct(Stock):
    name, ops = "expanded", ("quantised_matmul",)
    summary = "with this many rows, it pays to expand the weight for a dense product"

    def bounds(self, node: Node, settings: Settings) -> list[Bound]:
        size = weight_size(node)
        needed = size * node.dtype.itemsize + _expansion_scratch(size, node.attrs["bits"], settings)
        return [Bound(needed, "bytes to expand", "<=", "packed.expanded_bytes")]

    def lower(self, step: BoundStep) -> list[Node]:
        build, product = Builder(), step.anchor
        x, *packed = product.inputs
        layout = {key: value for key, value in product.attrs.items() if key != "transpose"}
        weight = build.emit("dequantise", *packed, **layout, dtype=x.dtype)
        if product.attrs["transpose"]:
            weight = build.move_axis(weight, -1, -2)
        y = build.reshape(
            build.emit("matmul", build.with_rank(x, max(2, x.rank)), weight), product.shape
        )
        return inline(Graph(product.inputs, (y,)), step.node.inputs)
