"""A tape in a canonical form, without the numbers that may change from call to call."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_kiln.frontends.mlx.arithmetic import arange
from mlx_kiln.frontends.mlx.dialect import argument, type_name
from mlx_kiln.frontends.mlx.markers import unmarked
from mlx_kiln.frontends.mlx.tape import Record, Tape, work_of
from mlx_kiln.ir import DType, Shape
from mlx_kiln.ir.constant import SMALL
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.primitives import slices

LEAF = "leaf"
_SPREADING = ("Broadcast", "Full", "AsType")
Result = tuple[int, int]
"""The index of an op, and that of one of its results."""


class Op(NamedTuple):
    name: str
    arguments: tuple[Any, ...] | None
    """None if they depend on an offset."""
    operands: tuple[Result, ...]
    results: tuple[tuple[Shape, str], ...]


@dataclass(frozen=True, eq=False)
class Outline:
    """The ops of a tape, leaves included. Outlines with one `key` can share a plan.

    Each use of a scalar is a leaf of its own, so two numbers that are equal by chance are not tied
    together. An input that is read through one slice alone is replaced by that slice.
    """

    ops: list[Op]
    names: list[str]
    """The tape's name for each op's first result."""
    windows: dict[int, Record]
    """For each leaf that stands for a slice, the primitive that takes it."""
    outputs: dict[int, Result]
    """By position among the tape's outputs, those that are computed."""
    sliced_outputs: dict[int, int]
    """The multiplies behind each of those of which the rest reads only one slice."""
    work: int

    @cached_property
    def key(self) -> bytes:
        return hashlib.sha256(repr((self.ops, list(self.outputs.values()))).encode()).digest()

    @cached_property
    def given(self) -> list[int]:
        """The ops that take something from each call: leaves, and those with an offset."""
        return [i for i, op in enumerate(self.ops) if op.name == LEAF or op.arguments is None]

    @cached_property
    def kinds(self) -> tuple[str, ...]:
        return tuple(op.name for op in self.ops if op.name != LEAF)

    def type_of(self, value: Result) -> tuple[Shape, str]:
        return self.ops[value[0]].results[value[1]]

    def is_number(self, index: int) -> bool:
        """Whether a given op is a scalar or has an offset, as against being a tensor."""
        op = self.ops[index]
        return op.name != LEAF or not op.results[0][0]

    def number(self, tape: Tape, index: int) -> Hashable:
        """An offset, or a scalar as text, which tells -0.0 from 0.0 and equates NaNs."""
        name = self.names[index]
        return tape.offsets[name] if name in tape.offsets else repr(tape.leaves[name].item())

    def array(self, tape: Tape, index: int) -> mx.array:
        """What a plan takes for a given op: a leaf, a range, or where a slice starts."""
        name, op = self.names[index], self.ops[index]
        if index in self.windows:
            shape, record = op.results[0][0], self.windows[index]
            whole, *at = (tape.leaves[operand] for operand, *_ in record["inputs"])
            if at:
                return mx.take(whole, at[0][None], record["arguments"][0][0])
            return whole[slices(tape.offsets[name], shape, (1,) * len(shape))]
        if op.name == "Arange":
            start, stop, step = tape.offsets[name]
            return arange(start, stop, step, DType[op.results[0][1]])
        return tape.leaves[name] if op.name == LEAF else mx.array(tape.offsets[name], mx.int32)

    def embedded_scalars(self) -> set[int]:
        """The scalars that the code makes into small tensors, as it does a step's number."""
        found = set()
        for op in self.ops:
            if op.name in ("ExpandDims", "Reshape") and math.prod(op.results[0][0]) <= SMALL:
                index = op.operands[0][0]
                while self.ops[index].name in _SPREADING:
                    index = self.ops[index].operands[0][0]
                if self.ops[index].name == LEAF and self.is_number(index):
                    found.add(index)
        return found


def outline_of(tape: Tape, is_window: Callable[[int, str], bool] = lambda *_: False) -> Outline:
    """`is_window` takes an op's index and a leaf's name, and says if its slice may replace it."""
    makers = {name: x for x in unmarked(tape.primitives) for name, *_ in x["outputs"]}
    ops: list[Op] = []
    names: list[str] = []
    results: dict[str, Result] = {}

    def reads(name: str) -> list[str]:
        return [operand for operand, *_ in makers[name]["inputs"]]

    def spreads_a_scalar(name: str) -> bool:
        if name in tape.leaves:
            return not tape.leaves[name].ndim
        return makers[name]["name"] in _SPREADING and spreads_a_scalar(reads(name)[0])

    def is_slice(name: str) -> bool:
        """MLX spells `x[t]` as a gather by a scalar."""
        if makers[name]["name"] != "Gather":
            return makers[name]["name"] == "Slice" and name in tape.offsets
        (_, shape, _), (index, sizes, _), *others = makers[name]["inputs"]
        (axis, *_), window = makers[name]["arguments"]
        is_whole = window == (*shape[:axis], 1, *shape[axis + 1 :])
        return is_whole and not (sizes or others) and index in tape.leaves

    def add(name: str, is_leaf: bool) -> None:
        leaf, maker = tape.leaves.get(name), makers.get(name, {})
        made = maker["outputs"] if leaf is None else [(name, leaf.shape, leaf.dtype)]
        op = Op(LEAF, (), (), tuple((shape, type_name(dtype)) for _, shape, dtype in made))
        if not is_leaf:
            operands = tuple(map(result, reads(name)))
            op = Op(maker["name"], argument(maker["arguments"]), operands, op.results)
        results.update((x, (len(ops), i)) for i, (x, *_) in enumerate(made) if x not in results)
        ops.append(op)
        names.append(made[0][0])

    def result(name: str) -> Result:
        if name not in results:
            add(name, name in tape.leaves)
        return results.pop(name) if spreads_a_scalar(name) else results[name]

    def behind(*ends: str) -> Iterator[Record]:
        return (makers[name] for name in ancestors(ends, tape.leaves, reads))

    wanted = {i: name for i, name in enumerate(tape.outputs) if name not in tape.leaves}
    computed = list(ancestors(wanted.values(), tape.leaves, reads))
    uses = Counter(operand for name in computed for operand in reads(name))
    only_slices = {x: reads(x)[0] for x in computed if is_slice(x) and uses[reads(x)[0]] == 1}
    windows = {}
    for name in computed:
        if (source := only_slices.get(name, "")) in tape.leaves and is_window(len(ops), source):
            windows[len(ops)] = makers[name]
            add(name, is_leaf=True)
        elif not spreads_a_scalar(name):
            result(name)
    outputs = {i: result(name) for i, name in wanted.items()}
    sliced = {
        i: work_of(behind(name), 0) for i, name in wanted.items() if name in only_slices.values()
    }
    return Outline(ops, names, windows, outputs, sliced, work_of(behind(*wanted.values())))
