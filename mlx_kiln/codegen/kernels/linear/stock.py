"""Matrix products on MLX's own kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from mlx_kiln.codegen.kernels.conv.tiles import suits_tensor_cores
from mlx_kiln.codegen.variant import BoundStep, Stock, variant
from mlx_kiln.codegen.work import Unit, Work, filled, traffic
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.table import multiplies
from mlx_kiln.settings import Settings

_TILE, _TILE_DEPTH = 32, 16
_CUBLAS_BYTES, _UNALIGNED_SHARE = 16, 0.1
"""Rows that are no multiple of this get cuBLAS's older kernels, measured at about this share."""


def is_hopper_linear(product: Node, settings: Settings) -> bool:
    """Whether it is a linear layer that our tensor-core tile could run too."""
    weight = product.inputs[1]
    return weight.is_constant and weight.rank == 2 and suits_tensor_cores(product, settings)


@variant
class StockMatmul(Stock):
    ops = ("matmul",)

    def lower(self, step: BoundStep) -> Sequence[Node]:
        if not is_hopper_linear(step.node, step.settings):
            return super().lower(step)
        # A view of the weight as the tile stores it, so that plans which choose apart share it.
        x, weight, *bias = step.node.inputs
        stored = Builder().transpose(weight, (1, 0))
        view = Node("transpose", (stored,), {"perm": (1, 0)}, weight.types)
        return [replace(step.node, inputs=(x, view, *bias))]

    def call_work(self, call: Node, settings: Settings) -> list[Work]:
        if not call.dtype.is_float:  # the meaning stores every product
            scratch = (call.inputs[0].shape[-1] + 2) * call.size * DType.i64.itemsize
            return [Work(2 * scratch, multiplies(call), launches=3, scratch_bytes=scratch)]
        x = call.inputs[0]
        stores_sums = len(call.inputs) > 2 and settings.machine.name != "cuda"  # before the bias
        scratch = settings.threshold("memory.workspace_bytes") + stores_sums * call.type.nbytes
        moved = traffic(call)
        if x.op == "stack_rows":  # whose rows share memory, and which only a CPU copies
            moved -= x.type.nbytes - x.inputs[0].type.nbytes
            scratch += x.type.nbytes * (settings.machine.name == "host" and x.attrs["window"] > 1)
        share = filled(call.shape[-1], _TILE) * filled(x.shape[-1], _TILE_DEPTH)
        row_bytes = math.gcd(call.shape[-1], x.shape[-1]) * call.dtype.itemsize
        if settings.machine.name == "cuda" and call.dtype.is_half and row_bytes % _CUBLAS_BYTES:
            share *= _UNALIGNED_SHARE
        # Only cuBLAS is given several ways, and a launch first writes its table of addresses.
        launches = 2 if x.op == "stack_rows" and x.attrs["ways"] > 1 else 1
        work = Work(moved, multiplies(call), Unit.STOCK_MATMUL, call.dtype, share)
        return [replace(work, launches=launches, scratch_bytes=scratch)]
