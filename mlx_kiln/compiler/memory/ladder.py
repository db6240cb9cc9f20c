"""Ways to split a graph, from the quickest to the leanest, found from estimates alone.

First the strips get thinner. Then, one at a time, a stored tensor is computed again instead: the
one that takes most off the peak for the least work. The ladder does not depend on the limit, so
the smallest limit that one search names is one that the next search meets.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.memory.cutting import MOST_STRIPS, Cost, Cutter
from mlx_kiln.compiler.memory.sizes import Sizes
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.table import is_view
from mlx_kiln.passes.splitting.streams import Stream, grouped, one_by_one
from mlx_kiln.passes.splitting.sweeps import Sweep, Sweeps

_DOUBLINGS = MOST_STRIPS.bit_length()
_MOST_JOINED = 4
"""The strips that one strip should read, halos aside."""
_MAX_WORK = 8
"""As a multiple of the work of the whole graph."""
_MAX_PRODUCTS, _MAX_UNREPEATED_PRODUCTS = 3000, 4500
"""In the split graph, to bound the time that planning takes. A quicker plan is worth more of it."""
_WORTHWHILE = 0.93
"""A rung with more strips needs at most this share of the memory of the one before."""
_WORTH_STREAMING = 0.8
"""With no limit, streams must bring the peak down to this share."""
_SHARPNESS = 4
"""Peaks are summed to this power, so that lowering one of several equal peaks counts."""
_AWAITED_SHARE = 4
"""A tensor above a strip's size over this is not left whole in the middle of a stream."""


class _Stage(NamedTuple):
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
    stages: tuple[_Stage, ...]

    @cached_property
    def peak(self) -> float:
        return max((x.peak for x in self.stages), default=0)

    @cached_property
    def work(self) -> float:
        return sum(x.cost.work for x in self.stages)

    @cached_property
    def products(self) -> int:
        return sum(x.cost.products for x in self.stages)

    @property
    def is_split(self) -> bool:
        return any(x.cost.cuts or x.cost.ranks > 1 for x in self.stages)


