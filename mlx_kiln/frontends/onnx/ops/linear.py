"""Matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence

from mlx_kiln.frontends.building.basics import broadcast, part, permute, reduced, scaled, squeeze
from mlx_kiln.frontends.building.products import product_of
from mlx_kiln.frontends.onnx.registry import converter
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.types import require

Labelled = tuple[Node, list[str]]
"""A tensor, and Einsum's label for each of its axes."""


@converter("MatMul")
def matmul(b: Builder, x: Node, y: Node) -> Node:
    return product_of(b, "matmul", x, y)


@converter("Gemm")
def gemm(
    b: Builder,
    x: Node,
    y: Node,
    bias: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Node:
    require(x.rank and y.rank == 2, f"cannot multiply {x.type} by {y.type}")
    product = matmul(
        b, b.move_axis(x, -1, -2) if transA else x, b.transpose(y, (1, 0)) if transB else y
    )
    whole = x.dtype.is_float or (alpha % 1 == 0 and beta % 1 == 0)
    dtype = x.dtype if whole else DType.f64
    result = scaled(b, b.cast(product, dtype), alpha)
    if bias is not None and beta != 0:
        result = b.emit("add", result, scaled(b, b.cast(bias, dtype), beta))
        require(result.shape == product.shape, f"{bias.type} is no bias for {product.type}")
    return b.cast(result, x.dtype)


@converter("Det")
def determinant(b: Builder, x: Node) -> Node:
    return b.emit("determinant", x)


@converter("Einsum")
def einsum(b: Builder, *operands: Node, equation: str) -> Node:
    terms, output = _parse(equation.replace(" ", ""), operands)
    tensors = [_diagonal(b, x, labels) for x, labels in zip(operands, terms, strict=True)]
    result = tensors.pop(0)
    while tensors:
        other = tensors.pop(0)
        wanted = {*output, *(label for _, labels in tensors for label in labels)}
        result = _contract(b, result, other, wanted)
    return _arranged(b, _summed(b, result, set(output)), output)


def _parse(equation: str, operands: Sequence[Node]) -> tuple[list[list[str]], list[str]]:
    """Each axis under an ellipsis is labelled by its distance from the ellipsis' end."""

    def labels(term: str, spare: int) -> list[str]:
        require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term), f"bad equation {equation!r}")
        head, dots, tail = term.partition("...")
        return [*head, *(map(str, range(spare, 0, -1)) if dots else ()), *tail]

    left, arrow, right = equation.partition("->")
    spelled = left.split(",")
    require(len(spelled) == len(operands), f"{equation!r} is not for {len(operands)} operand(s)")
    terms = [
        labels(term, x.rank - len(term) + 3) for term, x in zip(spelled, operands, strict=True)
    ]
    for term, x in zip(terms, operands, strict=True):
        require(len(term) == x.rank, f"{equation!r} does not fit {x.type}")
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(x for x in counts if x.isalpha() and counts[x] == 1))
    output = labels(right, sum(map(str.isdigit, counts)))
    require(len(counts.keys() & output) == len(output), f"bad equation {equation!r}")
    return terms, output


def _diagonal(b: Builder, x: Node, labels: list[str]) -> Labelled:
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(x.rank) if axis not in pair]
        x = permute(b, x, [*others, *pair])
        size = x.shape[-1]
        require(x.shape[-2] == size, f"the axes labelled {repeated[0]!r} differ in size")
        x = part(b, b.reshape(x, (*x.shape[:-2], size * size)), len(others), 0, size, size + 1)
        labels = [*(labels[axis] for axis in others), repeated[0]]
    return x, labels


def _summed(b: Builder, tensor: Labelled, wanted: set[str]) -> Labelled:
    x, labels = tensor
    axes = [axis for axis, label in enumerate(labels) if label not in wanted]
    return squeeze(b, reduced(b, x, "sum", *axes), axes), [x for x in labels if x in wanted]


def _arranged(b: Builder, tensor: Labelled, order: list[str]) -> Node:
    x, labels = tensor
    return permute(b, x, [labels.index(label) for label in order])


def _contract(b: Builder, left: Labelled, right: Labelled, wanted: set[str]) -> Labelled:
    left, right = _summed(b, left, wanted | {*right[1]}), _summed(b, right, wanted | {*left[1]})
    shared = [label for label in left[1] if label in right[1]]
    batch = [label for label in shared if label in wanted]
    inner = [label for label in shared if label not in wanted]
    rows, columns = ([x for x in labels if x not in shared] for _, labels in (left, right))
    x, y = _arranged(b, left, batch + rows + inner), _arranged(b, right, batch + inner + columns)

    lead = len(batch)
    row_sizes, column_sizes = x.shape[lead : lead + len(rows)], y.shape[lead + len(inner) :]
    depth = broadcast_shape(x.shape[lead + len(rows) :], y.shape[lead : lead + len(inner)])
    x = broadcast(b, x, x.shape[:lead] + row_sizes + depth)
    y = broadcast(b, y, y.shape[:lead] + depth + column_sizes)
    product = b.emit(
        "matmul",
        b.reshape(x, (*x.shape[:lead], math.prod(row_sizes), math.prod(depth))),
        b.reshape(y, (*y.shape[:lead], math.prod(depth), math.prod(column_sizes))),
    )
    return b.reshape(
        product, product.shape[:lead] + row_sizes + column_sizes
    ), batch + rows + columns
