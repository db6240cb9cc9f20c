"""Writes the statements that compute a fused body's values. Prologues, gathers and epilogues
of every kernel come from here.

A value is an array of floats, one for each lane, and is passed around as the expression for lane
`e`. It is rounded to its own type only where that can be observed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache

import numpy as np

from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.exact_silu import silu_table
from mlx_kiln.codegen.emit.index_maps import INDEX_MAPS, Source, keeps_lanes, lane_limit
from mlx_kiln.codegen.emit.shuffles import Runs
from mlx_kiln.codegen.emit.snippet import Position, Snippet
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.ir import DType, Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import ancestors

METAL_TYPES = {
    DType.f32: "float",
    DType.f16: "float16_t",
    DType.bf16: "bfloat16_t",
    DType.bool: "bool",
}


def literal(value: float) -> str:
    """Spell a number as a Metal float."""
    if math.isnan(value):
        return "NAN"
    return f"(-{_unsigned(-value)})" if math.copysign(1, value) < 0 else _unsigned(value)


@lru_cache(1024)
def _unsigned(value: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return "INFINITY" if math.isinf(single) else f"{single!s}f"


def instructions(x: Node) -> int:
    """Estimate the instructions that gather one element of an operand, as counted in CUDA code."""
    return 6 + 6 * sum(kind_of(node) is Kind.ELEMENTWISE for node in ancestors([x]))


def _rounded(expression: str, dtype: DType) -> str:
    if dtype is DType.bool:
        return f"float(({expression}) != 0.0f)"
    return f"float({METAL_TYPES[dtype]}({expression}))" if dtype.is_half else expression


def _only_bends(test: Node, body: Graph) -> bool:
    """Whether it only picks a value's slope by its sign, as in a leaky ReLU, and so is no jump."""
    tested = [x for x in test.inputs if x.scalar != 0]
    if test.op not in ("less", "less_equal") or len(tested) != 1 or body.is_output(test):
        return False

    def is_multiple(y: Node) -> bool:
        return y is tested[0] or (y.op == "mul" and tested[0] in y.inputs)

    return all(x.op == "where" and all(map(is_multiple, x.inputs[1:])) for x in body.users[test])


