"""The gather-reduce kernel: each thread pools some channels of one row, and keeps no temporary."""

from __future__ import annotations

from collections.abc import Mapping

from mlx_kiln.codegen.writer import KernelWriter
from mlx_kiln.ir import Graph, Node, Settings


def lower_row_pool(
    body: Graph, pool: Node, stored: Mapping[Node, Node], settings: Settings
) -> dict[Node | str, Node]:
    writer = KernelWriter(body, stored, settings)
    x, table, last = pool.inputs
    by_runs = pool.op == "pool_runs"
    lanes = writer.lanes((x, *body.outputs))

    read = writer.expressions()
    read.define("x", x, read.code.at_row(x.shape, "source", "column", lanes))
    if not by_runs:
        entry = read.code.at_coords(table.shape, ("int(row)", "tap"), 1)
        read.define("weight", last, read.code.broadcast_from(entry, last.shape))

    epilogue = writer.epilogue(pool, body.outputs, lanes)

    return writer.launch_each(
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
