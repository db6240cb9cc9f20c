"""Ops on quantised weights of any shape and any blocks, whose value is (code - zero) * scale.

Codes are unsigned, and fill uint32 words in row-major order, from the low end of each.
"""

from __future__ import annotations

import math
from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_kiln.ir.graph import Node, ancestors
from mlx_kiln.ir.ops.packed import REAL_TYPES, WORD_BITS
from mlx_kiln.ir.table import is_local, op, temporaries, traits
from mlx_kiln.ir.types import DType, Shape, TensorType, ceil_div, require, to_numpy

Bits = Literal[2, 4, 8]


def words_type(shape: Shape, bits: int) -> TensorType:
    """A row for each index of the first axis, as in MLX's layout, if each takes whole words."""
    row, spare = divmod(math.prod(shape[1:]) * bits, WORD_BITS)
    flat = (ceil_div(math.prod(shape) * bits, WORD_BITS),)
    return TensorType(DType.u32, flat if spare else (shape[0], row))


def block_counts(shape: Shape, blocks: Shape) -> Shape:
    return tuple(ceil_div(size, block) for size, block in zip(shape, blocks, strict=True))


def is_packed_weight(node: Node) -> bool:
    """Whether a value is made from constants alone, and is none itself so that they stay packed."""
    first = node
    while is_local(first):
        first = first.inputs[0]
    return traits(first).expands and all(x.inputs or x.is_constant for x in ancestors([node]))


def _pack_type(codes: TensorType, *, bits: int) -> TensorType:
    require(codes.dtype in (DType.u8, DType.i8) and codes.shape, f"{codes} holds no codes")
    return words_type(codes.shape, bits)


@op("pack", _pack_type)
def pack(codes: mx.array, *, bits: Bits) -> mx.array:
    """The words for a byte a code. Signed codes are raised by half their range.

    Fields are moved in NumPy, since a recipe's temporaries would not count in the plan's peak.
    """
    data = codes.flatten()
    if bits < 8 or codes.dtype == mx.int8:
        fields = np.pad(to_numpy(data).view(np.uint8), (0, -data.size % (WORD_BITS // bits)))
        fields += (codes.dtype == mx.int8) << (bits - 1)
        joined = sum(fields[i :: 8 // bits] << (i * bits) for i in range(8 // bits))
        data = mx.array(joined)
    elif spare := -data.size % 4:
        data = mx.pad(data, (0, spare))
    return data.view(mx.uint32).reshape(words_type(codes.shape, bits).shape)


def _codes_type(words: TensorType, *, bits: int, shape: Shape) -> TensorType:
    fits = words.dtype is DType.u32 and shape and words.size == words_type(shape, bits).size
    require(fits, f"{words} does not hold {list(shape)} codes of {bits} bits")
    return TensorType(DType.u8, shape)


@op("codes_of", _codes_type)
def codes_of(words: mx.array, *, bits: Bits, shape: Shape) -> mx.array:
    """The inverse of `pack`, and in NumPy for the same reason."""
    data = to_numpy(words).reshape(-1).view(np.uint8)
    fields = np.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    return mx.array(fields.reshape(-1)[: math.prod(shape)].reshape(shape))


def _unpack_type(
    words: TensorType,
    scales: TensorType,
    zeros: TensorType,
    *,
    bits: int,
    shape: Shape,
    blocks: Shape,
    dtype: DType,
) -> TensorType:
    _codes_type(words, bits=bits, shape=shape)
    fits = scales.dtype in REAL_TYPES and scales.shape == block_counts(shape, blocks)
    require(fits, f"{scales} cannot scale {list(shape)} in blocks of {list(blocks)}")
    fits = zeros.dtype in (DType.u8, *REAL_TYPES) and zeros.shape in (scales.shape, ())
    require(fits, f"the zero points {zeros} do not fit the scales {scales}")
    require(dtype in REAL_TYPES, f"a weight cannot be expanded to {dtype}")
    return TensorType(dtype, shape)


def _unpack_scratch(node: Node) -> int:
    """Two byte tensors and three of float32, and the scales and zeros, spread if need be."""
    is_ragged = any(n % block for n, block in zip(node.shape, node.attrs["blocks"], strict=True))
    return 14 * node.size + 8 * node.inputs[1].size + 32 * node.size * is_ragged


@op("unpack", _unpack_type, side_operands=True, expands=True, scratch=_unpack_scratch)
def unpack(
    words: mx.array,
    scales: mx.array,
    zeros: mx.array,
    *,
    bits: Bits,
    shape: Shape,
    blocks: Shape,
    dtype: DType,
) -> mx.array:
    """The weight, in which each block of elements shares a scale and a zero point.

    One zero point of rank 0 may serve them all. The last block along an axis may be short.
    """
    shifts = mx.arange(0, 8, bits, dtype=mx.uint8)
    fields = (words.view(mx.uint8)[..., None] >> shifts) & (2**bits - 1)
    terms = [x.astype(mx.float32) for x in (scales, zeros)]
    split: list[int] = []
    for axis, (size, block) in enumerate(zip(shape, blocks, strict=True)):
        if size % block:
            terms = [mx.take(x, mx.arange(size) // block, axis) if x.ndim else x for x in terms]
        split += (size, 1) if size % block else (size // block, block)
    inner = tuple(range(1, len(split), 2))
    scales, zeros = (mx.expand_dims(x, inner) if x.ndim else x for x in terms)
    codes = fields.flatten()[: math.prod(shape)].reshape(split)
    return ((codes - zeros) * scales).astype(dtype.mlx).reshape(shape)


@op("unfolded", lambda x: x, view=True, expands=True, scratch=temporaries(0))
def unfolded(x: mx.array) -> mx.array:
    """The same value, but no constant. What follows from it is made at each call, and not kept."""
    return x
