"""The kernel for a body with no anchor."""

from __future__ import annotations

import math
from collections.abc import Mapping

from mlx_kiln.codegen.writer import THREADS, KernelWriter, ceil_div
from mlx_kiln.ir import Graph, Node, Settings


def lower_elementwise(
    body: Graph, stored: Mapping[Node, Node], settings: Settings
) -> dict[Node | str, Node]:
    writer = KernelWriter(body, stored, settings)
    shape = body.outputs[0].shape or (1,)
    lanes = writer.lanes(body.outputs)
    work = writer.expressions()
    at = work.code.at_row(shape, "row", "column", lanes)
    for output in body.outputs:
        work.store(output, at)
    vectors = math.prod(shape) // lanes
    threadgroups = ceil_div(vectors, THREADS)
    return writer.launch(
        "elementwise",
        threadgroups,
        {"last_group": threadgroups - 1, "last_thread": (vectors - 1) % THREADS},
        columns=shape[-1] // lanes,
        lanes=lanes,
        work=work.code,
    )
