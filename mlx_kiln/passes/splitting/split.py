"""Rewrites a graph to work on strips. A stored tensor stays a list of them until it must be whole.

The strips become further outputs, ahead of the graph's own, in the order in which they are to be
made. The passes that follow then store each, and keep that order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.rows import Rows, all_rows
from mlx_kiln.ir.table import LEAVES, infer_types
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.passes.fusion.open_norms import normalised
from mlx_kiln.passes.splitting.itinerary import Leg, Visit, legs
from mlx_kiln.passes.splitting.streams import Cut, Stream
from mlx_kiln.passes.splitting.strips import Strip, cut, in_bands, join, read, strip_of
from mlx_kiln.passes.splitting.sweeps import Sweep, Sweeps, band_axis

_STRIPS_A_READ = 3
"""As many as one kernel gathers from as easily as from one."""


class Splitter:
    """Builds the graph of strips, a stream at a time."""

    def __init__(self, sweeps: Sweeps, streams: Sequence[Stream]) -> None:
        self._sweeps, self._streams = sweeps, streams
        self._build, constants = Builder(), (x for x in sweeps.graph.nodes if x.is_constant)
        self._whole = {x: x for x in (*sweeps.graph.inputs, *constants)}
        self._strips: dict[Node, list[Strip]] = {}
        self._filling: dict[Node, Node] = {}
        """The tensors that strips are being written into."""
        self._unstored: dict[Node, Stream] = {}
        """For a norm's operand that is computed again, how to make it for its moments."""
        self._factors: dict[Node, Node] = {}
        self._made: dict[Node, None] = {}
        self._in_memory = set(sweeps.graph.inputs)

    def run(self) -> Graph:
        for stream in self._streams:
            if not stream.sweeps[0].stores:
                self._unstored[stream.sweeps[0].target] = stream
            elif self._is_divided(stream):
                self._run_stream(stream)
            else:
                for sweep in stream.sweeps:
                    self._whole[sweep.target] = self._at_once(sweep)
        graph = self._sweeps.graph
        outputs = [self._joined(output) for output in graph.outputs]
        return Graph(graph.inputs, (*self._made, *outputs))

    def _is_divided(self, stream: Stream) -> bool:
        return bool(stream.cuts)

    def _store(self, value: Node) -> Node:
        """Have a value stored, at this point of the order."""
        self._made[value] = None
        self._in_memory.add(value)
        return value

    def _at_once(self, sweep: Sweep) -> Node:
        build, new = Builder(), {x: self._joined(x) for x in sweep.reads}
        for node in sweep.nodes:
            operands = [new[x] for x in node.inputs]
            # The kernels that made its strips give their moments.
            if node in sweep.spanning_norms and node.inputs[0] in self._strips:
                factors = self._factors_of(node)
                with build.standing_for(node.sources):
                    new[node] = normalised(build, operands[0], factors, operands[2])
            else:
                new[node] = build.rebuild(node, operands)
        return new[sweep.target]

    def _joined(self, x: Node) -> Node:
        if x not in self._whole:
            self._whole[x] = self._join_strips(x)
        return self._whole[x]

    def _join_strips(self, x: Node) -> Node:
        return join(self._build, [strip.value for strip in self._strips[x]], self._sweeps.axes[x])

    def _run_stream(self, stream: Stream) -> None:
        targets = [sweep.target for sweep in stream.sweeps]
        given = [x for x in self._given(stream) if x not in targets]
        may_loop = not any(x in self._strips for x in given)
        self._strips |= {x: [] for x in targets}
        for leg in legs(stream, may_loop=may_loop):
            if leg.turns > 1:
                self._loop(stream, leg, given)
            else:
                for visit in leg.visits:
                    self._visit(stream, visit)
        for x in (x for x in targets if x not in stream.kept):
            del self._strips[x]
        self._whole |= self._filling
        self._filling = {}
        for x in (x for x in targets if x in stream.kept and x in self._sweeps.joined):
            self._finish_joining(x)

    def _finish_joining(self, x: Node) -> None:
        self._store(self._joined(x))
        del self._strips[x]

    def _given(self, stream: Stream) -> list[Node]:
        """Return the stored tensors and the norms that a stream reads. Their factors come first."""
        norms = [x for sweep in stream.sweeps for x in sweep.spanning_norms]
        for norm in norms:
            self._factors_of(norm)
        return list(dict.fromkeys((*stream.reads, *norms)))

    def _fetch(
        self, strides: Mapping[Node, int], build: Builder, x: Node, rows: Rows | None
    ) -> Node:
        if rows and x in self._strips:
            return read(build, self._strips[x], rows)
        whole = self._joined(x)
        if rows and strides.get(x):
            place = {"axis": rows.axis, "start": rows.start, "count": rows.height}
            whole, rows = _unfolded("get_rows", whole, **place, stride=strides[x]), None
        self._in_memory.add(whole)
        return cut(build, whole, rows)

    def _strip(self, sweep: Sweep, rows: Rows, strides: Mapping[Node, int]) -> Node:
        return strip_of(sweep, rows, partial(self._fetch, strides), self._factors)

    def _visit(self, stream: Stream, visit: Visit) -> None:
        x, rows = visit.sweep.target, visit.rows
        value = self._strip(visit.sweep, rows, visit.strides)
        bands = in_bands(value, rows.axis, stream.cuts[x].bands, self._in_memory)
        operands = [each for each in visit.held if each is not x]
        if len(bands) > 1:  # first, so that each band of an operand is freed as it is read
            self._let_go(visit, operands)
        value = join(Builder(), list(map(self._store, bands)), band_axis(value, rows.axis) or 0)
        self._strips[x].append(Strip(rows, value))
        if x in stream.placed:
            self._place(x, Strip(rows, value), visit.strides.get(x, 0))
        self._let_go(visit, list(visit.held))

    def _place(self, x: Node, strip: Strip, stride: int) -> None:
        (axis, start, _), value = strip
        if x in self._filling:
            where = {"axis": axis, "start": start, "stride": stride}
            filled = _unfolded("put_rows", self._filling[x], value, **where)
        elif strip.rows == all_rows(x, axis):
            filled = value
        else:
            filled = _unfolded("begin_rows", value, axis=axis, size=x.shape[axis])
        self._filling[x] = self._store(filled)

    def _let_go(self, visit: Visit, tensors: Sequence[Node]) -> None:
        """Keep only the rows that are held after a strip. Part of a strip is copied out of it."""
        for x in tensors:
            strips, values = self._strips[x], dict(self._strips[x])
            for rows in (rows for rows in visit.held[x] if rows not in values):
                values[rows] = self._store(_unfolded("copy", read(Builder(), strips, rows)))
            self._strips[x] = [Strip(rows, values[rows]) for rows in visit.held[x]]

    def _loop(self, stream: Stream, leg: Leg, given: Sequence[Node]) -> None:
        """Build one turn, between marks through which pass all the values that it is given."""
        fixed = [(y, x) for y in (self._whole, self._factors) for x in given if x in y]
        slots = [(y, x) for y, x in fixed if y[x].op not in LEAVES]
        slots += [(self._filling, x) for x in self._filling]

        def mark(op: str, **attrs: int) -> None:
            held = [(self._strips[x], i) for x in leg.strides for i in range(len(self._strips[x]))]
            values = [*(y[x] for y, x in slots), *(strips[i].value for strips, i in held)]
            values = list(map(self._store, values))
            new = [self._store(_unfolded(op, x, index=i, **attrs)) for i, x in enumerate(values)]
            for (holder, x), value in zip(slots, new, strict=False):
                holder[x] = value
            for (strips, i), value in zip(held, new[len(slots) :], strict=True):
                strips[i] = strips[i]._replace(value=value)

        mark("loop_variable")
        for visit in leg.visits:
            self._visit(stream, visit)
        mark("loop_result", turns=leg.turns)
        for x, stride in leg.strides.items():
            skipped = (leg.turns - 1) * stride
            self._strips[x] = [Strip(rows.moved(skipped), y) for rows, y in self._strips[x]]

    def _factors_of(self, norm: Node) -> Node:
        """Return the factors of a norm over the whole image."""
        if norm not in self._factors:
            with self._build.standing_for(norm.sources):
                moments = self._moments(norm.inputs[0], norm.attrs["groups"])
                scale = self._build.cast(self._joined(norm.inputs[1]), DType.f32)
                merged = self._build.emit("merge_moments", moments, scale, eps=norm.attrs["eps"])
            self._factors[norm] = self._store(merged)
        return self._factors[norm]

    def _moments(self, x: Node, groups: int) -> Node:
        if x in self._strips:
            return self._moments_of_strips([strip.value for strip in self._strips[x]], groups)
        if x in self._whole:
            return self._build.emit("moments", self._whole[x], groups=groups)
        stream = self._unstored[x]
        if not self._is_divided(stream) and (cut := self._like_its_operands(stream.sweeps[0])):
            stream = replace(stream, cuts={x: cut})
        if not self._is_divided(stream):
            return self._build.emit("moments", self._at_once(stream.sweeps[0]), groups=groups)
        return self._moments_of_strips([strip.value for strip in self._all_strips(stream)], groups)

    def _like_its_operands(self, sweep: Sweep) -> Cut | None:
        """Return a cut by which a sweep reads what lies in strips without joining them all."""
        count = max((len(self._strips.get(x, ())) for x in sweep.reads), default=0)
        parts = min(sweep.rows, ceil_div(count, _STRIPS_A_READ))
        return Cut.evenly(sweep.rows, parts) if parts > 1 else None

    def _all_strips(self, stream: Stream) -> list[Strip]:
        """Return the strips of a stream of one sweep, without storing them."""
        self._given(stream)
        visits = (visit for leg in legs(stream, may_loop=False) for visit in leg.visits)
        return [Strip(x.rows, self._strip(x.sweep, x.rows, {})) for x in visits]

    def _moments_of_strips(self, strips: Sequence[Node], groups: int) -> Node:
        bands = (y for x in strips for y in (x.inputs if self._is_in_bands(x) else [x]))
        return join(self._build, [self._build.emit("moments", x, groups=groups) for x in bands], 0)

    def _is_in_bands(self, x: Node) -> bool:
        is_spatial = x.op == "concat" and 0 < x.attrs["axis"] < x.rank - 1
        return is_spatial and x not in self._in_memory and self._in_memory.issuperset(x.inputs)


def _unfolded(op: str, *operands: Node, **attrs: Any) -> Node:
    """Return a new node, which a builder might have folded or shared."""
    return Node(op, operands, attrs, infer_types(op, operands, attrs))
