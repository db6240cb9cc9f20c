"""Groups sweeps into streams, in which a strip goes through every layer before the next is made.

A stream ends where a tensor must be complete before its reader can start, as before a GroupNorm.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from mlx_kiln.ir import Node
from mlx_kiln.ir.rows import Rows, all_rows
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.passes.splitting.sweeps import Sweep, Sweeps


class Cut(NamedTuple):
    """How a sweep is divided."""

    height: int
    """The rows of a strip. The first and the last may have fewer."""
    bands: int = 1
    """The parts of each strip, along a second axis."""

    @staticmethod
    def evenly(rows: int, count: int) -> Cut:
        """Return about `count` strips. Multiples of 4 or 2 suit Winograd's tiles, and phases."""
        grain = next((n for n in (4, 2) if rows >= n * n * count), 1)
        return Cut(ceil_div(rows, count * grain) * grain)


@dataclass(frozen=True, eq=False)
class Stream:
    """Sweeps that are run together, operands first. Without `cuts`, each is made at once."""

    sweeps: tuple[Sweep, ...]
    kept: frozenset[Node] = frozenset()
    """The targets whose strips are all kept, for later sweeps."""
    placed: frozenset[Node] = frozenset()
    """The targets whose strips are written into one tensor as they are made."""
    cuts: Mapping[Node, Cut] = field(default_factory=dict)
    """By each sweep's target."""

    @cached_property
    def reads(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(x for sweep in self.sweeps for x in sweep.reads))


def one_by_one(order: Sequence[Sweep], count: Callable[[Sweep], int]) -> list[Stream]:
    """Return a stream for each sweep, of about `count` strips, which are all kept."""
    lone = (Stream((x,), frozenset([x.target] * x.stores)) for x in order)
    counts = (max(1, min(x.rows, count(x))) for x in order)
    return [
        replace(stream, cuts={x.target: Cut.evenly(x.rows, n)}) if n > 1 else stream
        for stream, x, n in zip(lone, order, counts, strict=True)
    ]


def grouped(
    sweeps: Sweeps, order: Sequence[Sweep], is_large: Callable[[Sweep], bool], least_bytes: float
) -> list[tuple[Stream, bool]]:
    """Return the streams in order, each with whether it is to be divided.

    Large sweeps are. So is a small one, as long as a tensor of the stream above `least_bytes`
    awaits a reader, since that would otherwise be held whole.
    """
    readers: dict[Node, list[Sweep]] = defaultdict(list)
    for sweep in order:
        for x in sweep.reads:
            readers[x].append(sweep)
    runs = list(_runs(sweeps, order, readers, is_large, least_bytes))
    cut = {sweep for run, is_cut in runs if is_cut for sweep in run}
    streams: list[tuple[Stream, bool]] = []
    in_strips: set[Node] = set()

    def stream_of(run: Sequence[Sweep]) -> Stream:
        inside, kept, placed = set(run), set(), set()
        # Strips that a lone sweep frees make room for its own, which are then joined.
        replaces_strips = len(run) == 1 and not in_strips.isdisjoint(run[0].reads)
        for x in (sweep.target for sweep in run if sweep.stores):
            later = [each for each in readers[x] if each not in inside]
            is_wanted_whole = later and not any(y in cut or x in y.measured for y in later)
            if (x in sweeps.joined and not replaces_strips) or (is_wanted_whole and len(run) > 1):
                placed.add(x)
            elif later or x in sweeps.joined:
                kept.add(x)
        return Stream(tuple(run), frozenset(kept), frozenset(placed))

    for run, is_cut in runs:
        parts = [run] if len(run) == 1 or _saves_memory(stream_of(run)) else [[x] for x in run]
        for stream in map(stream_of, parts):
            streams.append((stream, is_cut))
            in_strips |= stream.kept - sweeps.joined if is_cut else set()
    return streams


