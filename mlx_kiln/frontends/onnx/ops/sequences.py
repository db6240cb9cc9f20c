"""Ops on sequences of tensors, all of which are resolved when the model is specialised."""

from __future__ import annotations

from mlx_kiln.frontends.building.basics import axis_of, chunks, concat, select, stack
from mlx_kiln.frontends.onnx.registry import converter, defer, later
from mlx_kiln.ir import Array, Builder, DType, Graph, Node
from mlx_kiln.ir.dialect import MAX_NODES, inline
from mlx_kiln.ir.sequences import (
    STORED_OPERAND,
    appended,
    is_sequence,
    item_at,
    items_of,
    length_of,
    sequence_of,
)
from mlx_kiln.ir.types import require

STORED_OPERAND["onnx.SequenceInsert"] = 1


def _index(sequence: Node, position: int, *, may_end: bool = False) -> int:
    length = length_of(sequence)
    inside = -length <= position < length + may_end
    require(inside, f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


@converter("SequenceEmpty")
def empty(b: Builder, *, dtype: DType = DType.f32) -> Node:
    return sequence_of(())


@converter("SequenceConstruct")
def construct(b: Builder, *items: Node) -> Node:
    require(len({item.dtype for item in items}) == 1, "it needs tensors of one element type")
    return sequence_of(items)


@converter("SequenceLength")
def length(b: Builder, sequence: Node) -> Node:
    return b.constant(length_of(sequence), DType.i64)


@converter("SequenceAt")
def at(b: Builder, sequence: Node, position: int) -> Node:
    return item_at(b, sequence, _index(sequence, position))


@converter("SequenceInsert")
def insert(b: Builder, sequence: Node, item: Node, position: int | None = None) -> Node:
    if position is None or position == length_of(sequence):
        return appended(sequence, item)
    items = items_of(b, sequence)
    items.insert(_index(sequence, position, may_end=True), item)
    return sequence_of(items)


@converter("SequenceErase")
def erase(b: Builder, sequence: Node, position: int = -1) -> Node:
    items = items_of(b, sequence)
    del items[_index(sequence, position)]
    return sequence_of(items)


@converter("SplitToSequence")
def split_to_sequence(
    b: Builder, x: Node, split: Array | None = None, *, axis: int = 0, keepdims: bool = True
) -> Node:
    axis = axis_of(axis, x.rank)
    size = x.shape[axis]
    if split is not None and split.ndim:
        require(split.ndim == 1, "its lengths are neither a scalar nor a vector")
        return sequence_of(chunks(b, x, axis, split.tolist()) if split.size or size else ())
    each = 1 if split is None else int(split)
    require(each > 0, f"it cannot make parts of length {each}")
    require(size // each <= MAX_NODES, f"it unfolds to over {MAX_NODES:,} nodes")
    # The standard ignores `keepdims` beside a `split`, but PyTorch's `unbind` is exported so.
    if each == 1 and not keepdims:
        return sequence_of(select(b, x, axis, index) for index in range(size))
    sizes = [min(each, size - start) for start in range(0, size, each)]
    return sequence_of(chunks(b, x, axis, sizes) if sizes else ())


@converter("ConcatFromSequence")
def concat_from_sequence(
    b: Builder, sequence: Node, *, axis: int, new_axis: bool = False
) -> list[Node]:
    require(length_of(sequence), "its sequence is empty")
    return defer(b, _join, *items_of(b, sequence), axis=axis, new_axis=new_axis)


@later
def _join(b: Builder, *items: Node, axis: int, new_axis: bool) -> Node:
    require(all(item.types for item in items), "its sequence holds more than tensors")
    kinds = {(item.dtype, item.rank) for item in items}
    require(len(kinds) == 1, "its tensors differ in element type or in rank")
    return (stack if new_axis else concat)(b, items, axis_of(axis, items[0].rank + new_axis))


@converter("SequenceMap")
def sequence_map(
    b: Builder, first: Node, *others: Node, body: Graph, captures: int = 0
) -> list[Node]:
    count, operands = length_of(first), (first, *others)
    require(len(body.inputs) == len(operands), "its body has the wrong number of inputs")
    require(count * (len(body.nodes) + 1) <= MAX_NODES, f"it unfolds to over {MAX_NODES:,} nodes")
    columns = [
        items_of(b, x) if is_sequence(x) and index < len(operands) - captures else [x] * count
        for index, x in enumerate(operands)
    ]
    require(all(len(column) == count for column in columns), "its sequences differ in length")
    rows = [inline(body, row) for row in zip(*columns, strict=True)]
    return [sequence_of(row[index] for row in rows) for index in range(len(body.outputs))]
