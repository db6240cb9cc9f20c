"""Rewrites a graph into one rank's share of it: a slab of each tensor, which it may split further.

Every rank takes part in the same exchanges in the same order, whether or not it needs the result.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.graph import result_node
from mlx_kiln.ir.rows import Rows, all_rows
from mlx_kiln.ir.table import infer_types
from mlx_kiln.ir.types import ceil_div, with_size
from mlx_kiln.passes.splitting.split import Splitter
from mlx_kiln.passes.splitting.streams import Stream
from mlx_kiln.passes.splitting.strips import Strip, cut, join, read, strip_of
from mlx_kiln.passes.splitting.sweeps import Sweep, Sweeps, divided


class Distributor(Splitter):
    """Builds one rank's graph. Ranks exchange halos after each sweep, so a stream has only one."""

    def __init__(self, sweeps: Sweeps, streams: Sequence[Stream], rank: int, ranks: int) -> None:
        super().__init__(sweeps, streams)
        self._rank, self._ranks = rank, ranks
        self._turn = self._build.constant(0, DType.i32)
        self._edges: dict[tuple[Node, int, int], Node] = {}

    def _slabs(self, x: Node) -> list[Rows]:
        return divided(all_rows(x, self._sweeps.axes[x]), self._ranks)

    def _is_divided(self, stream: Stream) -> bool:
        return stream.sweeps[0].rows >= self._ranks

    def _run_stream(self, stream: Stream) -> None:
        x = stream.sweeps[0].target
        self._strips[x] = self._all_strips(stream)
        for strip in self._strips[x]:
            self._store(strip.value)
        if x in self._sweeps.joined:
            self._finish_joining(x)

    def _all_strips(self, stream: Stream) -> list[Strip]:
        (sweep,) = stream.sweeps
        self._given(stream)  # first, since ranks must exchange in one order
        held = {x: self._readable(x, sweep) for x in sweep.reads if x in self._strips}

        def fetch(build: Builder, x: Node, rows: Rows | None) -> Node:
            return (
                read(build, held[x], rows)
                if rows and x in held
                else self._fetch({}, build, x, rows)
            )

        slabs = self._slabs(sweep.target)
        height = stream.cuts[sweep.target].height if stream.cuts else sweep.rows
        count = min(ceil_div(sweep.rows, height * self._ranks), *(slab.height for slab in slabs))
        own = divided(slabs[self._rank], count)  # as many on every rank
        return [Strip(rows, strip_of(sweep, rows, fetch, self._factors)) for rows in own]

    def _gather(self, x: Node) -> Node:
        operands, attrs = (x, self._turn), {"ranks": self._ranks}
        types = infer_types("all_gather", operands, attrs)
        node = Node("all_gather", operands, attrs, types)  # a builder would fold one of constants
        self._turn = result_node(node, 1)
        return self._store(node)

    def _from_rank(self, gathered: Node, rank: int) -> Node:
        each = gathered.shape[0] // self._ranks
        return self._build.slice(gathered, 0, rank * each, each)

    def _at_once(self, sweep: Sweep) -> Node:
        value = super()._at_once(sweep)
        if value.op != "random" or not value.size:
            return value
        draws = self._gather(self._build.reshape(value, (1, value.size)))
        return self._build.reshape(self._from_rank(draws, 0), value.shape)

    def _join_strips(self, x: Node) -> Node:
        build, slabs, axis = self._build, self._slabs(x), self._sweeps.axes[x]
        short = max(slab.height for slab in slabs) - slabs[self._rank].height
        zeros = (0,) * x.rank
        own = build.pad(super()._join_strips(x), zeros, with_size(zeros, axis, short))
        everyone = self._gather(own)
        parts = [
            cut(build, self._from_rank(everyone, rank), Rows(axis, 0, slab.height))
            for rank, slab in enumerate(slabs)
        ]
        return join(build, parts, axis)

    def _moments_of_strips(self, strips: Sequence[Node], groups: int) -> Node:
        return self._gather(super()._moments_of_strips(strips, groups))

    def _readable(self, x: Node, sweep: Sweep) -> Sequence[Strip]:
        """This rank's strips, between the rows that its neighbours send."""
        slabs = self._slabs(x)
        needs = [sweep.rows_read(slab).get(x) for slab in self._slabs(sweep.target)]
        pairs = [(slab, need or slab) for slab, need in zip(slabs, needs, strict=True)]
        above = max(0, *(slab.start - need.start for slab, need in pairs))
        below = max(0, *(need.stop - slab.stop for slab, need in pairs))
        axis, start, stop = slabs[self._rank]
        if max(above, below) > min(slab.height for slab in slabs):
            return [Strip(all_rows(x, axis), self._joined(x))]
        strips = list(self._strips[x])
        if above + below and (x, above, below) not in self._edges:
            ends = Rows(axis, start, start + below), Rows(axis, stop - above, stop)
            own = [read(self._build, strips, rows) for rows in ends if rows.height]
            self._edges[x, above, below] = self._gather(join(self._build, own, axis))

        def sent_by(rank: int, first: int, rows: Rows) -> list[Strip]:
            if not (rows.height and 0 <= rank < self._ranks):
                return []
            edges = self._from_rank(self._edges[x, above, below], rank)
            return [Strip(rows, cut(self._build, edges, Rows(axis, first, first + rows.height)))]

        before = sent_by(self._rank - 1, below, Rows(axis, start - above, start))
        return [*before, *strips, *sent_by(self._rank + 1, 0, Rows(axis, stop, stop + below))]
