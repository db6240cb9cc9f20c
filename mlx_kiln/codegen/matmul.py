"""Matrix products, which always go to MLX."""

from __future__ import annotations

from mlx_kiln.codegen.variant import Stock, variant
from mlx_kiln.codegen.work import Unit, Work, traffic
from mlx_kiln.ir import DType, Node, Settings
from mlx_kiln.ir.table import multiplies


@variant
class StockMatmul(Stock):
    ops = ("matmul",)

    def call_work(self, call: Node, settings: Settings) -> list[Work]:
        if not call.dtype.is_float:  # the meaning stores every product
            scratch = (call.inputs[0].shape[-1] + 2) * call.size * DType.i64.itemsize
            return [Work(2 * scratch, multiplies(call), launches=3, scratch_bytes=scratch)]
        scratch = settings.threshold("memory.workspace_bytes") + call.type.nbytes * (
            len(call.inputs) > 2
        )
        return [
            Work(
                traffic(call),
                multiplies(call),
                Unit.STOCK_MATMUL,
                call.dtype,
                scratch_bytes=scratch,
            )
        ]