class Ladder:
    """The rungs for one graph."""

    def __init__(self, graph: Graph, chooser: Chooser, ranks: int) -> None:
        self._graph, self._device, self._ranks = graph, chooser.device, ranks
        self._sizes = Sizes(graph, chooser)
        self._cutter = Cutter(self._sizes, ranks)
        # PyTorch's order of sums runs through each whole channel in turn.
        whole_ops = ("group_norm",) if self._device.settings.is_exact else ()
        self._sweeps = Sweeps(graph, whole_ops)
        outermost = Sweeps(graph, whole_ops, prefers_outermost=True)
        is_another = ranks == 1 and outermost.axes != self._sweeps.axes
        self._outermost = outermost if is_another else self._sweeps

    @property
    def weight_scratch(self) -> int:
        """The most that a layer makes of its weights at once."""
        return max(map(self._sizes.weight_scratch, self._graph.nodes), default=0)

    def streams(self, rung: Rung) -> list[Stream]:
        """Return a rung's streams. One far below the peak takes fewer strips than the rung gives.

        One near the peak relies on its operands being freed strip by strip, so those keep theirs.
        """
        chosen: dict[Stream, Cost] = {}
        needed_in_strips: set[Node] = set()
        for stage in reversed(rung.stages):
            stream, roomy = stage.stream, list(self._roomy(stage, rung.peak))
            if not roomy:
                needed_in_strips.update(x for sweep in stream.sweeps for x in sweep.reads)
            is_free = roomy and self._ranks == 1 and needed_in_strips.isdisjoint(stream.kept)
            chosen[stream] = roomy[-1] if is_free else stage.cost
        counts: dict[Node, int] = {}
        for stage in rung.stages:  # no strip is left to gather from very many
            stream = stage.stream
            read = max((counts.get(x, 1) for y in stream.sweeps for x in y.reads), default=1)
            if chosen[stream].strips < read // _MOST_JOINED:
                enough = [
                    x for x in self._roomy(stage, rung.peak) if x.strips >= read // _MOST_JOINED
                ]
                chosen[stream] = enough[-1] if enough else stage.cost
            counts |= dict.fromkeys(stream.kept, chosen[stream].strips)
        return [replace(x.stream, cuts=chosen[x.stream].cuts) for x in rung.stages]

    def _roomy(self, stage: _Stage, peak: float) -> Iterator[Cost]:
        """Yield ever coarser cuts that keep a stream below `peak`, even if it frees nothing."""
        for doublings in range(_DOUBLINGS):
            size = stage.strip_bytes * 2**doublings
            cost = self._cutter.cost(stage.stream, size, may_loop=stage.may_loop)
            if stage.held + cost.working_bytes + cost.carried_bytes <= peak:
                yield cost

    @cached_property
    def first(self) -> Rung:
        """The quickest rung. It splits what is oversize, and streams large tensors if that pays.

        It goes along the outermost axis, such as a clip's time, unless too much would be carried.
        """
        limit, size = self._device.threshold, self._device.threshold("memory.slab_bytes")
        plain = self._rung(self._sweeps, frozenset(), math.inf)
        if self._ranks > 1 or all(x.type.nbytes <= size for x in self._graph.nodes):
            return plain
        unstreamed = self._rung(self._sweeps, frozenset(), math.inf, is_streamed=False).peak
        for sweeps in dict.fromkeys((self._outermost, self._sweeps)):
            rung = self._rung(sweeps, frozenset(), size, only_flowing=True)
            carried = max(x.cost.carried_bytes for x in rung.stages)
            is_bearable = carried <= limit("memory.carried_bytes") or sweeps is self._sweeps
            if is_bearable and rung.peak <= _WORTH_STREAMING * unstreamed:
                return rung
        return plain

    def rungs(self) -> Iterator[Rung]:
        """Yield them from the quickest to the leanest."""
        last = first = self.first
        yield first
        largest = max([self.weight_scratch, *map(self._sizes.bytes, self._graph.nodes)])
        start = min(largest / 2, first.strip_bytes)
        sizes = [start / 2**halvings for halvings in range(_DOUBLINGS + 1)]
        recomputed: frozenset[Node] | None = frozenset()
        while recomputed is not None:
            ways = dict.fromkeys([self._outermost] * (not recomputed) + [self._sweeps])
            rungs, most = [], _MAX_PRODUCTS if recomputed else _MAX_UNREPEATED_PRODUCTS
            for rung in (self._rung(way, recomputed, size) for size in sizes for way in ways):
                if rung.work <= _MAX_WORK * first.work and rung.products <= max(
                    most, 2 * first.products
                ):
                    rungs += [rung] * (rung.sweeps is self._sweeps)
                    share = 1 if rung.products < last.products else _WORTHWHILE
                    if rung.peak < share * last.peak:
                        yield (last := rung)
            recomputed = (
                self._one_more(min(rungs, key=_pressure)) if rungs and last.stages else None
            )
        # Estimates can be low, so the leanest comes again with no stream counted as far below it.
        yield replace(last, stages=tuple(x._replace(held=math.inf) for x in last.stages))

    def _one_more(self, rung: Rung) -> frozenset[Node] | None:
        at_peak = next(number for number, x in enumerate(rung.stages) if x.peak == rung.peak)
        made = {x.target for stage in rung.stages[: at_peak + 1] for x in stage.stream.sweeps}
        later = (x for stage in rung.stages[at_peak:] for x in stage.stream.sweeps)
        alive = dict.fromkeys(x for sweep in later for x in sweep.reads if x in made)
        # What flows through a stream is held a few rows at a time, as its operands would be.
        outlasting = {x for stage in rung.stages for x in stage.stream.kept | stage.stream.placed}
        optional = [x for x in alive if x in rung.sweeps.optional and x in outlasting]

        def worth(other: Rung) -> float:
            return (_pressure(rung) - _pressure(other)) / max(other.work - rung.work, 1)

        others = (
            self._rung(rung.sweeps, rung.recomputed | {x}, rung.strip_bytes) for x in optional
        )
        best = max(others, key=worth, default=None)
        return best.recomputed if best and worth(best) > 0 else None

    def _largeness(
        self, sweeps: Sweeps, order: list[Sweep], size: float, only_flowing: bool
    ) -> Callable[[Sweep], bool]:
        """Return whether a sweep must be divided. With `only_flowing`, few are but the oversize."""
        held = {x for y in order for x in y.reads if not sweeps.flows(x, y)} if only_flowing else ()

        def is_large(sweep: Sweep) -> bool:
            allocated, oversize = self._cutter.extent(sweep)
            if only_flowing:
                flows = sweep.target not in held and sweep.target not in sweeps.joined
                allocated = sweep.target.type.nbytes * flows
            return oversize > 1 or allocated > size

        return is_large

    def _rung(
        self,
        sweeps: Sweeps,
        recomputed: frozenset[Node],
        size: float,
        *,
        only_flowing: bool = False,
        is_streamed: bool = True,
    ) -> Rung:
        order = sweeps.in_order(recomputed)
        if self._ranks > 1 or not is_streamed:
            streams = [(x, True) for x in one_by_one(order, lambda _: 1)]
        else:
            is_large = self._largeness(sweeps, order, size, only_flowing)
            least = min(size, self._device.threshold("memory.slab_bytes")) / _AWAITED_SHARE
            streams = grouped(sweeps, order, is_large, least)
        last_read = {x: stream for stream, _ in streams for y in stream.sweeps for x in y.reads}
        alive: dict[Node, float] = {}
        in_strips: set[Node] = set()
        stages = []
        for stream, is_cut in streams:
            reads = {x for sweep in stream.sweeps for x in sweep.reads}
            is_lone = len(stream.sweeps) == 1
            own_size = size if is_cut and not (only_flowing and is_lone) else math.inf
            may_loop = not stream.kept and stream.sweeps[0].stores and in_strips.isdisjoint(reads)
            cost = self._cutter.cost(stream, own_size, may_loop=may_loop and self._ranks == 1)
            ending = [x for x in reads if last_read[x] is stream and not self._graph.is_output(x)]
            dying = sum(alive.pop(x, 0) for x in ending)
            made = {x: x.type.nbytes / cost.ranks for x in stream.kept | stream.placed}
            if is_lone and all(map(is_view, stream.sweeps[0].nodes)):
                made = {x: min(size, dying) for x, size in made.items()}
            kept, placed = (sum(made[x] for x in xs) for xs in (stream.kept, stream.placed))
            # Strips of the result take the place of the strips that are read for the last time.
            own = max(dying, kept * (1 - 1 / cost.strips)) + placed * bool(cost.cuts)
            busy = cost.working_bytes + cost.carried_bytes
            if cost.strips * cost.ranks > 1 and (joined := stream.kept & sweeps.joined):
                made = {x: x.type.nbytes for x in joined}
                own = max(own, 2 * sum(made.values()) - busy)
            others = sum(alive.values())
            held = others + max(dying + sum(made.values()), own)
            stages.append(_Stage(stream, own_size, may_loop, cost, others + own + busy, held))
            alive |= made
            in_strips |= stream.kept - sweeps.joined if cost.cuts else set()
        return Rung(sweeps, recomputed, size, tuple(stages))


def _pressure(rung: Rung) -> float:
    return sum(float(stage.peak) ** _SHARPNESS for stage in rung.stages)
