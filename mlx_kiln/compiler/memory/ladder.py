"""Ways to split a graph, from the quickest to the leanest, found from estimates alone.

First the strips get thinner. Then, one at a time, a stored tensor is computed again instead: the
one that takes most off the peak for the least work. The ladder does not depend on the limit, so
the smallest limit that one search names is one that the next search meets.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property

from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.memory.cutting import Cutter
from mlx_kiln.compiler.memory.rungs import DOUBLINGS, Rung, treads
from mlx_kiln.compiler.memory.sizes import Sizes
from mlx_kiln.ir import Graph, Node
from mlx_kiln.passes.splitting.streams import Stream, grouped, one_by_one
from mlx_kiln.passes.splitting.sweeps import Sweep, Sweeps

_MAX_WORK = 8
"""As a multiple of the work of the whole graph."""
_MAX_PRODUCTS, _MAX_UNREPEATED_PRODUCTS = 3000, 4500
"""In the split graph, to bound the time that planning takes. A quicker plan is worth more of it."""
_WORTHWHILE = 0.93
"""A rung with more strips needs at most this share of the memory of the one before."""
_FINE_HALVINGS, _FINE_STEPS = 2, 4
"""The first halvings of the strips' size free the most, so they are taken in several steps."""
_WORTH_STREAMING = 0.8
"""With no limit, streams must bring the peak down to this share."""
_SHARPNESS = 4
"""Peaks are summed to this power, so that lowering one of several equal peaks counts."""
_AWAITED_SHARE = 4
"""A tensor above a strip's size over this is not left whole in the middle of a stream."""


