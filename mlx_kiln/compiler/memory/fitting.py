"""Finds the least splitting with which a graph fits its memory limit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from mlx_kiln.codegen.emit.writer import emit
from mlx_kiln.codegen.program import Program
from mlx_kiln.codegen.scheduling import Scheduler
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.memory.footprint import Memory
from mlx_kiln.compiler.memory.ladder import Ladder
from mlx_kiln.compiler.memory.needs import MemoryLimitError, Need
from mlx_kiln.compiler.memory.ordering import longest_branch_first
from mlx_kiln.compiler.memory.rungs import Rung
from mlx_kiln.compiler.memory.thrift import LADDERS, thriftier
from mlx_kiln.compiler.options import Options
from mlx_kiln.compiler.precedents import Precedents
from mlx_kiln.compiler.progress import Progress
from mlx_kiln.compiler.solution import Solution
from mlx_kiln.ir import Graph
from mlx_kiln.passes.pipeline import PassRecord, run_passes
from mlx_kiln.passes.splitting.distribute import Distributor
from mlx_kiln.passes.splitting.split import Splitter

_MOST_EFFORT = 1500
"""Products, over all the plans that are scheduled only to find the smallest limit."""


@dataclass(frozen=True)
class Candidate:
    """One way to run a graph, scheduled to the end. It has no text."""

    split: PassRecord | None
    graph: Graph
    """Its steps, as the last pass left them."""
    program: Program
    chooser: Chooser
    precedents: Precedents
    records: list[PassRecord]
    memory: Memory
    least_bytes: int
    """The peak if the executor waits wherever that helps."""

    def emitted(self, whole: Graph, limit: int) -> Solution:
        """Return it with its kernels written, and with the waits that a limit needs."""
        footprint = self.memory.footprint(self.program.steps, limit)
        return Solution(whole, self.graph, emit(self.program), footprint, self.chooser.device)


def candidate(whole: Graph, split: PassRecord | None, chooser: Chooser) -> Candidate:
    """Choose, fuse and schedule a graph, or its strips if it was `split`."""
    records = [split] if split else []
    graph = chooser.steps(split.graph if split else whole, records.append, is_split=bool(split))
    program, memory, least = ordered(graph, len(whole.outputs), chooser.scheduler)
    return Candidate(split, graph, program, chooser, chooser.precedents, records, memory, least)


def ordered(graph: Graph, outputs: int, scheduler: Scheduler) -> tuple[Program, Memory, int]:
    """Schedule a graph's steps in the leanest order, and return their memory and least peak.

    Outputs before the last `outputs` are strips, whose order is kept.
    """
    program, strips = scheduler.program(graph), len(graph.outputs) - outputs
    program = replace(program, outputs=program.outputs[strips:])
    memory = Memory(program, scheduler.device)
    orders = dict.fromkeys(
        [program.steps, program.steps if strips else longest_branch_first(program)]
    )
    peaks = {steps: memory.least_bytes(steps) for steps in orders}
    best = min(peaks, key=peaks.__getitem__)
    return replace(program, steps=best), memory, peaks[best]


def fitted(graph: Graph, chooser: Chooser, options: Options, progress: Progress) -> Candidate:
    """Return the first candidate that fits. Without a limit from the user, the leanest will do."""
    limit = options.limit_bytes
    searches = [
        _Search(graph, chooser.on(x), options, progress) for x in thriftier(graph, chooser.device)
    ]
    # An estimate needs the whole graph scheduled, which is wasted if the first rung fits.
    is_unbounded = options.memory_limit is None and not options.group
    tried: list[tuple[_Search, Rung | None]] = []
    for search in searches:
        for rung in search.rungs(only_first=search in searches[:-LADDERS]):
            is_likely = (is_unbounded and not tried) or search.estimate(rung) <= limit
            tried.append((search, rung))
            if is_likely and search.exact(rung).least_bytes <= limit:
                return search.exact(rung)
    best = _leanest(tried)
    if options.memory_limit is not None:
        raise MemoryLimitError(options.memory_limit, Need.of(best.program, best.least_bytes))
    return best


def _leanest(rungs: list[tuple[_Search, Rung | None]]) -> Candidate:
    """Schedule the rungs with the lowest estimates, within a budget, and return the best."""
    # Of two with equal estimates, the later has all its strips, and so is the likelier to meet it.
    (search, rung), *others = sorted(rungs, key=lambda x: -x[0].estimate(x[1]))[::-1]
    best, effort = search.exact(rung), rung.products if rung else 0
    for search, rung in others:
        if search.estimate(rung) >= best.least_bytes:
            break
        effort += 0 if search.has_scheduled(rung) or not rung else rung.products
        if search.has_scheduled(rung) or effort <= _MOST_EFFORT:
            best = min(best, search.exact(rung), key=lambda each: each.least_bytes)
    return best


class _Search:
    """The ways to split a graph under one chooser. The rung None stands for the whole graph."""

    def __init__(
        self, graph: Graph, chooser: Chooser, options: Options, progress: Progress
    ) -> None:
        self._progress = progress
        self._graph, self._chooser, self._options = graph, chooser, options
        group = options.group
        self._rank, self._ranks = (group.rank(), group.size()) if group else (0, 1)
        self._tried: dict[Rung, Candidate] = {}

    def rungs(self, *, only_first: bool) -> Iterator[Rung | None]:
        """Yield them from the quickest, which splits only among ranks and what is very large."""
        slab = self._chooser.device.threshold("memory.slab_bytes")
        is_small = all(x.type.nbytes <= slab for x in self._graph.nodes)
        may_be_whole = self._ranks == 1 and (is_small or not self._ladder.first.is_split)
        if may_be_whole and all(
            self._whole.memory.excess(x) <= 1 for x in self._whole.program.steps
        ):
            yield None
        elif only_first:
            yield self._ladder.first
        if not only_first:
            yield from self._ladder.rungs()

    def estimate(self, rung: Rung | None) -> int:
        whole = self._whole
        return whole.memory.fixed_bytes + int(rung.peak) if rung else whole.least_bytes

    def has_scheduled(self, rung: Rung | None) -> bool:
        return rung is None or rung in self._tried

    def exact(self, rung: Rung | None) -> Candidate:
        """Schedule a rung. Under a limit, it counts as needing at least its estimate."""
        if rung is None:
            return self._whole
        if rung not in self._tried and self._options.memory_limit is None:
            self._tried[rung] = self._split(rung, self._rank)
        elif rung not in self._tried:
            # Each rank plans for all, so that all come to the same rung.
            by_rank = [self._split(rung, rank) for rank in range(self._ranks)]
            least = max(self.estimate(rung), *(each.least_bytes for each in by_rank))
            self._tried[rung] = replace(by_rank[self._rank], least_bytes=least)
        return self._tried[rung]

    @cached_property
    def _whole(self) -> Candidate:
        return candidate(self._graph, None, self._chooser)

    @cached_property
    def _ladder(self) -> Ladder:
        return Ladder(self._graph, self._chooser, self._ranks)

    def _split(self, rung: Rung, rank: int) -> Candidate:
        how, chooser = (rung.sweeps, self._ladder.streams(rung)), self._chooser
        splitter = Distributor(*how, rank, self._ranks) if self._ranks > 1 else Splitter(*how)
        records: list[PassRecord] = []
        settings = chooser.device.settings
        run_passes({"split": lambda *_: splitter.run()}, self._graph, settings, (), records.append)
        if self._ladder.weight_scratch > rung.strip_bytes:  # those layers alone give way
            settings = settings.with_default("conv.transient_bytes", int(rung.strip_bytes))
            chooser = chooser.on(replace(chooser.device, settings=settings))
        self._progress.report(f"planning {rung.products} strips, to fit in memory")
        return candidate(self._graph, records[0], chooser)
