"""Stores once each matrix that a constant mask repeats.

The shift mask of a 3-D transformer has a matrix for each of hundreds of windows, and only eight
differ. Whole, it can outweigh the model's weights.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mlx_kiln.ir import Builder, Constant, Node, TensorType
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.graph import ancestors, constant_node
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
    if not (is_large and (found := ask(_distinct_matrices, term.constant))):
        return None
    matrices, table = map(constant_node, found)
    taken = TensorType(term.dtype, (table.size, *term.shape[-2:]))
    # A builder would fold it again.
    return Builder().reshape(Node("take", (matrices, table), {"axis": 0}, (taken,)), term.shape)


def _distinct_matrices(term: Constant) -> tuple[Constant, Constant] | None:
    """Those matrices, and which of them stands at each place."""
    matrices = term.numpy().reshape(-1, *term.type.shape[-2:])
    numbers: dict[bytes, int] = {}
    table = np.array([numbers.setdefault(x.tobytes(), len(numbers)) for x in matrices], np.int32)
    if 2 * len(numbers) > len(table):
        return None
    _, firsts = np.unique(table, return_index=True)
    return Constant.of(matrices[firsts]), Constant.of(table)
