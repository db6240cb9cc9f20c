"""How a matrix tile reads each operand: by copies if it can, and else through registers."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.emit.index_maps import lane_limit
from mlx_kiln.codegen.emit.snippet import Position, Snippet
from mlx_kiln.codegen.emit.writer import KernelWriter
from mlx_kiln.codegen.kernels.conv.tiles import Tile, is_copied
from mlx_kiln.codegen.kernels.conv.windows import Loader, into_registers, is_one_tap, window_gather
from mlx_kiln.ir import Node
from mlx_kiln.ir.graph import ancestors


@dataclass(frozen=True)
class Staged:
    """Aims `source` at a thread's piece of an operand if it `is_copied`, or else fills `staged`."""

    code: Snippet
    parts: int
    """The vectors that make up a piece. With several, `code` reads the one numbered `part`."""
    is_copied: bool
    views: list[str]
    """The buffers that are copied from, and that may not be aligned."""


def staged_windows(conv: Node, tile: Tile, writer: KernelWriter) -> Staged:
    """Row `i` of the first operand."""
    x = conv.inputs[0]
    lanes, load = _reading(x, tile, writer)
    if load is not into_registers or not is_one_tap(conv) or conv.attrs["groups"] > 1:
        return _staged(window_gather(writer, conv, lanes, load, "live"), x, tile, writer)
    # With no branch around a prologue, the loads of all rows can be in flight together.
    work = writer.expressions()
    pixel = (f"origin[i][{axis}]" for axis in range(x.rank - 1))
    at = work.code.at_coords(x.shape, [*pixel, f"metal::min(k, {x.shape[-1] - lanes})"], lanes)
    work.code.line(f"KILN_EACH(e, {lanes}) staged[e] = live ? {work.value(x, at)} : 0.0f;")
    return _staged(work.code, x, tile, writer)


def staged_weights(weight: Node, tile: Tile, writer: KernelWriter) -> Staged:
    """Those of output `o`."""
    work, outputs = writer.expressions(), weight.shape[0]
    lanes, load = _reading(weight, tile, writer)
    coords = ("o", "k" if lanes == tile.lanes else "product")
    flat = Position((outputs, weight.size // outputs), coords, "kiln_index(o)", lanes)
    with work.code.block("if (live)"):
        is_stored = weight in writer.stored  # then its offset needs no coordinates
        load(work, weight, flat if is_stored else work.code.reshaped(flat, weight.shape))
    return _staged(work.code, weight, tile, writer)


def _reading(operand: Node, tile: Tile, writer: KernelWriter) -> tuple[int, Loader]:
    """The lanes of each load, and what writes it."""
    if is_copied(operand, tile, writer):
        return tile.lanes, Expressions.point
    lanes = math.gcd(tile.lanes, lane_limit(operand, writer.stored))
    return lanes, into_registers if lanes == tile.lanes else _into_part


def _into_part(work: Expressions, operand: Node, at: Position) -> None:
    lane = work.value(operand, at)
    work.code.line(f"KILN_EACH(e, {at.lanes}) staged[part * {at.lanes} + e] = {lane};")


def _staged(code: Snippet, operand: Node, tile: Tile, writer: KernelWriter) -> Staged:
    copies = is_copied(operand, tile, writer)
    leaves = (x for x in ancestors([operand]) if x in writer.stored and x.dtype.is_float)
    views = [writer.input(writer.stored[x]) for x in leaves if copies and not writer.is_aligned(x)]
    return Staged(code, tile.lanes // _reading(operand, tile, writer)[0], copies, views)
