"""A float16 convolution that adds its products in the order of PyTorch's CPU kernel."""

from __future__ import annotations

import math

from mlx_kiln.codegen.emit.snippet import Snippet, size
from mlx_kiln.codegen.emit.writer import KernelWriter
from mlx_kiln.codegen.kernels.conv.windows import into_registers
from mlx_kiln.codegen.kernels.exact.base import BLOCK_EXAMPLES, ExactVariant
from mlx_kiln.codegen.variant import BoundStep, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Node, Shape
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div

_TILE_ROWS = 64
_OWN = 4
"""A thread's results are this many rows of this many columns."""
_SCALAR_DEPTH = 32
_VECTOR_WINDOWS = range(8, 28)
"""The taps of a window that is staged whole, for four channels at once, in under 32 KB."""


@variant
class OrderedConv(ExactVariant):
    name, ops, summary = "torch_order", ("conv",), "four partial sums, in PyTorch's order"
    examples = BLOCK_EXAMPLES

    def lower(self, step: BoundStep) -> list[Node]:
        conv = step.anchor
        writer = KernelWriter(step)
        weight, groups = conv.inputs[1], conv.attrs["groups"]
        taps, channels, outputs = (
            math.prod(weight.shape[1:-1]),
            weight.shape[-1],
            weight.shape[0] // groups,
        )
        lanes = 4 if taps in _VECTOR_WINDOWS and writer.lanes(conv.inputs, 4) == 4 else 1
        columns = next((width for width in (16, 32) if outputs <= width), 64)
        rows, tiles = conv.size // conv.shape[-1], ceil_div(outputs, columns)
        blocks = ceil_div(rows, _TILE_ROWS)
        out_lanes = writer.lanes((conv, *step.body.outputs), math.gcd(_OWN, outputs))
        epilogue = writer.epilogue(conv, step.body.outputs, out_lanes)
        held = writer.launch(
            "exact_conv",
            blocks * groups * tiles,
            {"last_block": blocks - 1, "last_rows": (rows - 1) % _TILE_ROWS + 1},
            threads=_TILE_ROWS * columns // _OWN**2,
            arithmetic=Work(0, multiplies(conv)),
            own=_OWN,
            tile_rows=_TILE_ROWS,
            columns=columns,
            tiles=tiles,
            groups=groups,
            outputs=outputs,
            taps=taps,
            products=taps * channels,
            depth=lanes * taps if lanes > 1 else _SCALAR_DEPTH,
            lanes=lanes,
            out_lanes=out_lanes,
            gather=_gather(writer, conv, lanes),
            weights=_weights(writer, weight, lanes),
            epilogue=epilogue,
        )
        return step.results(held)


def _taps(window: Shape) -> list[str]:
    """Along each axis, for tap number `tap`."""
    return [f"tap / {math.prod(window[axis + 1 :])} % {n}" for axis, n in enumerate(window)]


def _gather(writer: KernelWriter, conv: Node, lanes: int) -> Snippet:
    work, (x, weight) = writer.expressions(), conv.inputs
    at = work.code.at_row(conv.shape, "row", "0", lanes)
    coords, tests = [at.coords[0]], ["true"]
    for axis, tap in enumerate(_taps(weight.shape[1:-1]), 1):
        stride, low, gap = (conv.attrs[key][axis - 1] for key in ("strides", "low", "dilations"))
        coords.append(work.code.let("int", f"{at.coords[axis]} * {stride} - {low} + {tap} * {gap}"))
        tests.append(f"uint({coords[-1]}) < uint({size(x.shape[axis])})")
    with work.code.block(f"if ({' && '.join(tests)})"):
        source = work.code.at_coords(x.shape, [*coords, f"group * {weight.shape[-1]} + c"], lanes)
        into_registers(work, x, source)
    return work.code


def _weights(writer: KernelWriter, weight: Node, lanes: int) -> Snippet:
    work = writer.expressions()
    at = work.code.at_coords(weight.shape, ["o", *_taps(weight.shape[1:-1]), "c"], lanes)
    into_registers(work, weight, at)
    return work.code
