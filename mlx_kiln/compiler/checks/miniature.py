"""Shrinks a few steps to a size at which they are quick to check, keeping their kernels' text.

Many kernels have their channel counts in their text, so only other sizes are shrunk. Equal sizes
stay equal, and what the ops make of the new sizes is learnt as they are rebuilt.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, permutations, product

from mlx_kiln.ir import Builder, Graph, Node, Shape, TensorType
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.fusion import anchor_of, inner_nodes
from mlx_kiln.ir.row_regions import routes_of
from mlx_kiln.ir.types import require, with_size

_SMALL = 16


def miniatures(graph: Graph) -> Iterator[Graph]:
    """Yield small copies of a graph, the smallest first; none if its sizes cannot be followed."""
    if any(x.is_constant and not x.dtype.is_float for x in graph.nodes):
        return  # a table's indices would point past the end
    nodes = [inner for node in graph.nodes for inner in inner_nodes(node)]
    # Odd sizes leave every tile ragged, but a stride of 2 keeps sizes equal only if they are even.
    for kept, least in product(((), _tied_sizes(nodes)), (_SMALL + 1, _SMALL + 2)):
        try:
            small = _Shrinker(_factors(nodes), kept, least).graph(graph, {})
        except (ValueError, LookupError):
            continue
        yield small


def _tied_sizes(nodes: Iterable[Node]) -> list[int]:
    """Find the sizes along which strips are cut or joined, or that a reshape makes channels."""
    sizes: list[int] = []
    for node in nodes:
        if node.op in ("slice", "concat"):
            sizes += (x.shape[node.attrs["axis"]] for x in (node, *node.inputs))
        elif node.op == "reshape" and node.shape[-1:] != node.inputs[0].shape[-1:]:
            sizes += (*node.shape[-1:], *node.inputs[0].shape[-1:])
    return sizes


def _factors(nodes: Iterable[Node]) -> dict[int, Shape]:
    """Find the sizes that a reshape divides among several axes, as tokens into an image."""
    factors = {}
    for node in (node for node in nodes if node.op == "reshape"):
        for merged, split in permutations((node.shape[:-1], node.inputs[0].shape[:-1])):
            for start, end in combinations(range(len(split) + 1), 2):
                run = split[start:end]
                if math.prod(run) in merged and math.prod(run) > max(run):
                    factors[math.prod(run)] = run
    return factors


class _Shrinker(Builder):
    def __init__(self, factors: Mapping[int, Shape], kept: Iterable[int], least: int) -> None:
        super().__init__()
        self._factors, self._least = factors, least
        self._sizes = {size: size for size in kept}

    def graph(self, graph: Graph, given: dict[Node, Node], first: Sequence[Node] = ()) -> Graph:
        """Rebuild a graph at small sizes. The operands of `first` are sized before the others."""
        new = dict(given)
        for node in ancestors((*first, *graph.outputs), {*graph.inputs}):
            if node.op == "fusion":
                new[node] = self._fusion(node, new)
            else:
                for x in (x for x in node.inputs if x not in new):
                    new[x] = _resized(x, self._operand_shape(node, x))
                new[node] = self._node(node, [new[x] for x in node.inputs])
            self._learn(node.shape, new[node].shape)
        inputs = tuple(new[x] for x in graph.inputs)
        return Graph(inputs, tuple(new[output] for output in graph.outputs))

    def _operand_shape(self, node: Node, x: Node) -> Shape:
        if node.op == "attention":  # the number of keys is in its softmax's text
            axis = 1 if x is node.inputs[0] else 2 if x in node.inputs[3:] else None
            return with_size(x.shape, axis, min(x.shape[axis], _SMALL)) if axis else x.shape
        if node.op == "recur":
            return _few_steps(node, x)
        is_weight = node.op in ("conv", "matmul") and x is node.inputs[1]
        return x.shape if is_weight else self._shape(x.shape)

    def _learn(self, old: Shape, new: Shape) -> None:
        for start in range(len(old) - 1):
            for end in range(start + 1, len(old)):
                self._sizes.setdefault(math.prod(old[start:end]), math.prod(new[start:end]))

    def _size(self, size: int) -> int:
        if size not in self._sizes and size in self._factors:
            self._sizes[size] = math.prod(map(self._size, self._factors[size]))
        fresh = self._least + 2 * len([n for n in self._sizes if n > _SMALL])
        return self._sizes.setdefault(size, min(size, fresh))

    def _shape(self, shape: Shape) -> Shape:
        small = (*map(self._size, shape[:-1]), *shape[-1:])
        self._learn(shape, small)
        return small

    def _node(self, node: Node, operands: list[Node]) -> Node:
        if node.op == "interleave":
            lost = (a - b for a, b in zip(node.inputs[0].shape, operands[0].shape, strict=True))
            axes = zip(node.shape[1:-1], node.attrs["shifts"], list(lost)[1:-1], strict=True)
            sizes = tuple(size - len(shifts) * fewer for size, shifts, fewer in axes)
            return self.rebuild(node, operands, sizes=sizes)
        if "shape" in node.attrs:
            return self.rebuild(node, operands, shape=self._shape(node.shape))
        return self.rebuild(node, operands)

    def _fusion(self, node: Node, new: dict[Node, Node]) -> Node:
        body: Graph = node.attrs["body"]
        pairs = list(zip(body.inputs, node.inputs, strict=True))
        given = {inner: _resized(inner, new[x].shape) for inner, x in pairs if x in new}
        anchor = anchor_of(node)
        small = self.graph(body, given, [] if anchor is node else [anchor])
        require("by_rows" not in node.attrs or routes_of(small), "its rows no longer agree")
        for x, inner in zip(node.inputs, small.inputs, strict=True):
            new.setdefault(x, _resized(x, inner.shape))
        return self.rebuild(node, [new[x] for x in node.inputs], body=small)


def _few_steps(recur: Node, x: Node) -> Shape:
    """Return the shape of a recurrence's operand, for a few steps of a few sequences."""
    steps, batch = (min(size, _SMALL + 1) for size in recur.inputs[0].shape[:2])
    if x is recur.inputs[2]:
        return with_size(x.shape, 2, batch)
    return (steps, batch, *x.shape[2:]) if x is recur.inputs[0] or x.rank == 2 else x.shape


def _resized(node: Node, shape: Shape) -> Node:
    return replace(node, types=(TensorType(node.dtype, shape),))
