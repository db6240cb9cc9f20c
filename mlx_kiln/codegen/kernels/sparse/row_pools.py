"""The gather-reduce kernel: each thread pools some channels of one row, and keeps no temporary."""

from __future__ import annotations

from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.kernels.sparse.cells import SortedKeys
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Variant, variant
from mlx_kiln.ir import Node
from mlx_kiln.settings import Fusions


@variant
class GatherReduce(Variant):
    name, ops = "gather_reduce", ("pool_rows", "pool_runs")
    summary = "rows are pooled as they are read, so none is stored"
    fuses = Fusions.GATHER | Fusions.EPILOGUE
    examples = SortedKeys.examples

    def calls(self, step: BoundStep) -> list[Node]:
        pool = step.anchor
        draft = Draft(step)
        x, table, last = pool.inputs
        by_runs = pool.op == "pool_runs"
        lanes = draft.lanes((x, *step.body.outputs))

        def read(work: Expressions) -> None:
            work.define("x", x, work.code.at_row(x.shape, "source", "column", lanes))
            if not by_runs:
                entry = work.code.at_coords(table.shape, ("int(row)", "tap"), 1)
                work.define("weight", last, work.code.broadcast_from(entry, last.shape))

        epilogue = draft.epilogue(pool, step.body.outputs, lanes)

        held = draft.launch_each(
            "pool_rows",
            pool.size // lanes,
            {},
            columns=pool.shape[1] // lanes,
            lanes=lanes,
            how=pool.attrs["how"],
            table=draft.input(table),
            taps=None if by_runs else table.shape[1],
            bounds=by_runs and draft.input(last),
            read=draft.fragment(read, [x] if by_runs else [x, last]),
            epilogue=epilogue,
        )
        return step.results(held)
