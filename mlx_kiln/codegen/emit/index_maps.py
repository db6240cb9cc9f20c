"""Where each index map finds an element. Loads of values and of addresses both follow these."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from mlx_kiln.codegen.emit.snippet import Position, Size, Snippet
from mlx_kiln.ir import Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.movement import inverse


@dataclass(frozen=True)
class Source:
    """A place that an element may come from. The first whose condition holds supplies it."""

    operand: Node | float
    at: Position
    condition: str = ""


class Reader(Protocol):
    code: Snippet

    def buffer(self, node: Node) -> str: ...


IndexMap = Callable[[Reader, Node, Position], list[Source]]
INDEX_MAPS: dict[str, IndexMap] = {}


def _index_map(function: IndexMap) -> IndexMap:
    INDEX_MAPS[function.__name__.lstrip("_")] = function
    return function


def moved(code: Snippet, operand: Node, at: Position, changes: dict[int, str]) -> Position:
    if set(changes) == {operand.rank - 1}:
        return code.at_row(operand.shape, at.row, changes[operand.rank - 1], at.lanes)
    coords = [changes.get(axis, coord) for axis, coord in enumerate(at.coords)]
    return code.at_coords(operand.shape, coords, at.lanes)


def _only(reader: Reader, node: Node, at: Position, changes: dict[int, str]) -> list[Source]:
    return [Source(node.inputs[0], moved(reader.code, node.inputs[0], at, changes))]


def chosen(index: str, options: tuple[int, ...]) -> str:
    """Spell a small table as an expression, since an indexed array would leave the registers."""
    tests = "".join(f"{index} == {i} ? {n} : " for i, n in enumerate(options) if n != options[-1])
    return f"({tests}{options[-1]})"


@_index_map
def _reshape(reader: Reader, node: Node, at: Position) -> list[Source]:
    return [Source(node.inputs[0], reader.code.reshaped(at, node.inputs[0].shape))]


@_index_map
def _broadcast(reader: Reader, node: Node, at: Position) -> list[Source]:
    return [Source(node.inputs[0], reader.code.broadcast_from(at, node.inputs[0].shape))]


@_index_map
def _transpose(reader: Reader, node: Node, at: Position) -> list[Source]:
    (x,), coords = node.inputs, [at.coords[axis] for axis in inverse(node.attrs["perm"])]
    # Its axes may be as long as the result's by chance, as in a square picture.
    return [Source(x, reader.code.at_coords(x.shape, coords, at.lanes, "source"))]


@_index_map
def _slice(reader: Reader, node: Node, at: Position) -> list[Source]:
    axis, step = node.attrs["axis"], node.attrs["step"]
    along = at.coords[axis] if step == 1 else f"{at.coords[axis]} * {step}"
    return _only(reader, node, at, {axis: f"{Size(node.attrs['start'], 'start')} + {along}"})


@_index_map
def _upsample(reader: Reader, node: Node, at: Position) -> list[Source]:
    factors = enumerate(node.attrs["factors"])
    changes = {axis: f"int(uint({at.coords[axis]}) / {n}u)" for axis, n in factors if n > 1}
    return _only(reader, node, at, changes)


@_index_map
def _take(reader: Reader, node: Node, at: Position) -> list[Source]:
    axis = node.attrs["axis"]
    return _only(reader, node, at, {axis: f"{reader.buffer(node.inputs[1])}[{at.coords[axis]}]"})


@_index_map
def _gather_rows(reader: Reader, node: Node, at: Position) -> list[Source]:
    x, table = node.inputs
    row = reader.code.let("int", f"{reader.buffer(table)}[{at.row}]")
    where = reader.code.at_coords(x.shape, (row, at.column), at.lanes)
    return [Source(x, where, f"{row} >= 0"), Source(node.attrs["fill"], at)]


@_index_map
def _concat(reader: Reader, node: Node, at: Position) -> list[Source]:
    axis, code, edge, sources = node.attrs["axis"], reader.code, 0, []
    for index, part in enumerate(node.inputs):
        along, count = at.coords[axis], part.shape[axis]
        if index:
            along += f" - {code.extent(node.shape, axis, edge, f'shift{index}')}"
        edge += count
        condition = f"{at.coords[axis]} < {code.extent(node.shape, axis, edge, f'edge{index}')}"
        where = moved(code, part, at, {axis: along})
        if axis == node.rank - 1:  # parts may be equally wide by chance
            where = replace(where, pitch=code.extent(part.shape, axis, count, f"part{index}"))
        sources.append(Source(part, where, condition))
    return [*sources[:-1], Source(sources[-1].operand, sources[-1].at)]


@_index_map
def _pad(reader: Reader, node: Node, at: Position) -> list[Source]:
    x, mode = node.inputs[0], node.attrs["mode"]
    changes, tests = {}, []
    for axis, (low, high) in enumerate(zip(node.attrs["low"], node.attrs["high"], strict=True)):
        # An inner strip has none left along its axis, and shares the text of the first and last.
        if low or high or (mode != "constant" and axis == 1 < node.rank - 1):
            first = low if axis == node.rank - 1 else Size(low, f"low{axis}")
            shifted = reader.code.let("int", f"{at.coords[axis]} - {first}")
            last = f"({reader.code.extent(x.shape, axis, x.shape[axis])} - 1)"
            tests.append(f"{shifted} >= 0 && {shifted} <= {last}")
            changes[axis] = (
                f"{last} - metal::abs({last} - metal::abs({shifted}))"
                if mode == "reflect"
                else f"metal::clamp({shifted}, 0, {last})"
            )
    where = moved(reader.code, x, at, changes)
    if mode != "constant" or not tests:  # an inner strip has no padding left
        return [Source(x, where)]
    return [Source(x, where, " && ".join(tests)), Source(node.attrs["fill"], at)]


@_index_map
def _interleave(reader: Reader, node: Node, at: Position) -> list[Source]:
    changes, phase = {}, "0"
    for axis, shifts in enumerate(node.attrs["shifts"], 1):
        period = len(shifts)
        along = reader.code.let("int", f"{at.coords[axis]} % {period}")
        changes[axis] = f"{at.coords[axis]} / {period} + {chosen(along, shifts)}"
        phase = along if phase == "0" else reader.code.let("int", f"{phase} * {period} + {along}")
    changes[node.rank - 1] = f"{phase} * {node.shape[-1]} + {at.column}"
    return _only(reader, node, at, changes)


def lane_limit(nodes: Iterable[Node], leaves: Container[Node] = ()) -> int:
    """Return what a vector's lanes must divide, to stay neighbours in all that `nodes` read."""

    def read_by_vectors(value: Node) -> tuple[Node, ...]:
        if value in leaves or kind_of(value) is Kind.ANCHOR:
            return ()
        if kind_of(value) is Kind.ELEMENTWISE or value.op == "broadcast":
            return tuple(x for x in value.inputs if x.shape[-1:] == value.shape[-1:])
        return value.inputs[:1] if traits(value).side_operands else value.inputs

    values = ancestors(nodes, operands_of=read_by_vectors)
    return math.gcd(*(math.gcd((x.shape or (1,))[-1], _own_limit(x)) for x in values))


def keeps_lanes(node: Node, lanes: int) -> bool:
    """Whether a node, if it is an index map, takes a vector of so many lanes from one place."""
    if lanes == 1 or node.op == "broadcast" or node.op not in INDEX_MAPS:
        return True
    data = node.inputs[:1] if traits(node).side_operands else node.inputs
    return math.gcd(_own_limit(node), *((x.shape or (1,))[-1] for x in data)) % lanes == 0


def _own_limit(node: Node) -> int:
    """Return the limit that one op sets; 0 if it leaves the last axis in order."""
    last, attrs = node.rank - 1, node.attrs
    match node.op:
        case "slice" if attrs["axis"] == last:
            return int(attrs["start"]) if attrs["step"] == 1 else 1
        case "pad" if attrs["low"][last] or attrs["high"][last]:
            return int(attrs["low"][last]) if attrs["mode"] == "constant" else 1
        case "upsample":
            return int(attrs["factors"][last] > 1)
        case "take":
            return int(attrs["axis"] == last)
        case "transpose":
            return int(attrs["perm"][last] != last)
    return 0
