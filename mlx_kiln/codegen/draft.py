"""Describes a launch without writing it: its buffers, its grid, and what each fragment computes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from mlx_kiln.codegen.emit.exact_silu import silu_table
from mlx_kiln.codegen.emit.index_maps import lane_limit
from mlx_kiln.codegen.emit.mosaics import Mosaic
from mlx_kiln.codegen.emit.snippet import Place, Size, in_row
from mlx_kiln.codegen.step import BoundStep, Held
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import DType, Node, Shape, TensorType
from mlx_kiln.ir.graph import ancestors, input_node, result_node
from mlx_kiln.ir.ops.streams import LOOP_MARKS
from mlx_kiln.ir.types import ceil_div

if TYPE_CHECKING:
    from mlx_kiln.codegen.emit.expressions import Expressions

THREADS = 256
"""The largest threadgroup that every Apple GPU runs, whatever registers a kernel needs."""

AT_ROW = in_row()
_ROOMY = 22
"""Buffers that leave a kernel room for those of its own, and for its sizes."""


class Fragment(NamedTuple):
    """Statements that are yet to be written."""

    write: Callable[[Expressions], object]
    given: Mapping[Node, str]
    """The values that the template computes, each with the name of its array."""


@dataclass(frozen=True, eq=False)
class Dispatch:
    """A launch as a schedule holds it: all that its text will be made from."""

    template: str
    threadgroups: int
    threads: int
    """In each threadgroup."""
    arguments: Mapping[str, int]
    """These become `const int`s that the launch passes."""
    constants: Mapping[str, Any]
    """These are written into the text. They are plain data, and hold no node."""
    headers: tuple[str, ...]
    shared_bytes: int
    source: str | None
    """What stands in for the template's file."""
    fragments: tuple[Fragment, ...]
    draft: Draft
    """Its buffers."""


def starts_buffer(holder: Node) -> bool:
    """Whether vectors of a value are aligned. A caller's array, or a view, may start anywhere."""
    while holder.op in ("reshape", "transpose", "result", *LOOP_MARKS):
        holder = holder.inputs[0]
    if holder.op == "input":
        return "aligned" in holder.attrs
    return holder.op in ("launch", "constant", "concat", "conv", "matmul", "quantised_matmul")


def stand_in(name: str, type_: TensorType, is_aligned: bool) -> Node:
    """Return an input that takes the place of a value, and says whether that starts its buffer."""
    return Node("input", (), {"name": name} | ({"aligned": True} if is_aligned else {}), (type_,))


