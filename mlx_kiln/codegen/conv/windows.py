"""Where a convolution's windows lie, for templates that keep several rows `i` to a thread."""

from __future__ import annotations

from collections.abc import Callable

from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.emit.snippet import Position, Snippet, size
from mlx_kiln.codegen.emit.writer import KernelWriter
from mlx_kiln.ir import Node

Loader = Callable[[Expressions, Node, Position], None]
"""Writes the load of an operand at a position."""


def into_registers(work: Expressions, operand: Node, at: Position) -> None:
    work.code.line(f"KILN_EACH(e, {at.lanes}) staged[e] = {work.value(operand, at)};")


def window_origin(writer: KernelWriter, conv: Node, lanes: int) -> Snippet:
    """Where the window of output `row` starts, worked out once, outside the main loop."""
    code = writer.expressions().code
    at = code.at_row(conv.shape, "row", "0", lanes)
    code.line(f"origin[i][0] = {at.coords[0]};")
    steps = zip(conv.attrs["strides"], conv.attrs["low"], strict=True)
    for axis, (stride, low) in enumerate(steps, 1):
        code.line(f"origin[i][{axis}] = {at.coords[axis]} * {stride} - {low};")
    return code


def window_gather(
    writer: KernelWriter, conv: Node, lanes: int, load: Loader, condition: str = "true"
) -> Snippet:
    """Stages channel `c` under the taps `tap0`, `tap1` and so on, unless that is padding."""
    work, x = writer.expressions(), conv.inputs[0]
    coords, tests = ["origin[i][0]"], [condition]
    for axis, gap in enumerate(conv.attrs["dilations"], 1):
        coords.append(work.code.let("int", f"origin[i][{axis}] + tap{axis - 1} * {gap}"))
        if conv.attrs["low"][axis - 1] or conv.attrs["high"][axis - 1]:
            tests.append(f"uint({coords[-1]}) < uint({size(x.shape[axis])})")
    with work.code.block(f"if ({' && '.join(tests)})"):
        load(work, x, work.code.at_coords(x.shape, [*coords, "c"], lanes))
    return work.code
