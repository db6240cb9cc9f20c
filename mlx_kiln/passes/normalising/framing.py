"""Finds sliding windows in gathers and scatters, as `unfold` and `torch.istft` are exported.

Their tables are as large as the frames, and a scatter cannot be made in strips. `frames` and
`overlap_add` need no table, and can.
"""

from __future__ import annotations

import math

import numpy as np

from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.sliding import Windows, windows_of_sum, windows_of_table
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.passes.matching.patterns import Op
from mlx_kiln.passes.matching.rewriter import Rewriter, rule

_LEAST_INDICES = 2**12
"""A smaller table costs less than the ops that would replace it."""


def _windows_of(indices: Node, size: int) -> Windows | None:
    """The windows that some indices run through in order, if all lie on an axis of this size."""
    if indices.dtype.is_float or indices.dtype.itemsize < 4 or indices.size < _LEAST_INDICES:
        return None
    found, first = None, indices.inputs[0] if indices.inputs else indices
    if indices.is_constant:
        found = windows_of_table(indices.constant.numpy())
    elif indices.op == "checked_index":
        found = _windows_of(first, indices.attrs["size"])
    elif indices.op in ("reshape", "cast"):
        found = _windows_of(first, size)
    elif indices.op == "take" and first.is_constant and first.rank == 1:
        if np.array_equal(first.constant.numpy(), np.arange(first.size)):
            found = _windows_of(indices.inputs[1], first.size)
    else:
        found = windows_of_sum(indices)
    return found if found and 0 <= found.start <= size - found.span else None


def _samples(build: Builder, x: Node, start: int, count: int) -> Node:
    return x if count == x.shape[1] else build.slice(x, 1, start, count)


@rule(Op("take"))
def gather_as_frames(build: Rewriter, node: Node) -> Node | None:
    (x, indices), axis = node.inputs, node.attrs["axis"]
    # A vector of indices already has a kernel, and strips.
    is_signal = x.dtype.is_float and x.size and indices.rank > 1
    if not is_signal or not (windows := _windows_of(indices, x.shape[axis])):
        return None
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    signal = build.reshape(x, shape)
    signal = _samples(build, signal, windows.start, windows.span)
    cut = build.emit("frames", signal, length=windows.length, hop=windows.hop)
    return build.reshape(cut, node.shape)


@rule(Op("scatter"))
def scatter_as_overlap_add(build: Rewriter, node: Node) -> Node | None:
    x, rows, updates = node.inputs
    is_sum = node.attrs["how"] == "add" and x.dtype.is_float and x.size
    if not is_sum or not (windows := _windows_of(rows, x.shape[0])):
        return None
    if ceil_div(windows.length, windows.hop) > windows.frames:  # it would mostly add padding
        return None
    samples, batch = x.shape[0], x.size // x.shape[0]
    by_signal = build.transpose(build.reshape(updates, (rows.size, batch)), (1, 0))
    cut = build.reshape(by_signal, (batch, windows.frames, windows.length))
    blocks = build.emit("overlap_add", cut, hop=windows.hop)
    total = _samples(build, build.reshape(blocks, (batch, blocks.size // batch)), 0, windows.span)
    total = build.pad(total, (0, windows.start), (0, samples - windows.start - windows.span))
    return build.emit("add", x, build.reshape(build.transpose(total, (1, 0)), x.shape))