class Draft:
    """Gathers one launch of a step. `held` has the values that its earlier launches stored.

    A method that declares a fragment returns a marker, for the template to put where it belongs.
    A kernel that is bound by memory `shares_widths`: if the device gains by that, it takes its
    channel counts as arguments.
    """

    def __init__(
        self,
        step: BoundStep,
        held: Mapping[Node, Node] | None = None,
        *,
        shares_widths: bool = False,
    ) -> None:
        self.shares_widths = shares_widths and step.device.shares_widths
        self.body, self.settings = step.body, step.device.settings
        self.stored = {**step.stored, **(held or {})}
        """For each value that is in memory, the node that holds it there."""
        self.inputs: dict[Node, str] = {}
        self.outputs: dict[Node | str, TensorType] = {}
        self.mosaics: dict[Node, Mosaic] = {}
        self._boxed: dict[Node, int] = defaultdict(int)
        """The bytes that mosaics read of each buffer."""
        self._fragments: list[Fragment] = []
        self._seldom_read: set[Node] = set()

    def lanes(self, values: Iterable[Node], widest: int = 8) -> int:
        """Return how many neighbouring elements a thread takes at once: 16 bytes if it can."""
        tensors = (*self.body.inputs, *self.body.outputs)
        wish = 8 if any(tensor.dtype.is_half for tensor in tensors) else 4
        return math.gcd(wish, widest, lane_limit(values, self.stored))

    def width(self, value: int, role: str) -> Size | int:
        """Return a channel count for the template: an argument, if the kernel `shares_widths`."""
        return Size(value, role) if self.shares_widths else value

    def is_aligned(self, value: Node) -> bool:
        return starts_buffer(self.stored.get(value, value))

    def input(self, value: Node) -> str:
        """Declare that the kernel reads a stored value, or a holder, and return its name."""
        return self.inputs.setdefault(value, f"in{len(self.inputs)}")

    def seldom_read(self, value: Node) -> str:
        """Declare an input that only a rare branch reads, and that so adds no traffic."""
        self._seldom_read.add(value)
        return self.input(value)

    def output(self, key: Node | str, type_: TensorType) -> str:
        """Declare that the kernel writes a buffer, and return its name."""
        self.outputs[key] = type_
        return f"out{list(self.outputs).index(key)}"

    def fragment(
        self,
        write: Callable[[Expressions], object],
        reads: Sequence[Node] = (),
        stores: Sequence[Node] = (),
        given: Mapping[Node, str] | None = None,
    ) -> str:
        """Declare statements that compute the values `reads`, and that store those in `stores`."""
        known, stored = given or {}, self.stored

        def operands_of(x: Node) -> tuple[Node, ...]:
            if x not in stored and x not in self.mosaics:
                self._note_mosaic(x)
            return () if x in stored or x in self.mosaics else x.inputs

        for x in ancestors((*reads, *stores), known, operands_of):
            if x in stored:
                self.input(x)
            elif self.is_tabulated(x):
                self.input(silu_table())
        for x in stores:
            self.output(x, x.type)
        self._fragments.append(Fragment(write, known))
        return f"@{len(self._fragments) - 1}@"

    def _note_mosaic(self, node: Node) -> None:
        """Give each box an input of its own, so that the text is the same whichever they lie in."""
        mosaic = Mosaic.of(node, self.stored)
        if not mosaic:
            return
        buffers, boxes = {box.buffer for box in mosaic.boxes}, []
        if len(self.stored) + len(self.body.outputs) + len(mosaic.boxes) - len(buffers) > _ROOMY:
            return
        for box in mosaic.boxes:
            own = box.buffer if box.buffer in buffers else input_node("again", box.buffer.type)
            buffers.discard(own)
            self.stored[own] = self.stored[box.buffer]
            self.input(own)
            self._boxed[own] += box.size * own.dtype.itemsize
            boxes.append(box._replace(buffer=own))
        for x in ancestors([node], operands_of=lambda y: () if y in self.stored else y.inputs):
            if x in self.stored and x not in self.inputs:  # no box lies in it
                self.seldom_read(x)
        self.mosaics[node] = replace(mosaic, boxes=boxes)

    def is_tabulated(self, node: Node) -> bool:
        return node.op == "silu" and node.dtype is DType.f16 and self.settings.is_exact

    def read(
        self,
        value: Node,
        lanes: int,
        place: Place = AT_ROW,
        name: str = "x",
        stores: Sequence[Node] = (),
        given: Mapping[Node, str] | None = None,
    ) -> str:
        """Declare statements that fill the array `name` with a value, and store others there."""

        def write(work: Expressions) -> None:
            at = place(work.code, value.shape, lanes)
            work.define(name, value, at)
            for output in stores:
                work.store(output, at)

        return self.fragment(write, [value], stores, given)

    def store(
        self,
        outputs: Sequence[Node],
        shape: Shape,
        lanes: int,
        place: Place = AT_ROW,
        given: Mapping[Node, str] | None = None,
    ) -> str:
        """Declare statements that store the outputs, at a place in a tensor of this shape."""

        def write(work: Expressions) -> None:
            at = place(work.code, shape, lanes)
            for output in outputs:
                work.store(output, at)

        return self.fragment(write, (), outputs, given)

    def epilogue(
        self, anchor: Node, outputs: Sequence[Node], lanes: int, place: Place = AT_ROW
    ) -> str:
        """Declare statements that store the outputs, given the anchor's result in the array `y`."""
        return self.store(outputs, anchor.shape, lanes, place, {anchor: "y"})

    def launch_each(
        self, template: str, items: int, arguments: Mapping[str, int], **constants: Any
    ) -> Held:
        """Launch a thread for each item, of a template that includes `item.metal`."""
        last_group, last_thread = divmod(items - 1, THREADS)
        ends = {"last_group": last_group, "last_thread": last_thread}
        return self.launch(template, last_group + 1, {**ends, **arguments}, **constants)

    def launch_by_rows(
        self, template: str, result: Node, own_rows: int, lanes: int, **constants: Any
    ) -> Held:
        """Launch a thread for each vector of a few rows, of a template with `own_rows.metal`."""
        rows, columns = result.size // result.shape[-1], result.shape[-1] // lanes
        constants |= {"columns": columns, "lanes": lanes, "own_rows": own_rows}
        ends = {"last_rows": (rows - 1) % own_rows + 1}
        return self.launch_each(template, ceil_div(rows, own_rows) * columns, ends, **constants)

    def launch(
        self,
        template: str,
        threadgroups: int,
        arguments: Mapping[str, int],
        *,
        threads: int = THREADS,
        headers: tuple[str, ...] = (),
        shared_bytes: int = 0,
        arithmetic: Work | None = None,
        text: str | None = None,
        **constants: Any,
    ) -> Held:
        """Finish the launch, and return the node that holds each output.

        `arithmetic` is its products, if it has any. `Dispatch` describes the other arguments.
        """
        # Fragments may refer to the draft, and a cycle would keep weights alive.
        fragments, self._fragments = tuple(self._fragments), []
        given = (template, threadgroups, threads, arguments, constants, headers, shared_bytes, text)
        dispatch = Dispatch(*given, fragments, self)
        operands = tuple(_at_least_1d(self.stored.get(x, x)) for x in self.inputs)
        results = tuple(self.outputs.values())
        moved = sum(self._bytes_read(x) for x in self.inputs if x not in self._seldom_read)
        moved += sum(x.nbytes for x in results)
        work = replace(arithmetic or Work(0), bytes_moved=moved, is_stock=False)
        node = Node("launch", operands, {"dispatch": dispatch, "work": work}, results)
        return {key: result_node(node, index) for index, key in enumerate(self.outputs)}

    def _bytes_read(self, value: Node) -> int:
        """Return all of an input's bytes, unless only slices of it are read, as of a strip."""
        if value in self._boxed:
            return min(value.type.nbytes, self._boxed[value])
        users = list(self._readers(value))
        is_sliced = users and all(user.op == "slice" for user in users)
        return min(value.type.nbytes, sum(x.type.nbytes for x in (users if is_sliced else [value])))

    def _readers(self, x: Node) -> Iterator[Node]:
        for user in self.body.users.get(x, ()):
            is_passed_on = user.op == "reshape" and user not in self.body.outputs
            yield from self._readers(user) if is_passed_on else [user]


def _at_least_1d(node: Node) -> Node:
    """Give a scalar one axis, since MLX would pass it by reference and not as a pointer."""
    if node.rank:
        return node
    return Node("reshape", (node,), {"shape": (1,)}, (TensorType(node.dtype, (1,)),))