def _runs(
    sweeps: Sweeps,
    order: Sequence[Sweep],
    readers: Mapping[Node, list[Sweep]],
    is_large: Callable[[Sweep], bool],
    least_bytes: float,
) -> Iterator[tuple[list[Sweep], bool]]:
    """Yield the longest runs of divided sweeps, and each other sweep before or after its run."""
    members: dict[Node, Sweep] = {}
    waiting: dict[Node, Sweep] = {}
    awaited: set[Node] = set()

    def closed() -> Iterator[tuple[list[Sweep], bool]]:
        if members:
            yield list(members.values()), True
        yield from (([x], False) for x in waiting.values())
        for each in (members, waiting, awaited):
            each.clear()

    for sweep in order:
        x, fed = sweep.target, [y for y in sweep.reads if y in members]
        may_join = waiting.keys().isdisjoint(sweep.reads) and all(
            sweeps.flows(y, sweep) for y in fed
        )
        is_cut = sweep.rows > 1 and bool(is_large(sweep) or (may_join and fed and awaited))
        if not sweep.stores:
            yield from closed()
            yield [sweep], is_cut
        elif is_cut:
            yield from () if may_join else closed()
            members[x] = sweep
            awaited.update([x] if x.type.nbytes > least_bytes and readers[x] else [])
        elif fed or waiting:
            waiting[x] = sweep
        else:
            yield [sweep], False
        awaited.difference_update(y for y in fed if readers[y][-1] is sweep)
    yield from closed()


def _saves_memory(stream: Stream) -> bool:
    """Whether its sweeps one by one would hold more than the strips that it keeps in the end."""
    passing = sorted(x.target.type.nbytes for x in stream.sweeps if x.target not in stream.kept)
    return sum(passing[-2:]) > sum(x.type.nbytes for x in stream.kept)


class Pace(NamedTuple):
    """How a tensor's rows keep step with the others' of its stream, once that is under way."""

    rate: int
    """Its rows for each step of the whole stream."""
    carried: float
    """The rows that are held between two strips: its readers' halos, and their delays."""


def paces(sweeps: Sequence[Sweep]) -> dict[Node, Pace]:
    """Return the pace of each target of a stream."""
    rates = _rates(sweeps)
    leads: dict[Node, float] = {}
    tails: dict[Node, float] = {}
    for sweep in reversed(sweeps):
        assert sweep.axis is not None
        lead, edge = leads.setdefault(sweep.target, 0), sweep.rows // 2
        if not any(x in rates for x in sweep.reads):
            continue
        before = sweep.rows_read(Rows(sweep.axis, 0, edge))
        after = sweep.rows_read(all_rows(sweep.target, sweep.axis)._replace(start=edge))
        for x in rates.keys() & before.keys() & after.keys():
            place = (edge - lead) * rates[x] / rates[sweep.target]
            leads[x] = max(leads.get(x, -math.inf), before[x].stop - place)
            tails[x] = min(tails.get(x, math.inf), after[x].start - place)
    return {x: Pace(rate, max(0, leads[x] - tails.get(x, leads[x]))) for x, rate in rates.items()}


def _rates(sweeps: Sequence[Sweep]) -> dict[Node, int]:
    """Return whole numbers in the proportions of the targets' rows, leaving padding aside."""
    rows = {x.target: x.rows for x in sweeps}
    neighbours: dict[Node, list[Node]] = {x: [] for x in rows}
    for sweep in sweeps:
        for x in filter(rows.__contains__, sweep.reads):
            neighbours[x].append(sweep.target)
            neighbours[sweep.target].append(x)

    def connected(first: Node) -> Iterator[tuple[Node, int]]:
        found, queue = {first: Fraction(1)}, [first]
        for x in queue:
            for y in (y for y in neighbours[x] if y not in found):
                ratio = Fraction(round(max(rows[x], rows[y]) / min(rows[x], rows[y])))
                found[y] = found[x] * ratio if rows[y] > rows[x] else found[x] / ratio
                queue.append(y)
        unit = math.lcm(*(rate.denominator for rate in found.values()))
        return ((x, int(rate * unit)) for x, rate in found.items())

    rates: dict[Node, int] = {}
    for x in rows:
        rates |= {} if x in rates else dict(connected(x))
    return rates
