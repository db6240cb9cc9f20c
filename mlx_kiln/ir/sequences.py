"""Sequences of tensors. They exist only while a model is specialised, and no plan holds one.

A sequence is an untyped node. Its operands are the sequence that it `extends`, if any, and its own
items. Those may be bundled: laid end to end in one vector, with their `shapes` and `ends` noted.
Its length is known even while some items wait for a later stage.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice, takewhile

from mlx_kiln.ir.builder import Builder
from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.types import require

STORED_OPERAND: dict[str, int] = {}
"""For a dialect op, an operand that it only puts in a sequence, and so need not wait for."""

BUNDLE = 16
"""This many pieces are joined into one, so that no stage of a loop has many to hand on."""


def is_sequence(node: Node) -> bool:
    return node.op == "sequence"


def sequence_of(items: Iterable[Node]) -> Node:
    operands = tuple(items)
    return Node("sequence", operands, {"length": len(operands), "extends": False, "level": 0})


def appended(sequence: Node, item: Node) -> Node:
    """It refers to the shorter sequence, so that a loop which fills one takes linear time."""
    attrs = {"length": length_of(sequence) + 1, "extends": True, "level": 0}
    return Node("sequence", (sequence, item), attrs)


def length_of(sequence: Node) -> int:
    require(is_sequence(sequence), "it is given a tensor in place of a sequence")
    return int(sequence.attrs["length"])


def item_at(b: Builder, sequence: Node, index: int) -> Node:
    link = next(link for link in _links(sequence) if _start(link) <= index)
    return _own_item(b, link, index - _start(link))


def items_of(b: Builder, sequence: Node) -> list[Node]:
    return [
        _own_item(b, link, index)
        for link in reversed(list(_links(sequence)))
        for index in range(length_of(link) - _start(link))
    ]


def bundled(b: Builder, sequence: Node, level: int = 0) -> Node:
    """The same items in fewer tensors, once many have been handed from stage to stage."""

    def run() -> Iterator[Node]:
        return takewhile(lambda link: link.attrs["level"] == level, _links(sequence))

    newest = list(islice((x for link in run() for x in _pieces(link)), BUNDLE))
    if len(newest) < BUNDLE or all(x.op != "input" or not x.size for x in newest):
        return sequence
    links = list(run())[::-1]
    pieces = [x for link in links for x in _pieces(link)]
    if not all(x.types and x.dtype is pieces[0].dtype for x in pieces):
        return sequence
    shapes = tuple(
        shape
        for link in links
        for shape in (link.attrs["shapes"] if level else [x.shape for x in _pieces(link)])
    )
    vector = b.emit("concat", *(b.reshape(x, (x.size,)) for x in pieces if x.size), axis=0)
    earlier = links[0].inputs[0] if links[0].attrs["extends"] else sequence_of(())
    attrs = {"length": length_of(sequence), "extends": True, "level": level + 1, "shapes": shapes}
    ends = tuple(accumulate(map(math.prod, shapes)))
    return bundled(b, Node("sequence", (earlier, vector), {**attrs, "ends": ends}), level + 1)


def _links(sequence: Node) -> Iterator[Node]:
    """The sequence, the one that it extends, and so on."""
    yield sequence
    while length_of(sequence) and sequence.attrs["extends"]:
        sequence = sequence.inputs[0]
        yield sequence


def _start(link: Node) -> int:
    return length_of(link.inputs[0]) if link.attrs["extends"] else 0


def _pieces(link: Node) -> tuple[Node, ...]:
    return link.inputs[1:] if link.attrs["extends"] else link.inputs


def _own_item(b: Builder, link: Node, index: int) -> Node:
    if not link.attrs["level"]:
        return _pieces(link)[index]
    shape, end = link.attrs["shapes"][index], link.attrs["ends"][index]
    size = math.prod(shape)
    return b.reshape(b.slice(link.inputs[1], 0, end - size if size else 0, size), shape)
