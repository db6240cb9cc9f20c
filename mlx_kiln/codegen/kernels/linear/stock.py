"""Matrix products on MLX's own kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Stock, variant
from mlx_kiln.codegen.work import Unit, Work, filled, traffic
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.table import multiplies

_TILE, _TILE_DEPTH = 32, 16


def suits_tensor_tile(product: Node, device: Device) -> bool:
    """Whether it is a linear layer that our tensor-core tile could run too."""
    weight = product.inputs[1]
    return weight.is_constant and weight.rank == 2 and device.suits_tensor_tile(product)


@variant
class StockMatmul(Stock):
    ops = ("matmul",)

    def calls(self, step: BoundStep) -> Sequence[Node]:
        if not suits_tensor_tile(step.node, step.device):
            return super().calls(step)
        # A view of the weight as the tile stores it, so that plans which choose apart share it.
        x, weight, *bias = step.node.inputs
        stored = Builder().transpose(weight, (1, 0))
        view = Node("transpose", (stored,), {"perm": (1, 0)}, weight.types)
        return [replace(step.node, inputs=(x, view, *bias))]

    def call_work(self, call: Node, device: Device) -> list[Work]:
        if not call.dtype.is_float:  # the meaning stores every product
            scratch = (call.inputs[0].shape[-1] + 2) * call.size * DType.i64.itemsize
            return [Work(2 * scratch, multiplies(call), launches=3, scratch_bytes=scratch)]
        x, moved = call.inputs[0], traffic(call)
        if x.op == "stack_rows":  # whose rows share memory
            moved -= x.type.nbytes - x.inputs[0].type.nbytes
        share = filled(call.shape[-1], _TILE) * filled(x.shape[-1], _TILE_DEPTH)
        sums = (moved, multiplies(call), Unit.STOCK_MATMUL, call.dtype, share)
        plain = Work(*sums, scratch_bytes=device.threshold("memory.workspace_bytes"))
        return [device.product_work(call, plain)]