class Expressions:
    """Writes one fragment. `given` has what the template computes, such as the anchor's result."""

    def __init__(self, draft: Draft, given: Mapping[Node, str], names: Iterator[int]) -> None:
        self.code = Snippet(names, draft.shares_widths)
        self._draft, self._given = draft, given
        self.first_runs: dict[tuple[str, int, int], Position] = {}
        """The position that each of `Runs` came from, so that its values are not computed twice."""
        body = draft.body
        is_smooth = all(traits(x).smooth or _only_bends(x, body) for x in body.nodes)
        self._rounds_all = draft.settings.is_exact or not is_smooth

    def buffer(self, node: Node) -> str:
        """Return the name of a stored value, which the draft must have declared."""
        return self._draft.inputs[node]

    def _must_round(self, node: Node) -> bool:
        if node.op == "cast":
            return True
        return node.dtype.is_half and (self._rounds_all or node in self._draft.body.outputs)

    def define(self, name: str, node: Node, at: Position) -> None:
        """Declare the array `name`, and fill it with a node's value."""
        self._array(name, at.lanes, self._vector(node, at))

    def store(self, node: Node, at: Position) -> None:
        self.put(node, self._vector(node, at), at)

    def put(self, node: Node, lane: str, at: Position) -> None:
        """Store a value that is already computed, as the expression for lane `e`."""
        buffer = f"out{list(self._draft.outputs).index(node)}"
        if _is_vector(node, at) and lane.endswith("[e]"):
            self.code.line(f"kiln_put({buffer} + ({at.offset}), {lane.removesuffix('[e]')});")
        else:
            element = f"{METAL_TYPES[node.dtype]}({lane})"
            self.code.line(f"KILN_EACH(e, {at.lanes}) {buffer}[{at.offset} + e] = {element};")

    def value(self, node: Node, at: Position) -> str:
        if (node, at) not in self.code.known:
            self.code.known[node, at] = self._compute(node, at)
        return self.code.known[node, at]

    def point(self, node: Node, at: Position) -> None:
        """Aim `source` at the stored element and set `found`, unless it is padding."""
        if node in self._draft.stored:
            self.code.line(f"source = {self.buffer(node)} + ({at.offset}); found = true;")
            return
        if self._only_picks(node, lambda leaf: True):
            self.code.line(f"source = {self._picked(node, at)}; found = true;")
            return

        def follow(source: Source) -> None:
            if isinstance(source.operand, Node):
                self.point(source.operand, source.at)

        self._branch(INDEX_MAPS[node.op](self, node, at), follow)

    def is_stored(self, node: Node) -> bool:
        return node in self._draft.stored

    def is_known(self, node: Node) -> bool:
        """Whether a value is stored or given, and so is not computed from its operands."""
        return node in self._draft.stored or node in self._given

    def scalar(self, node: Node, operands: Iterable[str]) -> str:
        """Name one element of an elementwise node, given those of its operands."""
        lane = traits(node).formula.format(*operands)
        return self.code.let(
            "float", _rounded(lane, node.dtype) if self._must_round(node) else lane
        )

    def _vector(self, node: Node, at: Position) -> str:
        """Return a node's value at a position in any shape of the same size."""
        if (node.shape or (1,))[-1] % at.lanes:
            return self._shuffled(node, at)
        return self.value(node, self.code.reshaped(at, node.shape))

    def _shuffled(self, node: Node, at: Position) -> str:
        name = self.code.fresh("v")
        self.code.line(
            f"const float {name}[{at.lanes}] = {{{', '.join(Runs(self, at).of(node))}}};"
        )
        return f"{name}[e]"

    def _compute(self, node: Node, at: Position) -> str:
        if node.scalar is not None:
            return literal(node.scalar)
        if node in self._given:
            lane = f"{self._given[node]}[{'e' if at.lanes > 1 else 0}]"
            if not (self._must_round(node) and node.dtype.is_half):
                return lane
        elif node in self._draft.stored:
            return self.load(node, at)
        elif node.op in INDEX_MAPS:
            lane = (
                self._follow(node, at) if keeps_lanes(node, at.lanes) else self._shuffled(node, at)
            )
            if not self._must_round(node):
                return lane
        elif self._draft.is_tabulated(node):
            bits = f"as_type<ushort>(float16_t({self.value(node.inputs[0], at)}))"
            lane = f"float({self.buffer(silu_table())}[{bits}])"
        else:
            operands = (self.value(x, self.code.broadcast_from(at, x.shape)) for x in node.inputs)
            lane = traits(node).formula.format(*operands)
        lane = _rounded(lane, node.dtype) if self._must_round(node) else lane
        return self._array(self.code.fresh("v"), at.lanes, lane)

    def _array(self, name: str, lanes: int, lane: str | None = None) -> str:
        fill = f" KILN_EACH(e, {lanes}) {name}[e] = {lane};" if lane else ""
        self.code.line(f"float {name}[{lanes}];{fill}")
        return f"{name}[e]" if lanes > 1 else f"{name}[0]"

    def load(self, node: Node, at: Position) -> str:
        name, buffer = self.code.fresh("v"), self.buffer(node)
        if not _is_vector(node, at):
            return self._array(name, at.lanes, f"float({buffer}[{at.offset} + e])")
        fetch = "kiln_fetch" if self._draft.is_aligned(node) else "kiln_fetch_packed"
        self.code.line(f"float {name}[{at.lanes}]; {fetch}({name}, {buffer} + ({at.offset}));")
        return f"{name}[e]"

    def _follow(self, node: Node, at: Position) -> str:
        def lane_of(source: Source) -> str:
            if isinstance(source.operand, Node):
                return self.value(source.operand, source.at)
            return _rounded(literal(source.operand), node.dtype)

        if mosaic := self._draft.mosaics.get(node):
            return self._load_picked(
                node, at, all(self._draft.is_aligned(x.buffer) for x in mosaic.boxes)
            )
        sources = INDEX_MAPS[node.op](self, node, at)
        if len(sources) == 1:
            return lane_of(sources[0])
        picks = self._only_picks(node, lambda x: _is_vector(x, at) and self._draft.is_aligned(x))
        if picks and not lane_limit([node], self._draft.stored) % at.lanes:
            return self._load_picked(node, at, True)
        name = self.code.fresh("v")
        result = self._array(name, at.lanes)
        self._branch(
            sources, lambda s: self.code.line(f"KILN_EACH(e, {at.lanes}) {name}[e] = {lane_of(s)};")
        )
        return result

    def _load_picked(self, node: Node, at: Position, is_aligned: bool) -> str:
        """Write one load and no branch, so that it can be in flight together with others."""
        name, address = self.code.fresh("v"), self._picked(node, at)
        if at.lanes == 1:
            return self._array(name, 1, f"float(*({address}))")
        result = self._array(name, at.lanes)
        self.code.line(f"{'kiln_fetch' if is_aligned else 'kiln_fetch_packed'}({name}, {address});")
        return result

    def _only_picks(self, node: Node, suits: Callable[[Node], bool]) -> bool:
        """Whether each vector of a node is a whole vector of some stored operand that `suits`."""
        if node in self._draft.stored:
            return suits(node)
        if mosaic := self._draft.mosaics.get(node):
            return all(suits(box.buffer) for box in mosaic.boxes)
        is_pick = node.op in ("concat", "slice")
        return is_pick and all(self._only_picks(x, suits) for x in node.inputs)

    def _picked(self, node: Node, at: Position) -> str:
        """Return the address of a vector that `_only_picks`."""
        buffer, row, pitch, column = self._place(node, at)
        return f"{buffer} + ({row} * {pitch} + {column})"

    def _place(self, node: Node, at: Position) -> tuple[str, ...]:
        """Return a picked vector's buffer, row, row length and column, each chosen on its own."""
        if node in self._draft.stored:
            return self.buffer(node), at.row, at.pitch, at.column
        types = (f"device {METAL_TYPES[node.dtype]}*", "kiln_index", "int", "int")
        if mosaic := self._draft.mosaics.get(node):
            return *mosaic.place(self.code, at, self.buffer, types[0]), at.pitch, at.column
        found: tuple[str, ...] = ()
        for source in reversed(INDEX_MAPS[node.op](self, node, at)):
            assert isinstance(source.operand, Node)
            own = self._place(source.operand, source.at)
            # Named one by one, since a compiler turns nested choices into branches.
            found = tuple(
                a if a == b else self.code.let(type_, f"{source.condition} ? {a} : {b}")
                for type_, a, b in zip(types, own, found or own, strict=True)
            )
        return found

    def _branch(self, sources: list[Source], write: Callable[[Source], None]) -> None:
        for index, source in enumerate(sources):
            test = f"if ({source.condition})" if source.condition else ""
            with self.code.block(f"else {test}".strip() if index else test):
                write(source)


def _is_vector(node: Node, at: Position) -> bool:
    """Whether lanes can be moved at once. A small input's address space allows only subscripts."""
    return at.lanes > 1 and node.dtype.is_float and node.size >= MIN_ELEMENTS
