"""Expands the nodes that work on coordinates.

Two things end a stage: the code of a fault, and the size of a new set. A size is rounded up to one
of a few, so that similar scenes share the next stage. Smaller sets are derived from candidates with
repeats, so all the levels of a UNet are counted in one stage.
"""

from __future__ import annotations

import math

import numpy as np

from mlx_kiln.errors import InputError
from mlx_kiln.frontends.lattice.dialect import (
    column,
    expansion,
    flat,
    integers,
    masked,
    run_lengths,
    runs,
)
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.dialect import ValuesNeededError
from mlx_kiln.ir.graph import result_node
from mlx_kiln.ir.ops.cells import RADIX, ROW_BITS, Fault, Window
from mlx_kiln.ir.types import require

MAX_BATCHES = 2**20
_MIN_ROWS = 8
"""Fewer would need kernels of their own, since MLX passes a tiny array differently."""

_CAPACITIES = np.array([eighths << shift for shift in range(3, 28) for eighths in range(8, 16)])
_PROBLEMS = {
    Fault.EMPTY_BATCH: "batch {row} is empty, so it has no maximum",
    Fault.SHARED_KEY: (
        f"the scene is over the limit of {RADIX - 1:,} cells along an axis or 2,000 batches, "
        "and two distant cells cannot be told apart"
    ),
    Fault.DUPLICATE: "duplicate coordinates: row {row} repeats an earlier active row",
    Fault.OVERFLOW: "a coordinate of the result is beyond the int32 limit of -2^31 to 2^31 - 1",
    Fault.INDIVISIBLE: "the coordinates in row {row} are not multiples of the stride",
    Fault.POINT: "point {row} is not finite, or its cell is beyond the int32 limit of 2^31",
    Fault.ACTIVE: "the active count is negative, or is more than the {row} rows",
}


def _known(value: Node, assumed: int | None) -> int:
    if not value.is_constant:
        raise ValuesNeededError(value, assumed=assumed)
    return int(value.constant.numpy().item())


def _highest(build: Builder, values: Node, floor: int) -> Node:
    if not values.size:
        return build.constant([floor], DType.i32)
    if values.size == 1:
        return values
    return build.emit("reduce", values, how="max", axes=(0,))


def _fault(build: Builder, wrong: Node, kind: Fault, first_row: int = 0) -> Node:
    """The code for the last row that is wrong, or zero."""
    rows = np.arange(first_row, first_row + wrong.size).clip(max=2**ROW_BITS - 1)
    codes = build.constant(rows + (kind << ROW_BITS), DType.i32)
    return _highest(
        build, build.emit("where", flat(build, wrong), codes, build.scalar(0, codes)), 0
    )


@expansion
def check(build: Builder, fault: Node) -> Node:
    kind, row = divmod(_known(fault, assumed=0), 2**ROW_BITS)
    if kind:
        raise InputError(_PROBLEMS[Fault(kind)].format(row=row))
    return fault


@expansion
def after(build: Builder, value: Node, *checks: Node) -> Node:
    return value


@expansion
def live(build: Builder, rows: Node, active: Node) -> list[Node]:
    count = rows.shape[0]
    unsigned = build.emit("bitcast", active, dtype=DType.u32)
    wrong = build.emit("less", build.scalar(count, unsigned), unsigned)
    mask = build.emit("less", column(build, integers(build, count)), active)
    return [mask, _fault(build, wrong, Fault.ACTIVE, count)]


@expansion
def index(
    build: Builder, cells: Node, live: Node, *, stride: Shape, given: bool, **window: Shape
) -> list[Node]:
    """The reached cells and their mask; their sorted keys and order; which are first; a fault."""
    rows = live.size
    reached = rows * Window(**window).volume
    require(
        reached <= _CAPACITIES[-1], f"{reached:,} cells are over the limit of {_CAPACITIES[-1]:,}"
    )
    spare = max(0, _MIN_ROWS - rows)
    operands = (build.pad(x, (0, 0), (spare, 0)) for x in (cells, live))
    spread = build.emit("spread_cells", *operands, exact=given, stride=stride, **window)
    live, keys = result_node(spread, 1), result_node(spread, 2)
    order = build.emit("sort_order", keys)
    ascending = build.emit("find_repeats", spread, keys, order, unique=given)
    first, faults = result_node(ascending, 1), result_node(ascending, 2)
    cells = build.slice(spread, 0, 0, rows) if given else spread
    return [cells, live, ascending, order, first, _highest(build, faults, 0)]


