"""A float16 convolution that adds its products in the order of PyTorch's CPU kernel."""

from __future__ import annotations

import math

from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.emit.snippet import at_coords, length
from mlx_kiln.codegen.kernels.conv.windows import into_registers
from mlx_kiln.codegen.kernels.exact.base import BLOCK_EXAMPLES, ExactVariant
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import variant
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

    def calls(self, step: BoundStep) -> list[Node]:
        conv = step.anchor
        draft = Draft(step)
        weight, groups = conv.inputs[1], conv.attrs["groups"]
        taps, channels, outputs = (
            math.prod(weight.shape[1:-1]),
            weight.shape[-1],
            weight.shape[0] // groups,
        )
        lanes = 4 if taps in _VECTOR_WINDOWS and draft.lanes(conv.inputs, 4) == 4 else 1
        columns = next((width for width in (16, 32) if outputs <= width), 64)
        rows, tiles = conv.size // conv.shape[-1], ceil_div(outputs, columns)
        blocks = ceil_div(rows, _TILE_ROWS)
        out_lanes = draft.lanes((conv, *step.body.outputs), math.gcd(_OWN, outputs))
        epilogue = draft.epilogue(conv, step.body.outputs, out_lanes)
        held = draft.launch(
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
            gather=_gather(draft, conv, lanes),
            weights=_weights(draft, weight, lanes),
            epilogue=epilogue,
        )
        return step.results(held)


def _taps(window: Shape) -> list[str]:
    """Spell where tap number `tap` lies along each axis."""
    return [f"tap / {math.prod(window[axis + 1 :])} % {n}" for axis, n in enumerate(window)]


def _gather(draft: Draft, conv: Node, lanes: int) -> str:
    x, weight = conv.inputs

    def write(work: Expressions) -> None:
        code, at = work.code, work.code.at_row(conv.shape, "row", "0", lanes)
        coords, tests = [at.coords[0]], ["true"]
        for axis, tap in enumerate(_taps(weight.shape[1:-1]), 1):
            stride, low, gap = (conv.attrs[x][axis - 1] for x in ("strides", "low", "dilations"))
            coords.append(code.let("int", f"{at.coords[axis]} * {stride} - {low} + {tap} * {gap}"))
            tests.append(f"uint({coords[-1]}) < uint({length(x.shape, axis)})")
        with code.block(f"if ({' && '.join(tests)})"):
            channel = f"group * {weight.shape[-1]} + c"
            into_registers(work, x, code.at_coords(x.shape, [*coords, channel], lanes))

    return draft.fragment(write, [x])


def _weights(draft: Draft, weight: Node, lanes: int) -> str:
    place = at_coords("o", *_taps(weight.shape[1:-1]), "c")
    return draft.fragment(
        lambda work: into_registers(work, weight, place(work.code, weight.shape, lanes)), [weight]
    )
