"""Chooses the height of each sweep's strips in a stream, and estimates what it then needs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from mlx_kiln.compiler.memory.sizes import Sizes
from mlx_kiln.ir import Node, traits
from mlx_kiln.ir.rows import Rows, all_rows
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.passes.splitting.streams import Cut, Pace, Stream, paces
from mlx_kiln.passes.splitting.sweeps import Sweep, band_axis

MOST_STRIPS = 64
"""Of a sweep whose strips are each planned, since no loop can stand for them."""
_LEAST_ROWS, _LEAST_PLANES, _LEAST_BAND = 2, 4, 8
"""A volume's slab keeps the planes of a Winograd tile, and is divided into bands instead."""
_MOST_COARSENESS = 4
"""How many strips of one sweep a strip of another may span. It bounds a loop's body."""
_PLANNED_PERIODS, _PLANNED_STRIPS = 3, 8
"""What is planned of a loop: about a period before it, in it and after it, and the delays."""


class Cost(NamedTuple):
    """A stream's cuts, and the estimates for them."""

    cuts: Mapping[Node, Cut]
    ranks: int
    """That share the stream."""
    strips: int
    """The fewest that a sweep has, on each rank."""
    working_bytes: float
    """The most that is allocated for the strips in hand."""
    carried_bytes: float
    """The rows that wait for later strips."""
    work: float
    products: int
    """Those that have to be planned."""


