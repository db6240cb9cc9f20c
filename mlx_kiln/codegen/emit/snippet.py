"""A run of Metal statements that is being written, and the positions that it works at."""

from __future__ import annotations

import operator
import re
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from mlx_kiln.ir import Shape
from mlx_kiln.ir.ops.movement import regroupings

SIZE_MARK = re.compile(r"\$(-?\d+) ([^$]*)\$")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Size:
    """A size that a kernel takes as an argument, so that its text serves other sizes too.

    It prints as a mark, which the writer turns into an argument. Two marks share one only if their
    roles are equal too, so the text does not depend on which sizes happen to coincide.
    """

    value: int
    role: str

    def __str__(self) -> str:
        return f"${self.value} {self.role}$"

    def __bool__(self) -> bool:
        raise TypeError(f"the text cannot depend on the argument {self.role}")

    def __mul__(self, other: Size | int) -> Size:
        return self._with(operator.mul, "*", other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Size | int) -> Size:
        return self._with(operator.floordiv, "/", other)

    def _with(self, apply: Callable[[int, int], int], sign: str, other: Size | int) -> Size:
        value, role = (other.value, other.role) if isinstance(other, Size) else (other, other)
        return self if role == 1 else Size(apply(self.value, value), f"{self.role}{sign}{role}")


def length(shape: Shape, axis: int, role: str = "") -> Size:
    """Return the length of a tensor's axis, as an argument."""
    return Size(shape[axis], f"{role}axis{axis - len(shape)}")


@dataclass(frozen=True)
class Position:
    """`lanes` neighbouring elements along the last axis of a tensor, as Metal expressions."""

    shape: Shape
    coords: tuple[str, ...]
    row: str
    """The index over all axes but the last."""
    lanes: int
    pitch: str
    """The length of the last axis."""
    flat: str = ""
    """The offset, if that is known without the row and the column, which may then go unused."""

    @property
    def column(self) -> str:
        return self.coords[-1]

    @property
    def offset(self) -> str:
        if self.flat:
            return self.flat
        return self.column if self.row == "0" else f"{self.row} * {self.pitch} + {self.column}"


class Snippet:
    """Statements in order. If it `shares_widths`, channel counts are arguments too."""

    def __init__(self, names: Iterator[int], shares_widths: bool) -> None:
        self._names, self._shares_widths = names, shares_widths
        self._lines: list[tuple[str | None, str]] = []
        self.known: ChainMap[Hashable, str] = ChainMap()
        """What is already computed, and still in scope."""

    def extent(self, shape: Shape, axis: int, value: int, role: str = "") -> str:
        """Spell a distance along an axis: as an argument, unless it is a fixed channel count."""
        is_fixed = axis == len(shape) - 1 and (shape[-1] == 1 or not self._shares_widths)
        return str(value if is_fixed else Size(value, f"{role}axis{axis - len(shape)}"))

    def pitch(self, shape: Shape) -> str:
        return self.extent(shape, len(shape) - 1, shape[-1])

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

    def at_coords(
        self, shape: Shape, coords: Sequence[str], lanes: int, role: str = ""
    ) -> Position:
        """Return the position at these coordinates. A `role` sets its lengths apart."""
        shape = shape or (1,)
        named = tuple(
            "0" if n == 1 else self.let("int", coord)
            for n, coord in zip(shape, coords or ("0",), strict=True)
        )
        row = "0"
        for axis, coord in enumerate(named[:-1]):
            if shape[axis] > 1:
                rows = f"{row} * {length(shape, axis, role)} + {coord}"
                row = self.let("kiln_index", f"kiln_index({coord})" if row == "0" else rows)
        return Position(shape, named, row, lanes if shape[-1] > 1 else 1, self.pitch(shape))

    def at_row(self, shape: Shape, row: str, column: str, lanes: int) -> Position:
        shape = shape or (1,)
        coords = ["0"] * (len(shape) - 1) + [self.let("int", column)]
        axes = [axis for axis, n in enumerate(shape[:-1]) if n > 1]
        rest = row = self.let("kiln_index", row) if axes else "0"
        for axis in reversed(axes):
            remainder = rest if axis == axes[0] else f"{rest} % {length(shape, axis)}"
            coords[axis] = self.let("int", f"int({remainder})")
            rest = self.let("kiln_index", f"{rest} / {length(shape, axis)}")
        return Position(shape, tuple(coords), row, lanes, self.pitch(shape))

    def reshaped(self, at: Position, shape: Shape) -> Position:
        shape = shape or (1,)
        if shape == at.shape:
            return at
        if shape[-1] == at.shape[-1] and (coords := self._split(at, shape)):
            return replace(at, shape=shape, coords=coords)
        if shape[-1] == at.shape[-1]:
            return replace(self.at_row(shape, at.row, at.column, at.lanes), flat=at.flat)
        # These divisors stay constants, as a thread may have several to divide by.
        flat = self.let("kiln_index", at.offset)
        row, column = f"{flat} / {shape[-1]}", f"int({flat} % {shape[-1]})"
        return replace(self.at_row(shape, row, column, at.lanes), flat=flat)

    def _split(self, at: Position, shape: Shape) -> tuple[str, ...] | None:
        """Return the coordinates in a shape that merges no axes; None if it merges some."""
        coords = ["0"] * (len(shape) - 1)
        for source, result in regroupings(at.shape[:-1], shape[:-1]):
            if len(source) > 1:
                return None
            rest = at.coords[source[0]]
            for axis in reversed(result[1:]):
                coords[axis] = self.let("int", f"{rest} % {length(shape, axis)}")
                rest = self.let("int", f"{rest} / {length(shape, axis)}")
            coords[result[0]] = rest
        return (*coords, at.column)

    def broadcast_from(self, at: Position, shape: Shape) -> Position:
        """Return where an operand of this shape is read."""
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
