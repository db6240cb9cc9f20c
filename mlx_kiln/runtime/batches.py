"""Cuts a program's work into batches, so that the device runs one while the next is queued."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_kiln.ir import Node
from mlx_kiln.ir.ops.attention import has_untamed_mask
from mlx_kiln.ir.ops.streams import LOOP_MARKS, TURNING
from mlx_kiln.ir.table import is_view

_FIRST_BATCH, _LARGEST_BATCH = 2, 32
"""In values. The device starts early, and the cost of submitting is then shared by more."""
_UNFUSABLE = ("launch", "conv", "matmul", "quantised_matmul", "concat")
_FILLING = ("begin_rows", "put_rows")


class Checkpoint(NamedTuple):
    """A place at which the executor waits for the device, so that MLX frees buffers."""

    drains: bool
    """Whether it waits for its own window, and not only for the one before."""
    room: int
    """The next window fits under the peak once the run's own buffers are down to this."""


@dataclass(frozen=True)
class Waits:
    """Where a program waits."""

    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    """By the number of each window's last call."""
    at_start: bool = False
    """Whether the limit has no room for what an earlier call may not have freed yet."""


class Instruction(NamedTuple):
    """A function of values that are kept in numbered slots."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    results: tuple[int, ...]
    last_reads: tuple[int, ...]

    def apply(self, values: dict[int, mx.array]) -> None:
        function, operands, results, last_reads = self
        result = function(*[values[slot] for slot in operands])
        values.update(zip(results, result if isinstance(result, list) else [result], strict=True))
        for slot in last_reads:
            del values[slot]


class Batch(NamedTuple):
    work: Instruction
    checkpoint: Checkpoint | None
    allows_tf32: bool
    submitted: tuple[int, ...] = ()
    """The results that it makes, as against passing them on."""
    watched: tuple[int, ...] = ()
    """Those that may be held, to be waited for. One that is written in place may not."""
    fills: frozenset[Node] = frozenset()
    """The call that began each tensor that it writes in place."""


def batches(
    instructions: Mapping[Node, Instruction],
    weights: Mapping[int, mx.array],
    checkpoints: Mapping[Node, Checkpoint],
    replay: bool,
    tf32: Mapping[Node, bool],
) -> Iterator[Batch]:
    """With `replay`, MLX records a batch's first call, and repeats it with no Python between.

    `tf32` says which products may be shortened. Those share no batch with any that may not.
    """
    for nodes in _cut(list(instructions), checkpoints, tf32):
        parts: list[Instruction] = []
        for is_replayed, run in groupby(nodes, lambda node: replay and _is_unfusable(node)):
            own = [instructions[node] for node in run]
            parts += [_replayed(_joined(own, weights))] if is_replayed and len(own) > 1 else own
        work = _joined(parts, weights)
        filling = [x for x in nodes if x.op in _FILLING]
        passed = {slot for x in nodes if x.op in LOOP_MARKS for slot in instructions[x].results}
        submitted = tuple(slot for slot in work.results if slot not in passed)
        watched = {*submitted}.difference(*(instructions[x].results for x in filling))
        waiting = checkpoints.get(nodes[-1]), any(map(tf32.get, nodes)), submitted, (*watched,)
        yield Batch(work, *waiting, frozenset(map(_beginning, filling)))


def _beginning(call: Node) -> Node:
    while call.op in ("put_rows", *LOOP_MARKS):
        call = call.inputs[0]
    return call


def repeated(
    body: Sequence[Batch],
    turns: int,
    counter: int,
    carried: Mapping[int, int],
    weights: Mapping[int, mx.array],
) -> list[Batch]:
    """Return a loop's batches for all its turns.

    The slot `counter` holds the turn. `carried` says from which slot each variable's is filled.
    """
    allows_tf32, fixed = (
        body[-1].allows_tf32,
        {x: weights[x] for x in carried.values() if x in weights},
    )
    sources = tuple({*carried.values()} - fixed.keys())

    def hand_over(*arrays: mx.array) -> list[mx.array]:
        values = fixed | dict(zip(sources, arrays, strict=True))
        return [values[source] for source in carried.values()]

    handover = Instruction(hand_over, sources, (*carried,), tuple({*sources} - carried.keys()))

    def counting(turn: int) -> Batch:
        return Batch(Instruction(lambda: turn, (), (counter,), ()), None, allows_tf32)

    again = [Batch(handover, None, allows_tf32), *body]
    return [counting(0), *body, *(x for turn in range(1, turns) for x in (counting(turn), *again))]


def _is_unfusable(node: Node) -> bool:
    """`mx.compile` would fuse any other op, which takes seconds and changes its rounding."""
    if node.op == "attention":  # with no cast and no mask to tame, it is one call among views
        dtypes = {node.attrs["scores"], *(x.dtype for x in node.inputs)}
        return node.dtype.is_half and dtypes == {node.dtype} and not has_untamed_mask(node)
    return node.op in _UNFUSABLE or (is_view(node) and node.op not in (*LOOP_MARKS, *TURNING))


def _replayed(work: Instruction) -> Instruction:
    return work._replace(function=mx.compile(work.function))


def _cut(
    work: Sequence[Node], checkpoints: Container[Node], tf32: Mapping[Node, bool]
) -> Iterator[Sequence[Node]]:
    start, values, limit = 0, 0, _FIRST_BATCH
    products = [node for node in work if node in tf32]
    last_of_a_kind = {a for a, b in pairwise(products) if tf32[a] != tf32[b]}
    for end, node in enumerate(work, 1):
        values += 0 if is_view(node) else len(node.types)
        if values >= limit or node in checkpoints or node in last_of_a_kind or end == len(work):
            yield work[start:end]
            start, values, limit = end, 0, min(2 * limit, _LARGEST_BATCH)


def _joined(parts: Sequence[Instruction], weights: Mapping[int, mx.array]) -> Instruction:
    """It holds the weights that it reads, since a replay spends time on each argument."""
    made = [slot for part in parts for slot in part.results]
    dying = {slot for part in parts for slot in part.last_reads}
    read = {slot for part in parts for slot in part.operands}.difference(made)
    held = {slot: weights[slot] for slot in read if slot in weights}
    operands = tuple(read.difference(held))
    results = tuple(slot for slot in made if slot not in dying)

    def in_turn(*arrays: mx.array) -> list[mx.array]:
        values = held | dict(zip(operands, arrays, strict=True))
        for part in parts:
            part.apply(values)
        return [values[slot] for slot in results]

    return Instruction(in_turn, operands, results, tuple(dying.intersection(operands)))
