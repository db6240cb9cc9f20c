"""Where a convolution's windows lie, as templates need to know it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.emit.snippet import Position, Size, Snippet, length
from mlx_kiln.ir import Node
from mlx_kiln.ir.ops.conv import is_one_tap

Loader = Callable[[Expressions, Node, Position], None]
"""Writes the load of an operand at a position."""


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution. The default stands for an axis that it lacks."""

    size: int = 1
    results: int = 1
    taps: int = 1
    low: int = 0


def axes_of(conv: Node) -> list[Axis]:
    """Return the depth, height and width, which templates call z, y and x."""
    x, weight = conv.inputs
    own = map(Axis, x.shape[1:-1], conv.shape[1:-1], weight.shape[1:-1], conv.attrs["low"])
    return [*[Axis()] * (5 - conv.rank), *own]


def axis_sizes(axes: Iterable[Axis]) -> dict[str, int]:
    """Return the arguments `size_z`, `results_z`, `low_z` and so on."""
    return {
        f"{field}_{name}": getattr(axis, field)
        for name, axis in zip("zyx", axes, strict=True)
        for field in ("size", "results", "low")
    }


def coords_of(x: Node, stem: str, channel: str = "column") -> list[str]:
    """Return a template's names for a position in an image: `image`, then `STEM_y` and so on."""
    return ["image", *(f"{stem}_{name}" for name in "zyx"[5 - x.rank :]), channel]


def into_registers(work: Expressions, operand: Node, at: Position) -> None:
    work.code.line(f"KILN_EACH(e, {at.lanes}) staged[e] = {work.value(operand, at)};")


def _reads_own_row(draft: Draft, conv: Node) -> bool:
    """Whether each row of a result needs only the same row of a buffer, and so no coordinates."""
    is_pointwise = conv.op == "conv" and is_one_tap(conv) and set(conv.attrs["strides"]) == {1}
    return is_pointwise and conv.inputs[0] in draft.stored


def window_origin(draft: Draft, conv: Node, lanes: int) -> str:
    """Declare statements that set `origin[i]` to where the window of a thread's `row` starts."""

    if _reads_own_row(draft, conv):
        return "origin[i][0] = int(row);"

    def write(work: Expressions) -> None:
        at = work.code.at_row(conv.shape, "row", "0", lanes)
        work.code.line(f"origin[i][0] = {at.coords[0]};")
        lows = conv.attrs.get("low", (0,) * (conv.rank - 2))
        for axis, (stride, low) in enumerate(zip(conv.attrs["strides"], lows, strict=True), 1):
            first = Size(low, f"low{axis}")  # which differs among a layer's strips
            work.code.line(f"origin[i][{axis}] = {at.coords[axis]} * {stride} - {first};")

    return draft.fragment(write)


def at_origin(draft: Draft, code: Snippet, conv: Node, channel: str, lanes: int) -> Position:
    """Return the position of a channel where window `i` starts."""
    shape = conv.inputs[0].shape
    if _reads_own_row(draft, conv):
        return code.at_row(shape, "kiln_index(origin[i][0])", channel, lanes)
    pixel = (f"origin[i][{axis}]" for axis in range(conv.rank - 1))
    return code.at_coords(shape, [*pixel, channel], lanes)


def window_taps(code: Snippet, conv: Node) -> list[str]:
    """Return the image and the position that lie under the taps `tap0`, `tap1` and so on."""
    gaps = enumerate(conv.attrs["dilations"], 1)
    along = (code.let("int", f"origin[i][{axis}] + tap{axis - 1} * {gap}") for axis, gap in gaps)
    return ["origin[i][0]", *along]


def window_gather(
    draft: Draft, conv: Node, lanes: int, load: Loader, condition: str = "true"
) -> str:
    """Declare statements that stage channel `c` under those taps, unless that is padding."""
    x = conv.inputs[0]

    def write(work: Expressions) -> None:
        if is_one_tap(conv):
            with work.code.block(f"if ({condition})"):
                load(work, x, at_origin(draft, work.code, conv, "c", lanes))
            return
        coords, tests = window_taps(work.code, conv), [condition]
        pads = list(map(max, conv.attrs["low"], conv.attrs["high"]))
        for axis, pad in enumerate(pads, 1):
            # An inner strip has no padding, and tests for it as its neighbours do.
            if pad or (any(pads) and conv.inputs[1].shape[axis] > 1):
                tests.append(f"uint({coords[axis]}) < uint({length(x.shape, axis)})")
        with work.code.block(f"if ({' && '.join(tests)})"):
            load(work, x, work.code.at_coords(x.shape, [*coords, "c"], lanes))

    return draft.fragment(write, [x])
