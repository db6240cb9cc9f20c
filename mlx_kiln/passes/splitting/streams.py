"""Groups sweeps into streams, in which a strip goes through every layer before the next is made.

A stream ends where a tensor must be complete before its reader can start, as before a GroupNorm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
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


def one_by_one(order: Sequence[Sweep], count: Callable[[Sweep], int]) -> list[Stream]:
    """Return a stream for each sweep, of about `count` strips, which are all kept."""
    lone = (Stream((x,), frozenset([x.target] * x.stores)) for x in order)
    counts = (max(1, min(x.rows, count(x))) for x in order)
    return [
        replace(stream, cuts={x.target: Cut.evenly(x.rows, n)}) if n > 1 else stream
        for stream, x, n in zip(lone, order, counts, strict=True)
    ]


def grouped(
    sweeps: Sweeps,
    order: Sequence[Sweep],
    is_large: Callable[[Sweep], bool],
    least_bytes: float,
) -> list[tuple[Stream, bool]]:
    """Return the streams in order, each with whether it is to be divided.

    Large sweeps are. So is a small one, as long as a tensor of the stream above `least_bytes`
    awaits a reader, since that would otherwise be held whole.
    """
    readers: dict[Node, list[Sweep]] = {}
    for sweep in order:
        for x in sweep.reads:
            readers.setdefault(x, []).append(sweep)
    groups: list[tuple[list[Sweep], bool]] = []
    members: dict[Node, Sweep] = {}
    waiting: dict[Node, Sweep] = {}
    awaited: set[Node] = set()

    def close() -> None:
        groups.extend([(list(members.values()), True)] * bool(members))
        groups.extend(([x], False) for x in waiting.values())
        for each in (members, waiting, awaited):
            each.clear()

    for sweep in order:
        fed = [x for x in sweep.reads if x in members]
        may_join = sweep.stores and not any(x in waiting for x in sweep.reads)
        may_join = may_join and all(sweeps.flows(x, sweep) for x in fed)
        if sweep.rows > 1 and (is_large(sweep) or (may_join and fed and awaited)):
            if not may_join:
                close()
            members[sweep.target] = sweep
            if sweep.target.type.nbytes > least_bytes and sweep.target in readers:
                awaited.add(sweep.target)
            if not sweep.stores:
                close()
        elif not sweep.stores:
            close()
            groups.append(([sweep], False))
        elif fed or waiting:
            waiting[sweep.target] = sweep
        else:
            groups.append(([sweep], False))
        awaited -= {x for x in fed if readers[x][-1] is sweep}
    close()

    cut = {x for group, is_cut in groups if is_cut for x in group}
    in_strips: set[Node] = set()

    def stream_of(group: list[Sweep]) -> Stream:
        inside, kept, placed = set(group), set(), set()
        # Strips that a lone sweep frees make room for its own, which are then joined.
        replaces_strips = len(group) == 1 and not in_strips.isdisjoint(group[0].reads)
        for x in (sweep.target for sweep in group if sweep.stores):
            later = [each for each in readers.get(x, ()) if each not in inside]
            is_wanted_whole = len(group) > 1 and later and cut.isdisjoint(later)
            is_wanted_whole = is_wanted_whole and all(x not in y.measured for y in later)
            if (x in sweeps.joined and not replaces_strips) or is_wanted_whole:
                placed.add(x)
            elif later or x in sweeps.joined:
                kept.add(x)
        in_strips.update(kept - sweeps.joined if group[0] in cut else ())
        return Stream(tuple(group), frozenset(kept), frozenset(placed))

    return [(stream_of(group), is_cut) for group, is_cut in groups]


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
