"""How a matrix tile reads each operand: by copies if it can, and else through registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_kiln.codegen.devices.tiles import Tile
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.emit.index_maps import INDEX_MAPS, lane_limit
from mlx_kiln.codegen.emit.snippet import Position
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.codegen.kernels.conv.windows import Loader, at_origin, into_registers, window_gather
from mlx_kiln.ir import Kind, Node, kind_of
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.conv import is_one_tap
from mlx_kiln.ir.ops.movement import fill_of


class Staging:
    """How a tile reads one operand. No vector lies across two runs of `group_channels`."""

    def __init__(self, operand: Node, tile: Tile, draft: Draft, group_channels: int = 0) -> None:
        self._operand, self._tile, self._draft = operand, tile, draft
        self._computed = list(ancestors([operand], draft.stored))
        self._neighbours = math.gcd(lane_limit([operand], draft.stored), group_channels)
        self._leaves = [x for x in ancestors([operand]) if x in draft.stored]
        self._is_copied = tile.can_copy and self._is_copyable()
        self.lanes = math.gcd(tile.lanes, self._neighbours)
        self._load: Loader = into_registers if self.lanes == tile.lanes else _into_part
        if self._is_copied:
            self._load = Expressions.point

    def _is_copyable(self) -> bool:
        """Whether whole copies and zeros can stage the operand, with no arithmetic."""
        maps = self._computed
        return (
            all(x.op in INDEX_MAPS and x.op != "broadcast" and not fill_of(x) for x in maps)
            and all(x.size >= MIN_ELEMENTS for x in self._leaves)
            and self._neighbours % self._tile.lanes == 0
        )

    def instructions(self) -> float:
        """Estimate those for each element: the prologue's, and a gather's by short vectors."""
        prologue = sum(kind_of(node) is Kind.ELEMENTWISE for node in self._computed)
        gathering = self._tile.can_copy * _through_registers(self.lanes)
        return 0 if self._is_copied else 2 * prologue + gathering

    def windows(self, conv: Node) -> Staged:
        """Declare the reads of row `i` of a convolution's first operand."""
        x, lanes = self._operand, self.lanes
        if self._load is not into_registers or not is_one_tap(conv) or conv.attrs["groups"] > 1:
            return self._staged(window_gather(self._draft, conv, lanes, self._load, "live"))

        def write(work: Expressions) -> None:
            # With no branch around a prologue, the loads of all rows can be in flight together.
            channel = f"metal::min(k, {work.code.pitch(x.shape)} - {lanes})"
            lane = work.value(x, at_origin(self._draft, work.code, conv, channel, lanes))
            work.code.line(f"KILN_EACH(e, {lanes}) staged[e] = live ? {lane} : 0.0f;")

        return self._staged(self._draft.fragment(write, [x]))

    def weights(self) -> Staged:
        """Declare the reads of the weights of output `o`."""
        weight, lanes = self._operand, self.lanes

        def write(work: Expressions) -> None:
            coords = ("o", "k" if lanes == self._tile.lanes else "product")
            shape = (weight.shape[0], weight.size // weight.shape[0])
            at = Position(shape, coords, "kiln_index(o)", lanes, work.code.pitch(shape))
            with work.code.block("if (live)"):
                is_stored = weight in self._draft.stored  # then its offset needs no coordinates
                self._load(work, weight, at if is_stored else work.code.reshaped(at, weight.shape))

        return self._staged(self._draft.fragment(write, [weight]))

    def rows(self) -> Staged:
        """Declare the reads of channel `o` in the operand's `row`."""

        def write(work: Expressions) -> None:
            with work.code.block("if (live)"):
                at = work.code.at_row(self._operand.shape, "row", "o", self.lanes)
                self._load(work, self._operand, at)

        return self._staged(self._draft.fragment(write, [self._operand]))

    def at(self, coords: Sequence[str]) -> Staged:
        """Declare the reads of the piece that starts at these coordinates."""
        x, lanes, (*pixel, channel) = self._operand, self.lanes, coords
        first = channel if lanes == self._tile.lanes else f"({channel} + part * {lanes})"

        def write(work: Expressions) -> None:
            with work.code.block("if (live)"):
                self._load(work, x, work.code.at_coords(x.shape, [*pixel, first], lanes))

        return self._staged(self._draft.fragment(write, [x]))

    def _staged(self, code: str) -> Staged:
        draft, floats = self._draft, [x for x in self._leaves if x.dtype.is_float]
        views = [draft.input(x) for x in floats if self._is_copied and not draft.is_aligned(x)]
        return Staged(code, self._tile.lanes // self.lanes, self._is_copied, views)


@dataclass(frozen=True)
class Staged:
    """Aims `source` at a thread's piece of an operand if it `is_copied`, or else fills `staged`."""

    code: str
    parts: int
    """The vectors that make up a piece. With several, `code` reads the one numbered `part`."""
    is_copied: bool
    views: list[str]
    """The buffers that are copied from, and that may not be aligned."""


def least_instructions(conv: Node, tile: Tile) -> float:
    """Estimate those for each element of a stored operand, on a tile that `can_copy`."""
    lanes = math.gcd(tile.lanes, conv.inputs[0].shape[-1])
    return _through_registers(lanes) if lanes < tile.lanes else 0


def _through_registers(lanes: int) -> float:
    return 2 + 16 / lanes


def _into_part(work: Expressions, operand: Node, at: Position) -> None:
    lane = work.value(operand, at)
    work.code.line(f"KILN_EACH(e, {at.lanes}) staged[part * {at.lanes} + e] = {lane};")