class Ladder:
    """The rungs for one graph."""

    def __init__(self, graph: Graph, chooser: Chooser, ranks: int) -> None:
        self._graph, self._device, self._ranks = graph, chooser.device, ranks
        self._sizes = Sizes(graph, chooser)
        self._cutter = Cutter(self._sizes, ranks)
        # PyTorch's order of sums runs through each whole channel in turn.
        whole_ops = ("group_norm",) if self._device.settings.is_exact else ()
        self._sweeps = Sweeps(graph, whole_ops, self._sizes.epilogue_norms)
        outermost = Sweeps(graph, whole_ops, self._sizes.epilogue_norms, prefers_outermost=True)
        is_another = ranks == 1 and outermost.axes != self._sweeps.axes
        self._outermost = outermost if is_another else self._sweeps

    @property
    def weight_scratch(self) -> int:
        """The most that a layer makes of its weights at once."""
        return max(map(self._sizes.weight_scratch, self._graph.nodes), default=0)

    def streams(self, rung: Rung) -> list[Stream]:
        return rung.streams(self._cutter)

    @cached_property
    def first(self) -> Rung:
        """The quickest rung. It splits what is oversize, and streams large tensors if that pays.

        It goes along the outermost axis, such as a clip's time, unless that would carry too much
        and another needs less.
        """
        limit, size = self._device.threshold, self._device.threshold("memory.slab_bytes")
        plain = self._rung(self._sweeps, frozenset(), math.inf)
        if self._ranks > 1 or all(x.type.nbytes <= size for x in self._graph.nodes):
            return plain
        unstreamed = self._one_by_one(frozenset(), math.inf).peak
        rung, enough = self._flowing(self._outermost, size), _WORTH_STREAMING * unstreamed
        carried = max(x.cost.carried_bytes for x in rung.treads)
        is_poor = carried > limit("memory.carried_bytes") or rung.peak > enough
        if is_poor and self._outermost is not self._sweeps:
            rung = min(self._flowing(self._sweeps, size), rung, key=lambda x: x.peak)
        return rung if rung.peak <= enough else plain

    def rungs(self) -> Iterator[Rung]:
        """Yield them from the quickest to the leanest."""
        last = first = self.first
        yield first
        largest = max([self.weight_scratch, *map(self._sizes.bytes, self._graph.nodes)])
        start = min(largest / 2, first.strip_bytes)
        fine = [step / _FINE_STEPS for step in range(_FINE_HALVINGS * _FINE_STEPS)]
        coarse = range(DOUBLINGS + 1)
        recomputed: frozenset[Node] | None = frozenset()
        while recomputed is not None:
            sizes = [start / 2**x for x in (coarse if recomputed else sorted({*fine, *coarse}))]
            ways = dict.fromkeys([self._outermost] * (not recomputed) + [self._sweeps])
            most = _MAX_PRODUCTS if recomputed else _MAX_UNREPEATED_PRODUCTS
            rungs, most = [], max(most, 2 * first.products)
            for rung in (self._rung(way, recomputed, size) for size in sizes for way in ways):
                if rung.work > _MAX_WORK * first.work or rung.products > most:
                    continue
                rungs += [rung] * (rung.sweeps is self._sweeps)
                if rung.peak < (1 if rung.products < last.products else _WORTHWHILE) * last.peak:
                    yield (last := rung)
            if not (rungs and last.treads):
                break
            recomputed = self._one_more(min(rungs, key=_pressure))
        yield last.without_room()  # since estimates can be low

    def _one_more(self, rung: Rung) -> frozenset[Node] | None:
        at_peak = next(number for number, x in enumerate(rung.treads) if x.peak == rung.peak)
        made = {x.target for tread in rung.treads[: at_peak + 1] for x in tread.stream.sweeps}
        later = (x for tread in rung.treads[at_peak:] for x in tread.stream.sweeps)
        alive = dict.fromkeys(x for sweep in later for x in sweep.reads if x in made)
        # What flows through a stream is held a few rows at a time, as its operands would be.
        outlasting = {x for tread in rung.treads for x in tread.stream.kept | tread.stream.placed}
        optional = [x for x in alive if x in rung.sweeps.optional and x in outlasting]

        def worth(other: Rung) -> float:
            return (_pressure(rung) - _pressure(other)) / max(other.work - rung.work, 1)

        others = (
            self._rung(rung.sweeps, rung.recomputed | {x}, rung.strip_bytes) for x in optional
        )
        best = max(others, key=worth, default=None)
        return best.recomputed if best and worth(best) > 0 else None

    def _rung(self, sweeps: Sweeps, recomputed: frozenset[Node], size: float) -> Rung:
        """Return the rung on which no strip of any op, with its scratch, exceeds a size."""
        if self._ranks > 1:
            return self._one_by_one(recomputed, size)
        found = self._grouped(sweeps, recomputed, size, lambda x: self._cutter.extent(x)[0] > size)
        streams = [(stream, size if is_cut else math.inf) for stream, is_cut in found]
        return Rung(sweeps, recomputed, size, tuple(treads(sweeps, streams, self._cutter)))

    def _flowing(self, sweeps: Sweeps, size: float) -> Rung:
        """Return the rung that streams each tensor above a size, if it need never be whole."""
        order = sweeps.in_order()
        whole = sweeps.joined | {x for y in order for x in y.reads if not sweeps.flows(x, y)}
        large = {x for x in order if x.target not in whole and x.target.type.nbytes > size}
        found = self._grouped(sweeps, frozenset(), size, large.__contains__)
        streams = [(x, size if len(x.sweeps) > 1 else math.inf) for x, _ in found]
        return Rung(sweeps, frozenset(), size, tuple(treads(sweeps, streams, self._cutter)))

    def _one_by_one(self, recomputed: frozenset[Node], size: float) -> Rung:
        """Return the rung that finishes each sweep before it starts the next."""
        sweeps = self._sweeps
        streams = [(x, size) for x in one_by_one(sweeps.in_order(recomputed), lambda _: 1)]
        return Rung(sweeps, recomputed, size, tuple(treads(sweeps, streams, self._cutter)))

    def _grouped(
        self,
        sweeps: Sweeps,
        recomputed: frozenset[Node],
        size: float,
        is_large: Callable[[Sweep], bool],
    ) -> list[tuple[Stream, bool]]:
        def is_cut(sweep: Sweep) -> bool:
            return self._cutter.extent(sweep)[1] > 1 or is_large(sweep)

        least = min(size, self._device.threshold("memory.slab_bytes")) / _AWAITED_SHARE
        return grouped(sweeps, sweeps.in_order(recomputed), is_cut, least)


def _pressure(rung: Rung) -> float:
    return sum(float(tread.peak) ** _SHARPNESS for tread in rung.treads)