@expansion
def count(build: Builder, first: Node) -> list[Node]:
    """The running count of distinct cells, their total, and which capacity holds them."""
    running = build.emit("cumulative", first, how="sum", axis=0, exclusive=False, reverse=False)
    active = build.slice(running, 0, first.size - 1, 1)
    return [
        running,
        active,
        build.emit("count_below", build.constant(_CAPACITIES, DType.i32), active),
    ]


@expansion
def compact(
    build: Builder, cells: Node, order: Node, running: Node, active: Node, size: Node
) -> list[Node]:
    """The distinct cells, which of them are live, and the row of each sorted key."""
    largest = int(np.searchsorted(_CAPACITIES, order.size))
    numbers = integers(build, min(int(_CAPACITIES[_known(size, largest)]), order.size), start=1)
    # Leaving out the last count sends the spare rows to the last cell, and not beyond it.
    firsts = build.emit("count_below", build.slice(running, 0, 0, order.size - 1), numbers)
    rows = build.emit("sub", build.emit("take", running, order, axis=0), build.scalar(1, order))
    return [
        build.emit("take", cells, firsts, axis=0),
        build.emit("less_equal", column(build, numbers), active),
        rows,
    ]


@expansion
def neighbours(build: Builder, centres: Node, cells: Node, *index: Node, **window: Shape) -> Node:
    if not (centres.size and cells.size):
        return build.full((centres.shape[0], math.prod(window["taps"])), -1, DType.i32)
    return build.emit("neighbours", centres, cells, *index, **window)


@expansion
def found(build: Builder, live: Node, table: Node) -> Node:
    return build.emit("and", live, build.emit("less", build.scalar(-1, table), table))


@expansion
def physical(build: Builder, cells: Node, *, stride: Shape) -> Node:
    return build.emit("mul", cells, build.constant((1, *stride), DType.i32))


@expansion
def locate(
    build: Builder,
    points: Node,
    batch: Node,
    live: Node,
    *,
    voxel_size: tuple[float, ...],
    origin: tuple[float, ...],
    nearest: bool,
) -> list[Node]:
    """Each point's cell, how far into it the point lies, and a fault."""
    require(batch.size == live.size, f"{live.size} points have {batch.size} batch indices")
    moved = build.emit("sub", points, build.constant(origin, DType.f32))
    place = build.emit("div", moved, build.constant(voxel_size, DType.f32))
    if nearest:
        place = build.emit("add", place, build.scalar(0.5, place))
    corner = build.emit("floor", place)
    inside = build.emit("less", build.emit("abs", corner), build.scalar(2.0**31, corner))
    xyz = build.cast(build.emit("where", inside, corner, build.scalar(0, corner)), DType.i32)
    cells = build.emit("concat", column(build, batch), xyz, axis=1)
    fine = build.emit("reduce", inside, how="min", axes=(1,))
    wrong = build.emit("and", live, build.emit("not", fine))
    return [cells, build.emit("sub", place, corner), _fault(build, wrong, Fault.POINT)]


@expansion
def batches(build: Builder, cells: Node, live: Node) -> Node:
    return flat(build, masked(build, live, build.slice(cells, 1, 0, 1)))


@expansion
def last_batch(build: Builder, batches: Node) -> Node:
    return _highest(build, batches, -1)


@expansion
def batch_runs(
    build: Builder, batches: Node, last: Node | None, *, count: int
) -> tuple[Node, Node]:
    count = max(0, _known(last, assumed=0) + 1) if last else count
    require(count <= MAX_BATCHES, f"{count:,} batches are over the limit of {MAX_BATCHES:,}")
    return runs(build, batches, count)


@expansion
def empty_run(build: Builder, edges: Node) -> Node:
    empty = build.emit("equal", run_lengths(build, edges), build.scalar(0, edges))
    return _fault(build, empty, Fault.EMPTY_BATCH)
