"""Creates typed nodes, folding constants and sharing equal nodes on the way."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import numpy.typing as npt

from mlx_kiln.ir.constant import SMALL, Constant, Lineage
from mlx_kiln.ir.dialect import MAX_FOLDED
from mlx_kiln.ir.graph import Node, constant_node
from mlx_kiln.ir.interpret import stock_function
from mlx_kiln.ir.sharing import note_sharing
from mlx_kiln.ir.sliding import windows_of_sum
from mlx_kiln.ir.table import Kind, recall_types, traits
from mlx_kiln.ir.types import DType, Shape, TensorType

_NEVER_FOLDED = ("fusion", "result", "launch", "user_kernel")
_LONGEST_RECIPE = 100
"""A constant that takes more steps than this is computed at once."""
_LARGEST_WINDOWS = 2**22
"""A larger table of a signal's frames is never computed, since `simplify` does without it."""
_types_of, _size_of = attrgetter("types"), attrgetter("type.size")


class Builder:
    """Every node that it makes is marked with its current `sources`."""

    def __init__(self) -> None:
        self.sources: tuple[str, ...] = ()
        self._made: dict[Hashable, Node] = {}

    @contextmanager
    def standing_for(self, sources: tuple[str, ...]) -> Iterator[None]:
        outer, self.sources = self.sources, sources
        try:
            yield
        finally:
            self.sources = outer

    def emit(self, op: str, /, *inputs: Node, **attrs: Any) -> Node:
        return self.add(Node(op, inputs, attrs, recall_types(op, inputs, attrs), self.sources))

    def rebuild(self, node: Node, inputs: Sequence[Node] | None = None, **changes: Any) -> Node:
        """The same op on other operands, or with some attributes changed."""
        operands = node.inputs if inputs is None else tuple(inputs)
        if operands == node.inputs and not changes:
            return self.add(node)
        attrs = {**node.attrs, **changes} if changes else node.attrs
        types = node.types
        if node.op == "result":
            types = (operands[0].types[attrs["index"]],)
        elif changes or [*map(_types_of, operands)] != [*map(_types_of, node.inputs)]:
            types = recall_types(node.op, operands, attrs)
        return self.add(Node(node.op, operands, attrs, types, node.sources, node.choice))

    def add(self, node: Node) -> Node:
        """Admit a node, and return the one to use in its place."""
        inputs = node.inputs
        key = (node.op, inputs, node.choice, *node.attrs.items())
        if (made := self._made.get(key)) is None:
            folds = inputs and inputs[0].is_constant and is_foldable(node)
            made = self._made[key] = self._folded(node) if folds else self.improve(node)
        return made

    def improve(self, node: Node) -> Node:
        """A hook for subclasses, called once for each distinct node."""
        return node

    def serial(self) -> int:
        """A number that differs once another node has been made."""
        return len(self._made)

    def _folded(self, node: Node) -> Node:
        if node.op == "transpose" and node.size == max(node.shape, default=0):
            return self.reshape(node.inputs[0], node.shape)
        bare = Node(node.op, (), node.attrs, node.types)
        return self.add(constant_node(_applied(bare, *(x.constant for x in node.inputs))))

    def constant(self, value: npt.ArrayLike, dtype: DType) -> Node:
        with np.errstate(over="ignore"):
            return self.add(constant_node(Constant.of(np.asarray(value).astype(dtype.numpy))))

    def scalar(self, value: float, like: Node) -> Node:
        return self.constant(value, like.dtype)

    def full(self, shape: Shape, value: float, dtype: DType) -> Node:
        return self.emit("broadcast", self.constant(value, dtype), shape=shape)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self.emit("cast", x, dtype=dtype)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        return x if x.shape == tuple(shape) else self.emit("reshape", x, shape=tuple(shape))

    def with_rank(self, x: Node, rank: int) -> Node:
        """Add the leading axes that broadcasting implies."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def slice(self, x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
        return self.emit("slice", x, axis=axis, start=start, count=count, step=step)

    def pad(self, x: Node, low: Sequence[int], high: Sequence[int], fill: float = 0.0) -> Node:
        if not any((*low, *high)):
            return x
        return self.emit("pad", x, low=tuple(low), high=tuple(high), mode="constant", fill=fill)

    def transpose(self, x: Node, perm: Sequence[int]) -> Node:
        """A change of layout, which stands for no node of the model."""
        if tuple(perm) == tuple(range(x.rank)):
            return x
        with self.standing_for(()):
            return self.emit("transpose", x, perm=tuple(perm))

    def move_axis(self, x: Node, source: int, destination: int) -> Node:
        perm = list(range(x.rank))
        perm.insert(destination % x.rank, perm.pop(source))
        return self.transpose(x, perm)

    def interleave(self, x: Node, shifts: tuple[Shape, ...], sizes: Shape, groups: int) -> Node:
        """Weave the phases of a convolution, each of whose groups has them all."""
        phases = math.prod(map(len, shifts))
        if groups > 1 and phases > 1:
            split = (*x.shape[:-1], groups, phases, x.shape[-1] // (groups * phases))
            x = self.reshape(self.move_axis(self.reshape(x, split), -2, -3), x.shape)
        return self.emit("interleave", x, shifts=shifts, sizes=sizes)

    def blocks_as_channels(self, x: Node, counts: Sequence[int], block: Shape) -> Node:
        """Make each block of an image's pixels one pixel, of which there are then `counts`."""
        pairs = [n for pair in zip(counts, block, strict=True) for n in pair]
        split = self.reshape(x, (x.shape[0], *pairs, x.shape[-1]))
        last = split.rank - 1
        moved = self.transpose(split, (0, *range(1, last, 2), *range(2, last, 2), last))
        return self.reshape(moved, (x.shape[0], *counts, math.prod(block) * x.shape[-1]))

    def channels_last(self, x: Node) -> Node:
        return self.move_axis(x, 1, -1)

    def channels_first(self, x: Node) -> Node:
        return self.move_axis(x, -1, 1)


