"""Finds the least splitting with which a graph fits its memory limit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from mlx_kiln.codegen.lower import lower
from mlx_kiln.codegen.program import Program
from mlx_kiln.compiler.choice import CHOOSING
from mlx_kiln.compiler.machines import UNLIMITED
from mlx_kiln.compiler.memory.expansions import sparing
from mlx_kiln.compiler.memory.footprint import Lifetimes, footprint
from mlx_kiln.compiler.memory.ladder import Ladder, Rung
from mlx_kiln.compiler.memory.schedule import scheduled
from mlx_kiln.compiler.options import Options
from mlx_kiln.errors import InputError
from mlx_kiln.ir import Graph
from mlx_kiln.passes.pipeline import PassRecord, run_passes
from mlx_kiln.passes.splitting.distribute import Distributor
from mlx_kiln.passes.splitting.split import Splitter
from mlx_kiln.settings import Settings

_TENSORS_ALIVE = 3
"""A layer's operand, its result and a shortcut."""


@dataclass(frozen=True)
class Candidate:
    """One way to run a graph, compiled to the end."""

    whole: Graph
    """Normalised, and not split."""
    split: PassRecord | None
    graph: Graph
    """As the last pass left it."""
    program: Program
    settings: Settings
    records: list[PassRecord]
    least_bytes: int
    """The peak if the executor waits wherever that helps."""

    @property
    def strips(self) -> Graph:
        """The graph that the choosing passes were given."""
        return self.split.graph if self.split else self.whole


def finished(
    whole: Graph, split: PassRecord | None, settings: Settings, options: Options
) -> Candidate:
    """Choose, fuse and lower a graph, or its strips if it was `split`."""
    records = [split] if split else []
    graph = run_passes(
        CHOOSING, split.graph if split else whole, settings, options.disable, records.append
    )
    program = program_of(graph, len(whole.outputs), settings)
    least = footprint(program, settings, limit=0).peak_bytes
    return Candidate(whole, split, graph, program, settings, records, least)


def program_of(graph: Graph, outputs: int, settings: Settings) -> Program:
    """The graph lowered and ordered. Outputs before the last `outputs` are strips, in order."""
    program, strips = lower(graph, settings), len(graph.outputs) - outputs
    if strips:
        return replace(program, outputs=program.outputs[strips:])
    return scheduled(program, settings)


def fitted(graph: Graph, settings: Settings, options: Options) -> Candidate:
    """The first candidate that fits. Without a limit from the user, the leanest will do."""
    settings = _with_cheap_scratch(graph, sparing(graph, settings))
    best = _Search(graph, settings, options).quickest()
    for leaner in _leaner(settings):
        if best.least_bytes > options.limit_bytes:
            found = _Search(graph, leaner, options).best()
            best = min(best, found, key=lambda candidate: candidate.least_bytes)
    if options.memory_limit is not None and best.least_bytes > options.limit_bytes:
        raise InputError(
            f"memory_limit={options.memory_limit!r} is too small at these shapes. The smallest "
            f"that works is {best.least_bytes} bytes ({math.ceil(best.least_bytes / 2**20)}MiB)"
        )
    return best


def _with_cheap_scratch(graph: Graph, settings: Settings) -> Settings:
    """Beside large tensors, more scratch goes unnoticed. Strips would hide how large they are."""
    name, machine = "conv.cheap_scratch_bytes", settings.machine
    largest = max((node.type.nbytes for node in graph.nodes if node.op == "conv"), default=0)
    room = max(machine.thresholds[name], _TENSORS_ALIVE * largest)
    return replace(settings, machine=machine.adapted(name, room))


def _leaner(settings: Settings) -> Iterator[Settings]:
    """First no weight is made larger than it came. Then no variant is left that takes scratch."""

    def overriding(name: str, value: int) -> Settings:
        machine = settings.machine
        thresholds = {**machine.thresholds, "packed.expanded_bytes": 0, name: value}
        overridden = machine.overridden | {name}
        machine = replace(machine, thresholds=thresholds, overridden=overridden)
        return replace(settings, machine=machine, estimates={})

    yield overriding("conv.resident_bytes", 0)
    direct = overriding("conv.winograd_channels", UNLIMITED)
    yield replace(direct, kernels="generated") if settings.kernels == "auto" else direct


class _Search:
    def __init__(self, graph: Graph, settings: Settings, options: Options) -> None:
        self._graph, self._settings, self._options = graph, settings, options
        group = options.group
        self._rank, self._ranks = (group.rank(), group.size()) if group else (0, 1)
        self._tried: dict[Rung, Candidate] = {}

    def quickest(self) -> Candidate:
        """Split only where an op is oversize, or among ranks."""
        return self._whole if self._may_be_whole else self._exact(next(self._ladder.rungs()))

    def best(self) -> Candidate:
        limit = self._options.limit_bytes
        if self._may_be_whole and self._whole.least_bytes <= limit:
            return self._whole
        rungs = []
        for rung in self._ladder.rungs():
            rungs.append(rung)
            if self._estimate(rung) <= limit and self._exact(rung).least_bytes <= limit:
                return self._exact(rung)
        best = self._whole if self._may_be_whole else self._exact(rungs[-1])
        for rung in reversed(rungs):
            if self._estimate(rung) < best.least_bytes:
                best = min(best, self._exact(rung), key=lambda candidate: candidate.least_bytes)
        return best

    @cached_property
    def _whole(self) -> Candidate:
        return finished(self._graph, None, self._settings, self._options)

    @cached_property
    def _may_be_whole(self) -> bool:
        return self._ranks == 1 and not self._ladder.has_oversize

    @cached_property
    def _ladder(self) -> Ladder:
        return Ladder(self._graph, self._settings, self._ranks)

    @cached_property
    def _fixed_bytes(self) -> int:
        return Lifetimes(self._whole.program, self._settings).fixed_bytes

    def _estimate(self, rung: Rung) -> int:
        return self._fixed_bytes + int(rung.peak)

    def _exact(self, rung: Rung) -> Candidate:
        """A rung, compiled. It never counts as needing less than the estimate that admits it."""
        if rung not in self._tried:
            # Under a limit, each rank plans for all, so that all come to the same rung.
            ranks = [self._rank] if self._options.memory_limit is None else range(self._ranks)
            by_rank = {rank: self._split(rung, rank) for rank in ranks}
            least = max(self._estimate(rung), *(each.least_bytes for each in by_rank.values()))
            self._tried[rung] = replace(by_rank[self._rank], least_bytes=least)
        return self._tried[rung]

    def _split(self, rung: Rung, rank: int) -> Candidate:
        counts = self._ladder.strip_counts(rung)
        how = (self._ladder.sweeps, rung.recomputed, lambda sweep: counts.get(sweep.target, 1))
        splitter = Distributor(*how, rank, self._ranks) if self._ranks > 1 else Splitter(*how)
        records: list[PassRecord] = []
        run_passes(
            {"split": lambda *_: splitter.run()}, self._graph, self._settings, (), records.append
        )
        return finished(self._graph, records[0], self._settings, self._options)
