"""The gather-reduce kernel: each thread pools some channels of one row, and keeps no temporary."""

from __future__ import annotations

from mlx_kiln.codegen.emit.writer import KernelWriter
from mlx_kiln.codegen.kernels.sparse.cells import SortedKeys
from mlx_kiln.codegen.variant import BoundStep, Variant, variant
from mlx_kiln.ir import Node
from mlx_kiln.settings import Fusions


@variant
class GatherReduce(Variant):
    name, ops = "gather_reduce", ("pool_rows", "pool_runs")
    summary = "rows are pooled as they are read, so none is stored"
    fuses = Fusions.GATHER | Fusions.EPILOGUE
    examples = SortedKeys.examples

    def lower(self, step: BoundStep) -> list[Node]:
        pool = step.anchor
        writer = KernelWriter(step)
        x, table, last = pool.inputs
        by_runs = pool.op == "pool_runs"
        lanes = writer.lanes((x, *step.body.outputs))

        read = writer.expressions()
        read.define("x", x, read.code.at_row(x.shape, "source", "column", lanes))
        if not by_runs:
            entry = read.code.at_coords(table.shape, ("int(row)", "tap"), 1)
            read.define("weight", last, read.code.broadcast_from(entry, last.shape))

        epilogue = writer.epilogue(pool, step.body.outputs, lanes)

        held = writer.launch_each(
            "pool_rows",
            pool.size // lanes,
            {},
            columns=pool.shape[1] // lanes,
            lanes=lanes,
            how=pool.attrs["how"],
            table=read.buffer(table),
            taps=None if by_runs else table.shape[1],
            bounds=by_runs and read.buffer(last),
            read=read.code,
            epilogue=epilogue,
        )
        return step.results(held)
