"""Takes a graph through the passes and codegen, split as little as its memory limit allows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from mlx_kiln.codegen.lower import Program, lower
from mlx_kiln.errors import InputError
from mlx_kiln.ir import Graph, Settings
from mlx_kiln.passes.distribute import Distributor
from mlx_kiln.passes.pipeline import PASSES, PassRecord, optimise, run_pass
from mlx_kiln.passes.split import Splitter
from mlx_kiln.runtime.memory.footprint import Lifetimes, footprint
from mlx_kiln.runtime.memory.ladder import Ladder, Rung, oversize
from mlx_kiln.runtime.memory.schedule import scheduled
from mlx_kiln.runtime.options import Options

_NAMES = tuple(PASSES)
_BEFORE_SPLITTING = _NAMES[: _NAMES.index("fuse")]
_AFTER_SPLITTING = _NAMES[len(_BEFORE_SPLITTING) :]


@dataclass(frozen=True)
class Fitted:
    whole: Graph
    """Optimised, and not split."""
    graph: Graph
    program: Program
    records: list[PassRecord]
    least_bytes: int
    """The peak if the executor waits wherever that helps."""


def fit(
    graph: Graph, settings: Settings, options: Options, observe: Callable[[PassRecord], None]
) -> Fitted:
    """Without a limit from the user, the device's working set is one that may be missed."""
    graph = optimise(graph, settings, (*options.disable, *_AFTER_SPLITTING), observe)
    best = _Search(graph, settings, options).best()
    if options.memory_limit is not None and best.least_bytes > options.limit_bytes:
        raise InputError(
            f"memory_limit={options.memory_limit!r} is too small at these shapes. The smallest "
            f"that works is {best.least_bytes} bytes ({math.ceil(best.least_bytes / 2**20)}MiB)"
        )
    for record in best.records:
        observe(record)
    return best


def program_of(graph: Graph, outputs: int, settings: Settings) -> Program:
    """Any outputs before the last `outputs` are strips, which are there to fix the order."""
    program, strips = lower(graph, settings), len(graph.outputs) - outputs
    if strips:
        return replace(program, outputs=program.outputs[strips:])
    return scheduled(program, settings)


class _Search:
    def __init__(self, graph: Graph, settings: Settings, options: Options) -> None:
        self._graph, self._settings, self._options = graph, settings, options
        group = options.group
        self._rank, self._ranks = (group.rank(), group.size()) if group else (0, 1)
        self._whole = self._finished(graph, [])
        self._tried: dict[Rung, Fitted] = {}

    def best(self) -> Fitted:
        """The first that fits, or else the leanest."""
        limit = self._options.limit_bytes
        is_oversize = any(oversize(node, self._settings) > 1 for node in self._graph.nodes)
        may_be_whole = self._ranks == 1 and not is_oversize
        if may_be_whole and self._whole.least_bytes <= limit:
            return self._whole
        rungs = []
        for rung in self._ladder.rungs():
            rungs.append(rung)
            if self._estimate(rung) <= limit and self._exact(rung).least_bytes <= limit:
                return self._exact(rung)
        best = self._whole if may_be_whole else self._exact(rungs[-1])
        for rung in reversed(rungs):
            if self._estimate(rung) < best.least_bytes:
                best = min(best, self._exact(rung), key=lambda fitted: fitted.least_bytes)
        return best

    @cached_property
    def _ladder(self) -> Ladder:
        return Ladder(self._graph, self._settings, self._ranks)

    @cached_property
    def _fixed_bytes(self) -> int:
        return Lifetimes(self._whole.program, self._settings).fixed_bytes

    def _estimate(self, rung: Rung) -> int:
        return self._fixed_bytes + int(rung.peak)

    def _exact(self, rung: Rung) -> Fitted:
        """A rung is tried only if its estimate fits, so it never counts as needing less."""
        if rung not in self._tried:
            # Under a limit, each rank plans for all, so that all come to the same rung.
            ranks = [self._rank] if self._options.memory_limit is None else range(self._ranks)
            by_rank = {rank: self._split(rung, rank) for rank in ranks}
            least = max(self._estimate(rung), *(each.least_bytes for each in by_rank.values()))
            self._tried[rung] = replace(by_rank[self._rank], least_bytes=least)
        return self._tried[rung]

    def _split(self, rung: Rung, rank: int) -> Fitted:
        count = partial(self._ladder.strips, strip_bytes=rung.strip_bytes)
        how = (self._ladder.sweeps, rung.recomputed, count)
        splitter = Distributor(*how, rank, self._ranks) if self._ranks > 1 else Splitter(*how)
        records: list[PassRecord] = []
        graph = run_pass(
            "split", lambda *_: splitter.run(), self._graph, self._settings, records.append
        )
        return replace(self._finished(graph, records), whole=self._whole.graph)

    def _finished(self, graph: Graph, records: list[PassRecord]) -> Fitted:
        settings, skipped = self._settings, (*self._options.disable, *_BEFORE_SPLITTING)
        graph = optimise(graph, settings, skipped, records.append)
        program = program_of(graph, len(self._graph.outputs), settings)
        least = footprint(program, settings, limit=0).peak_bytes
        return Fitted(graph, graph, program, records, least)
