"""Ways to split a graph, from the quickest to the leanest, found from estimates alone.

First the strips get thinner. Then, one at a time, a stored tensor is computed again instead: the
one that takes most off the peak for the least work. The ladder does not depend on the limit, so
the smallest limit that one search names is one that the next search meets.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mlx_kiln.codegen.variant import variants_for, work_of
from mlx_kiln.compiler.candidates import BEFORE_FUSION, refusals
from mlx_kiln.compiler.choice import Chooser, Price
from mlx_kiln.ir import OPS, Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.rows import all_rows
from mlx_kiln.ir.table import is_view, multiplies
from mlx_kiln.passes.splitting.sweeps import Sweep, Sweeps, divided

_MAX_STRIPS = 64
_DOUBLINGS = _MAX_STRIPS.bit_length()
_MOST_JOINED = 4
"""The strips that one strip should read, halos aside."""
_MIN_ROWS = 2
_MAX_WORK = 8
"""As a multiple of the work of the whole graph."""
_MAX_PRODUCTS = 3000
"""In the split graph. It bounds the time that planning takes."""
_WORTHWHILE = 0.93
"""Each rung needs at most this share of the memory of the one before."""
_SHARPNESS = 4
"""Peaks are summed to this power, so that lowering one of several equal peaks counts."""


@dataclass(frozen=True)
class Rung:
    """One way to split a graph, with its estimates."""

    recomputed: frozenset[Node]
    strip_bytes: float
    """What one strip of any op, with its scratch, should stay under."""
    peaks: tuple[float, ...]
    """The estimate for each sweep, without weights and inputs."""
    held: tuple[float, ...]
    """The same, if it freed nothing before its end, and without its own working memory."""
    work: float
    products: int

    @property
    def peak(self) -> float:
        return max(self.peaks, default=0)


class _Cost(NamedTuple):
    ranks: int
    """That share the sweep."""
    strips: int
    """On each of them."""
    working_bytes: float
    work: float


class Ladder:
    """The rungs for one graph. Variants are taken to be those that the whole graph would get."""

    def __init__(self, graph: Graph, chooser: Chooser, ranks: int) -> None:
        self._graph, self._device, self._ranks = graph, chooser.device, ranks
        self._prices: dict[Node, Price] = {}
        self._scratch: dict[Node, int | None] = {}
        around = chooser.regions(graph)
        for node in (x for x in graph.nodes if x.op in BEFORE_FUSION):
            if (choice := chooser.choose(node, around)) and (region := around(node)):
                self._prices[node] = chooser.price(region, variants_for(node.op)[choice.variant])
        self._costs: dict[tuple[tuple[Node, ...], float], _Cost] = {}
        self._computed = [node for node in graph.nodes if not node.is_constant]

    @cached_property
    def sweeps(self) -> Sweeps:
        # PyTorch's order of sums runs through each whole channel in turn.
        return Sweeps(self._graph, ("group_norm",) if self._device.settings.is_exact else ())

    def _oversize(self, node: Node) -> float:
        """Return how many times too large an op is for one buffer, one launch or its scratch."""
        if node in self._prices:
            return self._prices[node].excess
        if kind_of(node) in (Kind.INDEX_MAP, None):
            return 0
        limit = self._device.threshold
        by_bytes = node.type.nbytes / max(1, limit("memory.buffer_bytes"))
        return max(by_bytes, 2 * multiplies(node) / max(1, limit("launch.flops")))

    def strip_counts(self, rung: Rung) -> dict[Node, int]:
        """For each sweep's target. A sweep far below the peak takes fewer than the rung would give.

        One near the peak relies on its operands being freed strip by strip, so those keep theirs.
        """
        sweeps = [sweep for sweep, _ in self._in_order(rung.recomputed)]
        counts = {sweep.target: self._cost(sweep, rung.strip_bytes).strips for sweep in sweeps}
        if self._ranks > 1:
            return counts
        fewest = dict(counts)
        needed_in_strips: set[Node] = set()
        for sweep, held in reversed(list(zip(sweeps, rung.held, strict=True))):
            costs = (self._cost(sweep, rung.strip_bytes * 2**n) for n in range(_DOUBLINGS))
            # Counts with which it stays under the peak even if it frees nothing as it goes.
            roomy = [cost.strips for cost in costs if held + cost.working_bytes <= rung.peak]
            if not roomy:
                needed_in_strips.update(sweep.reads)
            elif sweep.target not in needed_in_strips:
                fewest[sweep.target] = min(roomy)
        for sweep in sweeps:  # no strip is left to gather from very many
            read = max((fewest.get(x, 1) for x in sweep.reads), default=1)
            least = min(counts[sweep.target], read // _MOST_JOINED)
            fewest[sweep.target] = max(fewest[sweep.target], least)
        return fewest

    def rungs(self) -> Iterator[Rung]:
        """From the quickest to the leanest. The first splits only what is oversize."""
        last = first = self._rung(frozenset(), math.inf)
        yield first
        largest = max((self._bytes(node, 1) for node in self._computed), default=0)
        sizes = [largest / 2**halvings for halvings in range(1, _DOUBLINGS + 2)]
        recomputed: frozenset[Node] | None = frozenset()
        while recomputed is not None:
            rungs = [self._rung(recomputed, size) for size in sizes]
            rungs = [r for r in rungs if r.work <= _MAX_WORK * first.work]
            rungs = [r for r in rungs if r.products <= _MAX_PRODUCTS]
            for rung in rungs:
                if rung.peak < _WORTHWHILE * last.peak:
                    yield (last := rung)
            recomputed = self._one_more(min(rungs, key=_pressure)) if rungs and last.peaks else None
        # Estimates can be low, so the leanest comes again with no sweep counted as far below it.
        yield replace(last, held=(math.inf,) * len(last.held))

    def _one_more(self, rung: Rung) -> frozenset[Node] | None:
        sweeps = self._in_order(rung.recomputed)
        at_peak = rung.peaks.index(rung.peak)
        made = {sweep.target for sweep, _ in sweeps[: at_peak + 1]}
        alive = dict.fromkeys(x for sweep, _ in sweeps[at_peak:] for x in sweep.reads if x in made)
        optional = [x for x in alive if x in self.sweeps.optional]

        def worth(other: Rung) -> float:
            return (_pressure(rung) - _pressure(other)) / max(other.work - rung.work, 1)

        others = (self._rung(rung.recomputed | {x}, rung.strip_bytes) for x in optional)
        best = max(others, key=worth, default=None)
        return best.recomputed if best and worth(best) > 0 else None

    def _in_order(self, recomputed: frozenset[Node]) -> list[tuple[Sweep, bool]]:
        """Each sweep, and whether it stores its target or only takes its moments."""
        stored, found = self.sweeps.stored(recomputed), []
        for node in self._computed:
            if node.op == "group_norm" and node.inputs[0] not in stored:
                found.append((self.sweeps.of(node.inputs[0], stored), False))
            if node in stored:
                found.append((self.sweeps.of(node, stored), True))
        return found

    def _rung(self, recomputed: frozenset[Node], strip_bytes: float) -> Rung:
        sweeps = self._in_order(recomputed)
        last_read = {x: sweep for sweep, _ in sweeps for x in sweep.reads}
        alive: dict[Node, int] = {}
        peaks, held, work, products = [], [], 0.0, 0
        for sweep, stores in sweeps:
            target, cost = sweep.target, self._cost(sweep, strip_bytes)
            ending = [x for x in sweep.reads if last_read[x] is sweep]
            dying = sum(alive.pop(x, 0) for x in ending if x not in self.sweeps.graph.outputs)
            made = stores * target.type.nbytes // cost.ranks
            if all(map(is_view, sweep.nodes)):
                made = min(made, dying)
            # Strips of the result take the place of the strips that are read for the last time.
            own = max(dying, made * (1 - 1 / cost.strips)) + cost.working_bytes
            if cost.strips * cost.ranks > 1 and target in self.sweeps.joined:
                made *= cost.ranks
                own = max(own, 2 * made)
            peaks.append(sum(alive.values()) + own)
            held.append(sum(alive.values()) + max(dying + made, own - cost.working_bytes))
            if stores:
                alive[target] = made
            work += cost.work
            products += cost.strips * sum(traits(node).costly for node in sweep.nodes)
        return Rung(recomputed, strip_bytes, tuple(peaks), tuple(held), work, products)

    def _cost(self, sweep: Sweep, strip_bytes: float) -> _Cost:
        key = (sweep.nodes, strip_bytes)
        if key not in self._costs:
            ranks = self._ranks if sweep.rows >= self._ranks else 1
            count = self._count(sweep, strip_bytes) if ranks == self._ranks else 1
            strips = math.ceil(count / ranks)
            shares = self._shares(sweep, min(sweep.rows, ranks * strips))
            sizes = {node: self._bytes(node, share) for node, share in shares.items()}
            working = max(
                size + (traits(node).costly) * shares.get(x, 0) * x.type.nbytes * bool(sizes.get(x))
                for node, size in sizes.items()
                for x in node.inputs[:1] or (node,)
            )
            work = sum(share * (self._flops(node) + node.size) for node, share in shares.items())
            self._costs[key] = _Cost(ranks, strips, working, strips * work)
        return self._costs[key]

    def _count(self, sweep: Sweep, strip_bytes: float) -> int:
        rows, count = sweep.rows, 1
        most = min(_MAX_STRIPS, rows // _MIN_ROWS)
        while 2 * count <= most and any(
            self._bytes(x, 1 / count) > strip_bytes for x in sweep.nodes
        ):
            count *= 2
        needed = max(self._oversize(node) for node in sweep.nodes)
        return max(count, min(rows, 2 ** math.ceil(math.log2(max(1, needed)))))

    def _shares(self, sweep: Sweep, strips: int) -> dict[Node, float]:
        """How much of each node a middle strip computes, halo included."""
        if sweep.axis is None or strips == 1:
            return dict.fromkeys(sweep.nodes, 1.0)
        parts = sweep.parts(divided(all_rows(sweep.target, sweep.axis), strips)[strips // 2])
        return {
            node: sum(rows.height / node.shape[rows.axis] for rows, _ in pieces)
            for node, pieces in parts.items()
        }

    def _bytes(self, node: Node, share: float) -> float:
        """What a share of an op allocates."""
        if node.op not in OPS or is_view(node):
            return 0
        if node in self._prices:
            return share * (node.type.nbytes + self._prices[node].scratch_bytes)
        if node not in self._scratch:
            self._scratch[node] = self._stock_scratch(node)
        scratch = self._scratch[node]
        is_gathered = scratch is None and kind_of(node) is Kind.INDEX_MAP
        return 0 if is_gathered else share * (node.type.nbytes + (scratch or 0))

    def _stock_scratch(self, node: Node) -> int | None:
        """None for a node that a generated kernel will do."""
        if kind_of(node) is Kind.ANCHOR:
            is_generated = any(
                x.is_generated and not why for x, why in refusals(node, self._device).items()
            )
        else:
            is_generated = self._device.settings.kernels != "stock" or node.op == "upsample"
        return None if is_generated else sum(x.scratch_bytes for x in work_of(node, self._device))

    def _flops(self, node: Node) -> float:
        return self._prices[node].flops if node in self._prices else 2 * multiplies(node)


def _pressure(rung: Rung) -> float:
    return sum(float(peak) ** _SHARPNESS for peak in rung.peaks)
