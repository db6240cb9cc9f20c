"""Cutting a signal into frames that overlap, and adding such frames back into one."""

from __future__ import annotations

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.rows import Part, Rows
from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import TensorType, ceil_div, require


def _frames_type(x: TensorType, *, length: int, hop: int) -> TensorType:
    batch, samples, channels = x.shape
    require(hop > 0 and 0 < length <= samples, f"its frames do not fit {x}")
    return TensorType(x.dtype, (batch, (samples - length) // hop + 1, length, channels))


def _frames_part(node: Node, rows: Rows) -> Part | None:
    if rows.axis != 1:
        return None if rows.axis else Part({0: rows})
    hop = node.attrs["hop"]
    return Part({0: Rows(1, rows.start * hop, (rows.stop - 1) * hop + node.attrs["length"])})


@op("frames", _frames_type, part=_frames_part, scratch=lambda node: node.inputs[0].type.nbytes)
def frames(x: mx.array, *, length: int, hop: int) -> mx.array:
    """[batch, samples, channels] as [batch, frames, length, channels]."""
    batch, samples, channels = x.shape
    shape = (batch, (samples - length) // hop + 1, length, channels)
    view = mx.as_strided(x, shape, (samples * channels, hop * channels, channels, 1))
    return mx.pad(view, 0)  # a copy, which the predicted peak takes to be in order


def _overlap_type(x: TensorType, *, hop: int) -> TensorType:
    batch, count, length = x.shape
    require(x.dtype.is_float and hop > 0 and length > 0, f"cannot overlap {x} every {hop} samples")
    return TensorType(x.dtype, (batch, count + ceil_div(length, hop) - 1, hop))


def _overlap_part(node: Node, rows: Rows) -> Part:
    if rows.axis == 0:
        return Part({0: rows})
    count = node.inputs[0].shape[1]
    first = max(0, rows.start - (node.shape[1] - count))
    return Part({0: Rows(1, first, min(rows.stop, count))}, surplus=rows.start - first)


def _overlap_scratch(node: Node) -> int:
    batch, blocks, hop = node.shape
    layers = blocks - node.inputs[0].shape[1] + 1
    staggered = TensorType(node.dtype, (batch, layers, blocks + 1, hop))
    return 4 * staggered.wide_bytes + node.type.wide_bytes


@op("overlap_add", _overlap_type, part=_overlap_part, costly=True, scratch=_overlap_scratch)
def overlap_add(x: mx.array, *, hop: int) -> mx.array:
    """The sum of [batch, frames, length], each frame `hop` samples after the one before.

    The result is [batch, blocks, hop], with zeros after the end of the last frame.
    """
    batch, count, length = x.shape
    layers = ceil_div(length, hop)
    blocks = count + layers - 1
    y = widened(x)
    if length % hop:
        y = mx.pad(y, [(0, 0), (0, 0), (0, -length % hop)])
    y = y.reshape(batch, count, layers, hop).swapaxes(1, 2)
    # Read with rows one block shorter than they are, layer i starts i blocks late.
    y = mx.pad(y, [(0, 0), (0, 0), (0, layers), (0, 0)]).reshape(batch, -1, hop)
    return y[:, : layers * blocks].reshape(batch, layers, blocks, hop).sum(1).astype(x.dtype)
