"""The variants for weights in MLX's quantised layout, all of which go to MLX."""

from __future__ import annotations

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Stock, variant
from mlx_kiln.codegen.work import Unit, Work, filled, traffic
from mlx_kiln.ir import Builder, Graph, Node, traits
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.ops.packed import weight_size
from mlx_kiln.ir.table import multiplies

_TILE = 32


@variant
class StockDequantise(Stock):
    ops, summary = ("dequantise",), "the weight stays packed, and MLX expands what is read"

    def call_work(self, call: Node, device: Device) -> list[Work]:
        scratch = traits(call).scratch(call)
        scratch += device.expansion_scratch(call.size, call.attrs["bits"])
        return [Work(traffic(call), is_stock=False, scratch_bytes=scratch)]


@variant
class PackedProduct(Stock):
    ops, summary = ("quantised_matmul",), "mx.quantized_matmul reads the weight packed"

    def call_work(self, call: Node, device: Device) -> list[Work]:
        casts, share = traits(call).scratch(call), filled(call.shape[-1], _TILE)
        sums = (traffic(call), multiplies(call), Unit.STOCK_MATMUL, call.dtype, share)
        product = device.packed_product_work(call, Work(*sums, scratch_bytes=casts))
        return [product, Work(2 * casts, launches=2)] if casts else [product]


@variant
class ExpandedProduct(Stock):
    name, ops = "expanded", ("quantised_matmul",)
    summary = "with this many rows, it pays to expand the weight for a dense product"

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        size = weight_size(node)
        needed = size * node.dtype.itemsize + device.expansion_scratch(size, node.attrs["bits"])
        return [Bound(needed, "bytes to expand", "<=", "packed.expanded_bytes")]

    def calls(self, step: BoundStep) -> list[Node]:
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