class Cutter:
    """Cuts streams so that a strip of any op, with its scratch, stays under some size."""

    def __init__(self, sizes: Sizes, ranks: int) -> None:
        self._sizes, self.ranks = sizes, ranks
        self._costs: dict[tuple[tuple[Sweep, ...], float, bool], Cost] = {}
        self._paces: dict[tuple[Sweep, ...], dict[Node, Pace]] = {}
        self._extents: dict[Sweep, tuple[float, float]] = {}
        self._loads: dict[tuple[Sweep, int], tuple[float, float]] = {}

    def extent(self, sweep: Sweep) -> tuple[float, float]:
        """Return the most that one of a sweep's ops allocates, and how far one is oversize."""
        if sweep not in self._extents:
            measures = (self._sizes.bytes, self._sizes.oversize)
            size, oversize = (max(map(measure, sweep.nodes)) for measure in measures)
            self._extents[sweep] = size, oversize
        return self._extents[sweep]

    def cost(self, stream: Stream, strip_bytes: float, *, may_loop: bool) -> Cost:
        if (key := (stream.sweeps, strip_bytes, may_loop)) not in self._costs:
            self._costs[key] = self._cost(*key)
        return self._costs[key]

    def _cost(self, sweeps: tuple[Sweep, ...], strip_bytes: float, may_loop: bool) -> Cost:
        ranks = self.ranks if sweeps[0].rows >= self.ranks else 1
        if ranks < self.ranks or sweeps[0].rows == 1:
            cuts, pace = {x.target: Cut(x.rows) for x in sweeps}, {sweeps[0].target: Pace(1, 0)}
        else:
            cuts, pace = self._cuts(sweeps, strip_bytes, may_loop)
        strips = {x: ceil_div(x.rows, cuts[x.target].height * ranks) for x in sweeps}
        steps = {x: cut.height / pace[x].rate for x, cut in cuts.items()}
        working, work, products = [], 0.0, 0
        for sweep in sweeps:
            height, bands = cuts[sweep.target]
            size, effort = self._load(sweep, min(height, ceil_div(sweep.rows, ranks)))
            made = min(2 * strip_bytes, max(map(self._sizes.weight_scratch, sweep.nodes)))
            working.append(size / bands + made)
            work += effort * sweep.rows / ranks / min(height, ceil_div(sweep.rows, ranks))
            planned = _PLANNED_PERIODS * max(steps.values()) / steps[sweep.target] + _PLANNED_STRIPS
            count = min(strips[sweep], int(planned)) if may_loop else strips[sweep]
            products += count * bands * sum(traits(node).costly for node in sweep.nodes)
        in_hand, carried = _held(sweeps, cuts, pace)
        is_cut = any(strips[x] * cuts[x.target].bands > 1 for x in sweeps)
        fewest, most = min(strips.values()), max(working) + in_hand
        return Cost(cuts if is_cut else {}, ranks, fewest, most, carried, work, products)

    def _cuts(
        self, sweeps: tuple[Sweep, ...], strip_bytes: float, may_loop: bool
    ) -> tuple[dict[Node, Cut], dict[Node, Pace]]:
        """Keep heights in proportion to the rates, but for powers of two, so that they repeat."""
        if sweeps not in self._paces:
            self._paces[sweeps] = paces(sweeps)
        pace = self._paces[sweeps]
        cuts = {x.target: self._cut(x, pace, strip_bytes, may_loop) for x in sweeps}
        if len(sweeps) == 1:
            ((x, cut),) = cuts.items()
            count = ceil_div(sweeps[0].rows, cut.height)
            even = Cut.evenly(sweeps[0].rows, count).height if count <= MOST_STRIPS else cut.height
            return {x: cut._replace(height=min(even, cut.height))}, pace
        coarsest = _MOST_COARSENESS * min(cut.height / pace[x].rate for x, cut in cuts.items())
        for sweep in sweeps:
            x, rate = sweep.target, pace[sweep.target].rate
            # MLX's product cannot gather, so the strips that it reads would first be joined.
            joined = (y.inputs[0] for y in sweep.nodes if y.op == "matmul" and y.inputs[0] in cuts)
            step = min([coarsest, *(cuts[y].height / pace[y].rate for y in joined)])
            if cuts[x].height > step * rate:
                height = min(cuts[x].height, _in_step(rate, step * rate, _least_rows(sweep)))
                cuts[x] = Cut(height, ceil_div(cuts[x].bands * height, cuts[x].height))
        return cuts, pace

    def _cut(
        self, sweep: Sweep, pace: Mapping[Node, Pace], strip_bytes: float, may_loop: bool
    ) -> Cut:
        assert sweep.axis is not None
        (size, oversize), rate = self.extent(sweep), pace[sweep.target].rate
        # A narrowing layer's strip is small, but all the strips that it reads have to wait for it.
        awaited = max((x.type.nbytes for x in sweep.reads if x in pace), default=0)
        wanted = max(1, max(size, awaited / _MOST_COARSENESS) / strip_bytes)
        if max(wanted, oversize) == 1:
            return Cut(sweep.rows)
        rows, needed = sweep.rows / max(wanted, oversize), sweep.rows / max(1, oversize)
        across = band_axis(sweep.target, sweep.axis) if self.ranks == 1 else None
        least = 1 if may_loop else ceil_div(sweep.rows, MOST_STRIPS)
        if across is None or not _is_slab(sweep):
            height = _in_step(rate, rows, max(least, _LEAST_ROWS))
            return Cut(height if height <= needed else _in_step(1, needed, 1))
        height, size = (
            _in_step(rate, rows, max(least, _least_rows(sweep))),
            sweep.target.shape[across],
        )
        height = min(height, sweep.rows)
        most = min(size // _LEAST_BAND, MOST_STRIPS)
        bands = max(min(math.ceil(height / rows), most), math.ceil(height / needed))
        return Cut(height, 1 if sweep.normalises_frames else min(bands, size))

    def _load(self, sweep: Sweep, height: int) -> tuple[float, float]:
        """Return the most that an op of a middle strip allocates, and the strip's work."""
        if (sweep, height) not in self._loads:
            shares = _shares(sweep, height)
            sizes = {node: share * self._sizes.bytes(node) for node, share in shares.items()}
            working = max(
                size + (traits(node).costly) * shares.get(x, 0) * x.type.nbytes * bool(sizes.get(x))
                for node, size in sizes.items()
                for x in node.inputs[:1] or (node,)
            )
            work = sum(share * (self._sizes.flops(x) + x.size) for x, share in shares.items())
            self._loads[sweep, height] = working, work
        return self._loads[sweep, height]


def _is_slab(sweep: Sweep) -> bool:
    """Whether one row is a whole plane, of a volume or of a clip whose frames are a batch."""
    return sweep.axis == 0 or any(x.rank == 5 for x in (sweep.target, *sweep.reads))


def _least_rows(sweep: Sweep) -> int:
    if not _is_slab(sweep):
        return _LEAST_ROWS
    if sweep.axis == 0 and not any(x.op == "conv" and x.rank == 5 for x in sweep.nodes):
        return 1
    assert sweep.axis is not None
    # A layer after an upsample runs on the small image.
    parts = sweep.parts(all_rows(sweep.target, sweep.axis))
    upsampled = ((x, rows) for x in parts if x.op == "upsample" for rows, _ in parts[x])
    return _LEAST_PLANES * max((x.attrs["factors"][rows.axis] for x, rows in upsampled), default=1)


def _in_step(rate: int, most: float, least: int) -> int:
    """Return `rate` times a power of two: the largest up to `most`, or the first from `least`."""
    height = rate // (rate & -rate)
    if height > max(most, 2 * least):  # too thin a strip to keep in step
        height = 1
    while height < least or 2 * height <= most:
        height *= 2
    return height


def _shares(sweep: Sweep, height: int) -> dict[Node, float]:
    """Return how much of each node a middle strip computes, halo included."""
    if sweep.axis is None or height >= sweep.rows:
        return dict.fromkeys(sweep.nodes, 1.0)
    start = (sweep.rows - height) // 2
    return {
        node: sum(rows.height / node.shape[rows.axis] for rows, _ in pieces)
        for node, pieces in sweep.parts(Rows(sweep.axis, start, start + height)).items()
    }


def _held(
    sweeps: tuple[Sweep, ...], cuts: Mapping[Node, Cut], pace: Mapping[Node, Pace]
) -> tuple[float, float]:
    """Return the bytes of the strips that a stream has in hand, and of the rows that it carries."""
    finest: dict[Node, float] = {}
    for sweep in sweeps:
        step = cuts[sweep.target].height / pace[sweep.target].rate
        finest |= {x: min(step, finest.get(x, step)) for x in sweep.reads if x in cuts}
    strips, carried = [0.0], 0.0
    for sweep in (x for x in sweeps if x.target in finest):
        x = sweep.target
        row, (rate, rows), height = x.type.nbytes / sweep.rows, pace[x], cuts[x].height
        # A strip stays whole while finer readers work through it, or if most of it must wait.
        lingers = height / rate > finest[x] or 2 * (rows % height) > height
        carried += row * min(sweep.rows, rows + lingers * (height - rows % height))
        strips.append(row * min(height, sweep.rows))
    return sum(sorted(strips)[-2:]), carried
