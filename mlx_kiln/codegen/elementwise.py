"""The kernel for a body with no anchor."""

from __future__ import annotations

import math
from collections.abc import Mapping

from mlx_kiln.codegen.writer import KernelWriter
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
    return writer.launch_each(
        "elementwise", vectors, {}, columns=shape[-1] // lanes, lanes=lanes, work=work.code
    )
