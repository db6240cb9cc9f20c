"""Stores once each matrix that a constant mask repeats.

The shift mask of a 3-D transformer has a matrix for each of hundreds of windows, and only eight
differ. Whole, it can outweigh the model's weights.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mlx_kiln.ir import Builder, Constant, DType, Node
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.table import is_local

_LARGE = 2**20
"""Elements. A smaller term stays in cache as it is."""


def without_repeats(mask: Node) -> Node:
    """The mask, with each of its large constant terms looked up in a table, if that halves it."""
    new: dict[Node, Node] = {}
    for node in ancestors([mask], operands_of=lambda x: x.inputs if is_local(x) else ()):
        if node.is_constant and (lookup := _as_lookup(node)):
            new[node] = lookup
        elif is_local(node) and any(x in new for x in node.inputs):
            new[node] = replace(node, inputs=tuple(new.get(x, x) for x in node.inputs))
    return new.get(mask, mask)


def _as_lookup(term: Node) -> Node | None:
    is_large = term.dtype.is_float and term.rank > 2 and term.size >= _LARGE
    if not (is_large and (kinds := ask(_kinds_of_matrix, term.constant))):
        return None
    build, (_, firsts) = Builder(), np.unique(kinds, return_index=True)
    matrices = build.reshape(term, (len(kinds), *term.shape[-2:]))
    distinct = build.emit("take", matrices, build.constant(firsts, DType.i32), axis=0)
    # The builder would fold this one too.
    lookup = Node("take", (distinct, build.constant(kinds, DType.i32)), {"axis": 0}, matrices.types)
    return build.reshape(lookup, term.shape)


def _kinds_of_matrix(term: Constant) -> tuple[int, ...] | None:
    """A number for each matrix, which equal ones share. None if over half are distinct."""
    numbers: dict[bytes, int] = {}
    matrices = term.numpy().reshape(-1, *term.type.shape[-2:])
    kinds = tuple(numbers.setdefault(x.tobytes(), len(numbers)) for x in matrices)
    return kinds if 2 * len(numbers) <= len(kinds) else None
