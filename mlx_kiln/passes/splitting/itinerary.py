"""Orders a stream's strips, says which rows are held after each, and finds what repeats.

A strip is made when a reader needs it, and ends where that need does. So a tensor holds only the
rows that its readers are yet to read. Once a round of strips leaves the stream as it found it, but
further on, that round stands for all that are like it. This is arithmetic on rows, with no nodes.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mlx_kiln.ir import Node, traits
from mlx_kiln.ir.rows import Rows
from mlx_kiln.passes.splitting.streams import Stream, paces
from mlx_kiln.passes.splitting.sweeps import Sweep


@dataclass(frozen=True)
class Visit:
    """The making of one strip."""

    sweep: Sweep
    rows: Rows
    held: Mapping[Node, tuple[Rows, ...]]
    """What is left afterwards of its target, and of its operands within the stream."""
    strides: Mapping[Node, int] = field(default_factory=dict)
    """In a loop, how far its reads of each stored tensor move at each turn."""


@dataclass(frozen=True)
class Leg:
    """Strips in order. With several `turns`, they are the body of a loop."""

    visits: Sequence[Visit]
    turns: int = 1
    strides: Mapping[Node, int] = field(default_factory=dict)
    """The rows of each target that a turn makes."""


def legs(stream: Stream, *, may_loop: bool) -> Iterator[Leg]:
    return _Walk(stream).legs(may_loop and not stream.kept)


class _Walk:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._sweeps = stream, {x.target: x for x in stream.sweeps}
        self._numbers = {x: number for number, x in enumerate(self._sweeps)}
        self._readers: dict[Node, list[Sweep]] = {x: [] for x in self._sweeps}
        for sweep in stream.sweeps:
            for x in filter(self._sweeps.__contains__, sweep.reads):
                self._readers[x].append(sweep)
        self._made = dict.fromkeys(self._sweeps, 0)
        self._held: dict[Node, tuple[Rows, ...]] = dict.fromkeys(self._sweeps, ())
        self._reads: dict[tuple[Sweep, int, int], dict[Node, Rows]] = {}

    def legs(self, may_loop: bool) -> Iterator[Leg]:
        ends = [x for x in self._stream.sweeps if not self._readers[x.target]]
        lead = max(ends, key=lambda x: x.rows / self._height(x))
        period = self._period(lead) if may_loop else lead.rows
        while unfinished := self._unfinished(ends):
            made, held, visits = dict(self._made), dict(self._held), list[Visit]()
            while unfinished and self._made[lead.target] < made[lead.target] + period:
                visits += self._advance(min(unfinished, key=self._progress))
                unfinished = self._unfinished(ends)
            yield (may_loop and self._looped(visits, made, held)) or Leg(visits)
        wanted = self._stream.kept | self._stream.placed
        while unfinished := self._unfinished(
            [x for x in self._sweeps.values() if x.target in wanted]
        ):
            yield Leg(self._advance(unfinished[-1]))

    def _height(self, sweep: Sweep) -> int:
        return self._stream.cuts[sweep.target].height

    def _period(self, lead: Sweep) -> float:
        """Return the rows of a target in which the coarsest sweep makes one strip."""
        rates = {x: pace.rate for x, pace in paces(self._stream.sweeps).items()}
        return max(self._height(x) * rates[lead.target] / rates[y] for y, x in self._sweeps.items())

    def _unfinished(self, sweeps: Sequence[Sweep]) -> list[Sweep]:
        return [x for x in sweeps if self._made[x.target] < x.rows]

    def _read(self, sweep: Sweep, start: int, stop: int) -> dict[Node, Rows]:
        """Return what these rows of a sweep read of the stream's tensors."""
        if (key := (sweep, start, min(stop, sweep.rows))) not in self._reads:
            assert sweep.axis is not None
            is_fed = start < key[2] and any(x in self._sweeps for x in sweep.reads)
            found = sweep.rows_read(Rows(sweep.axis, start, key[2])) if is_fed else {}
            self._reads[key] = {x: rows for x, rows in found.items() if x in self._sweeps}
        return self._reads[key]

    def _next_read(self, sweep: Sweep) -> dict[Node, Rows]:
        start = self._made[sweep.target]
        return self._read(sweep, start, start + self._height(sweep))

    def _progress(self, sweep: Sweep) -> float:
        """Return how far through the stream a sweep's next strip lies."""
        shares = (rows.stop / self._sweeps[x].rows for x, rows in self._next_read(sweep).items())
        return max(shares, default=self._made[sweep.target] / sweep.rows)

    def _advance(self, end: Sweep) -> list[Visit]:
        """Make a sweep's next strip, after all that it needs."""
        visits, stack = [], [(end, self._made[end.target] + self._height(end))]
        while stack:
            sweep, stop = stack[-1]
            start = self._made[sweep.target]
            reads = self._read(sweep, start, stop)
            if missing := [x for x, rows in reads.items() if rows.stop > self._made[x]]:
                # The latest first, since what it needs in its turn sets the others' edges.
                x = max(missing, key=self._numbers.__getitem__)
                height, made = self._height(self._sweeps[x]), self._made[x]
                edge = made + height if made else (reads[x].stop - 1) % height + 1
                stack.append((self._sweeps[x], edge))
            else:
                stack.pop()
                assert sweep.axis is not None
                visits.append(self._make(sweep, Rows(sweep.axis, start, min(stop, sweep.rows))))
        return visits

    def _make(self, sweep: Sweep, rows: Rows) -> Visit:
        self._made[sweep.target] = rows.stop
        self._held[sweep.target] += (rows,)
        touched = [x for x in (*sweep.reads, sweep.target) if x in self._sweeps]
        held = {x: self._still_needed(x) for x in touched if x not in self._stream.kept}
        self._held |= held
        return Visit(sweep, rows, held)

    def _first_needed(self, x: Node, made: Mapping[Node, int]) -> int:
        reads = (self._read(y, made[y.target], y.rows).get(x) for y in self._readers[x])
        return min((rows.start for rows in reads if rows), default=self._sweeps[x].rows)

    def _still_needed(self, x: Node) -> tuple[Rows, ...]:
        """Drop the strips that are done with. Of one that must wait for the next, keep the end."""
        first = self._first_needed(x, self._made)
        held = tuple(rows for rows in self._held[x] if rows.stop > first)
        if not held or 2 * (held[0].stop - first) > held[0].height:
            return held
        next_reads = (self._next_read(reader).get(x) for reader in self._readers[x])
        waits = all(rows.stop > self._made[x] for rows in next_reads if rows)
        return (held[0]._replace(start=first), *held[1:]) if waits else held

    def _looped(
        self, visits: list[Visit], made: Mapping[Node, int], held: Mapping[Node, tuple[Rows, ...]]
    ) -> Leg | None:
        """If a round that started from this state repeats, skip its repeats and return the loop."""
        strides = {x: self._made[x] - made[x] for x in made}
        if any(stride and not made[x] for x, stride in strides.items()):
            return None
        if any(_moved(held[x], strides[x]) != self._held[x] for x in held):
            return None
        # No sweep may end within the loop, since its last strip is unlike the others.
        most = min((self._sweeps[x].rows - 1 - made[x]) // n for x, n in strides.items() if n) - 1
        if most < 1:
            return None
        moves = [_moves(visit, strides[visit.sweep.target], 1) for visit in visits]
        if any(
            move is None or any(move[x] != strides[x] for x in move.keys() & strides.keys())
            for move in moves
        ):
            return None
        looped = [replace(x, strides=move or {}) for x, move in zip(visits, moves, strict=True)]

        def breaks(further: int) -> bool:
            return not self._repeats(looped, strides, further)

        # Usually all is alike up to the end, or nearly. Each answer that is taken has been checked.
        further = next((n for n in range(most, max(0, most - 2), -1) if not breaks(n)), None)
        further = further or bisect_left(range(1, most), True, key=breaks)
        if not further:
            return None
        self._made = {x: rows + further * strides[x] for x, rows in self._made.items()}
        self._held = {x: _moved(rows, further * strides[x]) for x, rows in self._held.items()}
        return Leg(looped, further + 1, strides)

    def _repeats(self, visits: list[Visit], strides: Mapping[Node, int], further: int) -> bool:
        """Whether so many more rounds are like the last, and leave all that is then needed."""
        made = {x: rows + further * strides[x] for x, rows in self._made.items()}
        for x, held in self._held.items():
            first = held[0].start if held else self._made[x]
            if self._first_needed(x, made) < first + further * strides[x]:
                return False
        for visit in visits:
            # Between two turns that are alike, only a table can make a difference.
            has_table = any(traits(x).tabulates_rows for x in visit.sweep.nodes)
            for turn in range(1, further + 1) if has_table else (further,):
                expected = {x: turn * stride for x, stride in visit.strides.items()}
                if _moves(visit, strides[visit.sweep.target], turn) != expected:
                    return False
        return True


def _moved(held: Sequence[Rows], by: int) -> tuple[Rows, ...]:
    return tuple(rows.moved(by) for rows in held)


def _moves(visit: Visit, stride: int, turns: int) -> dict[Node, int] | None:
    """Return how far each value's rows have moved after some turns; None if the work differs."""
    (work, places), (later_work, later_places) = (
        _outline(visit.sweep, visit.rows.moved(by)) for by in (0, stride * turns)
    )
    if work != later_work:
        return None
    moves: dict[Node, int] = {}
    for (x, start), (_, later) in zip(places, later_places, strict=True):
        if moves.setdefault(x, later - start) != later - start:
            return None
    return moves


def _outline(sweep: Sweep, rows: Rows) -> tuple[list[Hashable], list[tuple[Node, int]]]:
    """Return all that describes a strip but for where it lies, and then where each value does."""
    work: list[Hashable] = []
    places: list[tuple[Node, int]] = []
    for node, pieces in sweep.parts(rows).items():
        for made, part in pieces:
            heights = tuple((index, read.height) for index, read in part.reads.items())
            tables = tuple(table.tobytes() for table in part.tables.values())
            work.append((node, made.height, heights, *part.changes.items(), part.surplus, tables))
            places.append((node, made.start))
            places += [(node.inputs[index], read.start) for index, read in part.reads.items()]
    return work, places