def _applied(bare: Node, *operands: Constant) -> Constant:
    """The result of an op, given as a node without operands, on these constants."""
    recipe = (bare.op, operands, tuple(bare.attrs.items()))
    if known := Constant.by_recipe(recipe):
        return known
    if simpler := _view_of_a_shared_weight(bare, operands[0]):
        return simpler
    lineage = Lineage(partial(_applied, bare), operands)
    if bare.op == "reshape" and (view := operands[0].reshaped(bare.shape)):
        view.lineage = lineage if operands[0].name else None
        return view

    def make() -> Any:
        function = stock_function(bare.reading(tuple(map(constant_node, operands))))
        return function(*(operand.make() for operand in operands))

    name = max(operands, key=_size_of).name
    if (value := Constant.derived(recipe, bare.type, make, name, lineage)).is_known:
        return value
    own = traits(bare)
    moves = own.kind is Kind.INDEX_MAP and bare.op != "pad"
    if rule := (lambda *bounds: max(bounds)) if moves else own.magnitude:
        value.bounding = lambda: rule(*(operand.bound for operand in operands))
    note_sharing(value, bare.op, operands)
    value.steps = 1 + sum([operand.steps for operand in operands])
    result_bytes = 0 if bare.op == "reshape" else bare.type.nbytes
    value.making_bytes = result_bytes + sum([operand.making_bytes for operand in operands])
    return Constant.of(value.numpy(), value.name) if value.steps > _LONGEST_RECIPE else value


def last_step(constant: Constant) -> tuple[Node, tuple[Constant, ...]]:
    """The op that was folded into a constant, as a node without operands, and its operands."""
    assert constant.lineage and isinstance(constant.lineage.derive, partial)
    return constant.lineage.derive.args[0], constant.lineage.operands


def _view_of_a_shared_weight(view: Node, weight: Constant) -> Constant | None:
    """Join transposes, and put a cast last, so that a view stays in the module's own memory."""
    if view.op not in ("reshape", "transpose") or not (weight.is_transposed or weight.is_remade):
        return None
    (earlier, (source, *_)), shape = last_step(weight), view.shape
    if earlier.op == "cast":
        narrow = _applied(replace(view, types=(TensorType(source.type.dtype, shape),)), source)
        return _applied(replace(earlier, types=view.types), narrow)
    if earlier.op != "transpose" or view.op != "transpose":
        return None
    perm = tuple(earlier.attrs["perm"][axis] for axis in view.attrs["perm"])
    is_idle = perm == tuple(range(len(perm)))
    return source if is_idle else _applied(replace(view, attrs={"perm": perm}), source)


def is_foldable(node: Node) -> bool:
    """Whether a node with operands is better replaced by a constant."""
    if len(node.types) > 1 or node.op in _NEVER_FOLDED or traits(node).expands:
        return False
    return all(operand.is_constant for operand in node.inputs) and not _inflates(node)


def _inflates(node: Node) -> bool:
    """Whether folding would store a large tensor that is cheaper to describe."""
    if node.op == "broadcast":
        return node.size > max(SMALL**3, node.inputs[0].size)
    if node.size <= _LARGEST_WINDOWS:
        return False
    grows = node.size > 8 * sum(operand.size for operand in node.inputs)  # more than unpacking does
    windows = windows_of_sum(node) if grows else None
    if windows and windows.hop > 1:  # with a hop of 1 it is more likely a table of positions
        return True
    is_long = sum(operand.constant.steps for operand in node.inputs) >= _LONGEST_RECIPE
    return node.size > MAX_FOLDED and (grows or is_long)
