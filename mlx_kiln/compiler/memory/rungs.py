"""One way to split a graph into streams, with an estimate of the memory that each needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mlx_kiln.compiler.memory.cutting import MOST_STRIPS, Cost, Cutter
from mlx_kiln.ir import Node
from mlx_kiln.ir.table import is_view
from mlx_kiln.passes.splitting.streams import Stream
from mlx_kiln.passes.splitting.sweeps import Sweeps

DOUBLINGS = MOST_STRIPS.bit_length()
_MOST_JOINED = 4
"""The strips that one strip should read, halos aside."""


class Tread(NamedTuple):
    """A stream on a rung. Its bytes leave out the weights and the inputs."""

    stream: Stream
    strip_bytes: float
    may_loop: bool
    cost: Cost
    peak: float
    held: float
    """The peak if it freed nothing before its end, and without its own working memory."""


@dataclass(frozen=True, eq=False)
class Rung:
    """One way to split a graph, with its estimates."""

    sweeps: Sweeps
    recomputed: frozenset[Node]
    strip_bytes: float
    """What one strip of any op, with its scratch, should stay under."""
    treads: tuple[Tread, ...]

    @cached_property
    def peak(self) -> float:
        return max((x.peak for x in self.treads), default=0)

    @cached_property
    def work(self) -> float:
        return sum(x.cost.work for x in self.treads)

    @cached_property
    def products(self) -> int:
        return sum(x.cost.products for x in self.treads)

    @property
    def is_split(self) -> bool:
        return any(x.cost.cuts or x.cost.ranks > 1 for x in self.treads)

    def without_room(self) -> Rung:
        """Return the same rung, with no stream counted as far below its peak."""
        return replace(self, treads=tuple(x._replace(held=math.inf) for x in self.treads))

    def streams(self, cutter: Cutter) -> list[Stream]:
        """Return its streams. One far below the peak takes fewer strips than the rung would give.

        One near the peak relies on its operands being freed strip by strip, so those keep theirs.
        """
        choices: dict[Stream, list[Cost]] = {}
        needed_in_strips: set[Node] = set()
        for tread in reversed(self.treads):
            stream, roomy = tread.stream, list(self._roomy(tread, cutter))
            if not roomy:
                needed_in_strips.update(stream.reads)
            is_free = cutter.ranks == 1 and needed_in_strips.isdisjoint(stream.kept)
            choices[stream] = [tread.cost, *roomy * is_free]
        streams, counts = [], dict[Node, int]()
        for stream in (tread.stream for tread in self.treads):
            # No strip is left to gather from very many.
            least = max((counts.get(x, 1) for x in stream.reads), default=1) // _MOST_JOINED
            own, *coarser = choices[stream]
            cost = [own, *(x for x in coarser if x.strips >= least)][-1]
            counts |= dict.fromkeys(stream.kept, cost.strips)
            streams.append(replace(stream, cuts=cost.cuts))
        return streams

    def _roomy(self, tread: Tread, cutter: Cutter) -> Iterator[Cost]:
        """Yield ever coarser cuts that keep a stream below the peak, even if it frees nothing."""
        for doublings in range(DOUBLINGS):
            size = tread.strip_bytes * 2**doublings
            cost = cutter.cost(tread.stream, size, may_loop=tread.may_loop)
            if tread.held + cost.working_bytes + cost.carried_bytes <= self.peak:
                yield cost


def treads(
    sweeps: Sweeps, streams: Sequence[tuple[Stream, float]], cutter: Cutter
) -> Iterator[Tread]:
    """Follow what is alive through these streams, each given with the size of its strips."""
    last_read = {x: stream for stream, _ in streams for x in stream.reads}
    alive: dict[Node, float] = {}
    in_strips: set[Node] = set()
    for stream, size in streams:
        first, *rest = stream.sweeps
        may_loop = first.stores and not stream.kept and in_strips.isdisjoint(stream.reads)
        cost = cutter.cost(stream, size, may_loop=may_loop)
        ending = (x for x in stream.reads if last_read[x] is stream)
        dying = sum(alive.pop(x, 0) for x in ending if not sweeps.graph.is_output(x))
        made = {x: x.type.nbytes / cost.ranks for x in stream.kept | stream.placed}
        if not rest and all(map(is_view, first.nodes)):
            made = {x: min(made[x], dying) for x in made}
        kept, placed = (sum(made[x] for x in xs) for xs in (stream.kept, stream.placed))
        # Strips of the result take the place of the strips that are read for the last time.
        own = max(dying, kept * (1 - 1 / cost.strips)) + placed * bool(cost.cuts)
        busy = cost.working_bytes + cost.carried_bytes
        if cost.strips * cost.ranks > 1 and (joined := stream.kept & sweeps.joined):
            made = {x: x.type.nbytes for x in joined}
            own = max(own, 2 * sum(made.values()) - busy)
        others = sum(alive.values())
        held = others + max(dying + sum(made.values()), own)
        yield Tread(stream, size, may_loop, cost, others + own + busy, held)
        alive |= made
        in_strips |= stream.kept - sweeps.joined if cost.cuts else set()
