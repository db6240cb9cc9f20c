"""Reads any tree of slices and concats as a list of boxes, each of which lies in one buffer.

Strips and halos make many such trees. As boxes, whose number is rounded up, they share one text.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlx_kiln.codegen.emit.snippet import Position, Size, Snippet, length
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.ir import Node, Shape
from mlx_kiln.ir.types import ceil_div, with_size

_BOXES_ALONG_ONE_AXIS, _BOXES_ALONG_MORE = 3, 4
"""A strip between two halos; and that beside the rows that are carried along another axis."""


class Box(NamedTuple):
    buffer: Node
    shape: Shape
    """The buffer's, as the tree sees it."""
    starts: Shape
    stops: Shape
    shifts: Shape
    """From a place in the tree's result to its place in the buffer."""

    @property
    def size(self) -> int:
        return math.prod(stop - start for start, stop in zip(self.starts, self.stops, strict=True))


@dataclass(frozen=True)
class Mosaic:
    """An element lies in the first box that it does not lie beyond."""

    boxes: Sequence[Box]
    axes: Shape
    """Those along which the boxes differ from their buffers, or from each other."""

    @staticmethod
    def of(node: Node, stored: Container[Node]) -> Mosaic | None:
        """Return the boxes of a value that only picks whole rows of stored ones."""
        if node.op not in ("slice", "concat") or not node.dtype.is_float or node.rank < 3:
            return None
        if not (boxes := _boxes(node, stored)):
            return None
        axes = tuple(
            axis
            for axis, size in enumerate(node.shape)
            if any(not x.shape[axis] == x.stops[axis] - x.starts[axis] == size for x in boxes)
        )
        is_strip = node.rank > 3 and 0 not in axes
        if not axes or (len(boxes) == 1 and not is_strip):  # such a slice is best read as it is
            return None
        multiple = _BOXES_ALONG_ONE_AXIS if len(axes) == 1 else _BOXES_ALONG_MORE
        empty = boxes[-1]._replace(starts=boxes[-1].stops)
        return Mosaic(
            [*boxes, *[empty] * (ceil_div(len(boxes), multiple) * multiple - len(boxes))], axes
        )

    def place(
        self, code: Snippet, at: Position, name_of: Callable[[Node], str], pointer: str
    ) -> tuple[str, str]:
        """Return the buffer and the row in which an element lies. `pointer` is a buffer's type."""
        last, tag = self.axes[-1], code.fresh("box")
        outer = [axis for axis in range(last) if at.coords[axis] != "0"]
        found: tuple[str, ...] = ()
        for number, box in reversed(list(enumerate(self.boxes))):
            strides = [math.prod(box.shape[axis + 1 : last + 1]) for axis in range(last + 1)]
            start = sum(a * b for a, b in zip(box.shifts, strides, strict=False))
            role = f"{tag}.{number}"
            terms = [f"{at.coords[x]} * {Size(strides[x], f'{role}.stride{x}')}" for x in outer]
            own = name_of(box.buffer), " + ".join([*terms, str(Size(start, role))])
            ends = (f"{at.coords[x]} < {Size(box.stops[x], f'{role}.stop{x}')}" for x in self.axes)
            is_within = code.let("bool", " && ".join(ends))
            # Named one by one, since a compiler turns nested choices into branches.
            found = tuple(
                code.let(type_, f"{is_within} ? {a} : {b}" if found else a)
                for type_, a, b in zip((pointer, "int"), own, found or own, strict=True)
            )
        row = code.let("kiln_index", f"kiln_index({found[1]} + {at.coords[last]})")
        for axis in (x for x in range(last + 1, len(at.shape) - 1) if at.shape[x] > 1):
            row = code.let("kiln_index", f"{row} * {length(at.shape, axis)} + {at.coords[axis]}")
        return found[0], row


def _boxes(node: Node, stored: Container[Node]) -> list[Box] | None:
    buffer = node
    while buffer not in stored and buffer.op == "reshape":
        buffer = buffer.inputs[0]
    if buffer in stored:
        zeros = (0,) * node.rank
        is_addressable = node.size >= MIN_ELEMENTS
        return [Box(buffer, node.shape, zeros, node.shape, zeros)] if is_addressable else None
    is_pick = node.op == "concat" or (node.op == "slice" and node.attrs["step"] == 1)
    if not is_pick or (axis := node.attrs["axis"]) == node.rank - 1:
        return None
    found, offset = [], -node.attrs["start"] if node.op == "slice" else 0
    for part in node.inputs:
        if (boxes := _boxes(part, stored)) is None:
            return None
        for box in boxes:
            start = max(0, box.starts[axis] + offset)
            stop = min(node.shape[axis], box.stops[axis] + offset)
            moved = zip(box[2:], (start, stop, box.shifts[axis] - offset), strict=True)
            ends = (with_size(values, axis, value) for values, value in moved)
            found += [Box(box.buffer, box.shape, *ends)] * (start < stop)
        offset += part.shape[axis]
    return found
