"""A run of Metal statements that is being written, and the positions that it works at."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from mlx_kiln.ir import Shape
from mlx_kiln.ir.ops.movement import regroupings

SIZE_MARK = re.compile(r"\$(\d+)\$")
_WORD = re.compile(r"\w+")


def size(value: int) -> str:
    """Mark a size that the kernel takes as an argument, so that it serves other sizes too."""
    return f"${value}$"


@dataclass(frozen=True)
class Position:
    """`lanes` neighbouring elements along the last axis of a tensor, as Metal expressions."""

    shape: Shape
    coords: tuple[str, ...]
    row: str
    """The index over all axes but the last."""
    lanes: int

    @property
    def column(self) -> str:
        return self.coords[-1]

    @property
    def offset(self) -> str:
        return self.column if self.row == "0" else f"{self.row} * {self.shape[-1]} + {self.column}"

    def extent(self, axis: int, value: int) -> str:
        """A length along an axis. Channel counts are constants; other sizes are arguments."""
        return str(value) if axis == len(self.shape) - 1 or value <= 1 else size(value)


class Snippet:
    def __init__(self, names: Iterator[int]) -> None:
        self._names = names
        self._lines: list[tuple[str | None, str]] = []
        self.known: ChainMap[Hashable, str] = ChainMap()
        """What is already computed, and still in scope."""

    def fresh(self, stem: str) -> str:
        return f"{stem}{next(self._names)}"

    def line(self, text: str) -> None:
        self._lines.append((None, text))

    def let(self, type_name: str, expression: str) -> str:
        """Name an index. It is left out of the text if nothing uses it."""
        if _WORD.fullmatch(expression):
            return expression
        if (type_name, expression) not in self.known:
            name = self.known[type_name, expression] = self.fresh("i")
            self._lines.append((name, f"const {type_name} {name} = {expression};"))
        return self.known[type_name, expression]

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.line("}")

    def at_coords(self, shape: Shape, coords: Sequence[str], lanes: int) -> Position:
        shape = shape or (1,)
        named = tuple(
            "0" if n == 1 else self.let("int", coord)
            for n, coord in zip(shape, coords or ("0",), strict=True)
        )
        row = "0"
        for n, coord in zip(shape[:-1], named, strict=False):
            if n > 1:
                wide = f"kiln_index({coord})" if row == "0" else f"{row} * {size(n)} + {coord}"
                row = self.let("kiln_index", wide)
        return Position(shape, named, row, lanes if shape[-1] > 1 else 1)

    def at_row(self, shape: Shape, row: str, column: str, lanes: int) -> Position:
        shape = shape or (1,)
        coords = ["0"] * (len(shape) - 1) + [self.let("int", column)]
        axes = [axis for axis, n in enumerate(shape[:-1]) if n > 1]
        rest = row = self.let("kiln_index", row) if axes else "0"
        for axis in reversed(axes):
            length = size(shape[axis])
            remainder = rest if axis == axes[0] else f"{rest} % {length}"
            coords[axis] = self.let("int", f"int({remainder})")
            rest = self.let("kiln_index", f"{rest} / {length}")
        return Position(shape, tuple(coords), row, lanes)

    def reshaped(self, at: Position, shape: Shape) -> Position:
        shape = shape or (1,)
        if shape == at.shape:
            return at
        if shape[-1] == at.shape[-1] and (coords := self._split(at, shape)):
            return Position(shape, coords, at.row, at.lanes)
        if shape[-1] == at.shape[-1]:
            return self.at_row(shape, at.row, at.column, at.lanes)
        flat = self.let("kiln_index", at.offset)
        return self.at_row(shape, f"{flat} / {shape[-1]}", f"int({flat} % {shape[-1]})", at.lanes)

    def _split(self, at: Position, shape: Shape) -> tuple[str, ...] | None:
        """The coordinates in a shape that merges no axes. Each then depends on only one of `at`."""
        coords = ["0"] * (len(shape) - 1)
        for source, result in regroupings(at.shape[:-1], shape[:-1]):
            if len(source) > 1:
                return None
            rest = at.coords[source[0]]
            for axis in reversed(result[1:]):
                coords[axis] = self.let("int", f"{rest} % {size(shape[axis])}")
                rest = self.let("int", f"{rest} / {size(shape[axis])}")
            coords[result[0]] = rest
        return (*coords, at.column)

    def broadcast_from(self, at: Position, shape: Shape) -> Position:
        """Where an operand of this shape is read."""
        shape = shape or (1,)
        if shape == at.shape:
            return at
        return self.at_coords(shape, at.coords[len(at.shape) - len(shape) :], at.lanes)

    def __str__(self) -> str:
        kept: list[str] = []
        used: set[str] = set()
        for name, text in reversed(self._lines):
            if name is None or name in used:
                kept.append(text)
                used.update(_WORD.findall(text))
        return "\n".join(reversed(kept))


Place = Callable[[Snippet, Shape, int], Position]
"""Where a template is, given the shape of a tensor and the lanes."""


def in_row(row: str = "row", column: str = "column", shape: Shape | None = None) -> Place:
    """Return the place at a row and a column, of the tensor itself or of it seen in `shape`."""
    return lambda code, own, lanes: code.at_row(shape or own, row, column, lanes)


def at_coords(*coords: str) -> Place:
    return lambda code, shape, lanes: code.at_coords(shape, coords, lanes)
