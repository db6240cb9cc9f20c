"""Quantised weights that stay packed, and ONNX Runtime's ops that read them."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from mlx_kiln.frontends.building.basics import apply, axis_of, part, plus, take
from mlx_kiln.frontends.building.indexing import checked
from mlx_kiln.frontends.nibbles import Nibbles
from mlx_kiln.frontends.onnx.ops.indexing import gather
from mlx_kiln.frontends.onnx.ops.linear import matmul
from mlx_kiln.frontends.onnx.registry import MICROSOFT, converter
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.constant import VECTOR
from mlx_kiln.ir.ops.codes import block_counts, words_type
from mlx_kiln.ir.ops.packed import REAL_TYPES
from mlx_kiln.ir.types import ceil_div, require, with_size
from mlx_kiln.ir.unpacking import PackedWeight

_SMALLEST_PACKED = 1024
"""Fewer elements are not worth a launch at each call."""


def stays_packed(x: Node, scales: Node, dtype: DType) -> bool:
    """Whether these codes are a weight, and not an activation, a bias or a norm's gain."""
    is_large = x.size >= _SMALLEST_PACKED and (x.rank > 1 or x.size > VECTOR)
    is_real = scales.dtype in REAL_TYPES and dtype in REAL_TYPES
    return x.is_constant and x.dtype in (DType.i8, DType.u8) and is_large and is_real


def blocks_along(shape: Shape, axis: int, block_size: int) -> Shape:
    """The blocks that share a scale: runs along an axis, or with a size of 0 each slice of it."""
    require(block_size >= 0, f"its block_size is {block_size}")
    others = (1,) * len(shape) if block_size else shape
    return with_size(others, axis_of(axis, len(shape)), block_size or 1)


def unpacked(
    b: Builder, x: Node, scales: Node, zeros: Node | None, blocks: Shape, dtype: DType
) -> Node:
    """The weight that integers stand for. They are of 4 bits if the file's were."""
    bits = 4 if x.is_constant and isinstance(x.constant, Nibbles) else 8
    counts, raised = block_counts(x.shape, blocks), 2 ** (bits - 1) * (x.dtype is DType.i8)
    for term in filter(None, (scales, zeros)):
        is_vector = term.shape == (term.size,) and term.size == max(counts) == np.prod(counts)
        fits = term.shape == counts or is_vector or term.size == 1
        require(fits, f"{term.type} does not fit {x.type} in blocks of {list(blocks)}")
    if zeros is None:
        zeros = b.constant(raised, DType.u8)
    else:
        require(zeros.dtype is x.dtype, f"the zero points {zeros.type} are not like {x.type}")
        zeros = b.reshape(zeros, counts if zeros.size > 1 else ())
        if raised:
            zeros = apply(b, "add", b.emit("bitcast", zeros, dtype=DType.u8), raised)
    scales = b.reshape(scales, counts) if scales.size > 1 else _filled(b, scales, counts)
    words = b.emit("pack", x, bits=bits)
    return PackedWeight(b, words, scales, zeros, bits, x.shape, blocks, dtype).expanded()


def _filled(b: Builder, value: Node, shape: Shape) -> Node:
    return b.emit("broadcast", b.reshape(value, ()), shape=shape)


def _fields(b: Builder, packed: Node, shape: Shape, bits: int) -> Node:
    """A byte for each zero point. Each row of them starts a byte, and fills it from its low end."""
    row = ceil_div(shape[-1] * bits, 8)
    fits = packed.size * shape[-1] == np.prod(shape) * row
    require(fits, f"{packed.type} does not hold {list(shape)} zero points of {bits} bits")
    if bits == 8:
        return b.reshape(packed, shape)
    column = b.reshape(packed, (*shape[:-1], row, 1))
    shifted = b.emit("shift_right", column, b.constant(range(0, 8, bits), DType.u8))
    fields = b.reshape(apply(b, "bit_and", shifted, 2**bits - 1), (*shape[:-1], row * 8 // bits))
    return part(b, fields, len(shape) - 1, 0, shape[-1])


def _in_bytes(
    b: Builder, data: Node, scales: Node, zeros: Node | None, bits: int, blocks: Shape
) -> PackedWeight:
    """A weight whose codes ONNX Runtime has packed along the last axis of `data`."""
    require(data.dtype is DType.u8, f"{data.type} is no packed weight")
    shape = (*data.shape[:-1], data.shape[-1] * 8 // bits)
    counts = block_counts(shape, blocks)
    require(scales.size == np.prod(counts), f"{scales.type} does not hold {list(counts)} scales")
    if zeros is None:
        zeros = b.constant(2 ** (bits - 1), DType.u8)
    elif zeros.dtype is DType.u8:
        zeros = _fields(b, zeros, counts, bits)
    else:
        zeros = b.reshape(zeros, counts)
    words = b.reshape(b.emit("pack", data, bits=8), words_type(shape, bits).shape)
    return PackedWeight(
        b, words, b.reshape(scales, counts), zeros, bits, shape, blocks, scales.dtype
    )


@converter("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(
    b: Builder,
    x: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
) -> Node:
    """`accuracy_level` only permits less precision than is used here."""
    require(x.rank and x.shape[-1] == K, f"{x.type} does not end in K={K}")
    require(block_size > 0 and block_size * bits % 8 == 0, f"its block_size is {block_size}")
    if not packed.size:  # a projection that is left out
        return plus(b, b.full((*x.shape[:-1], N), 0, x.dtype), bias)
    depth = K + -K % block_size
    fits = packed.size * 8 == N * depth * bits
    require(fits, f"{packed.type} does not hold {N} rows of {depth} codes of {bits} bits")
    data = b.reshape(packed, (N, packed.size // N))
    weight = _in_bytes(b, data, scales, zeros, bits, (1, block_size))
    if groups is not None:
        require(groups.shape in ((K,), (depth,)), f"{groups.type} is no g_idx for K={K}")
        groups = checked(b, part(b, groups, 0, 0, K), depth // block_size)
        if (order := _order_by_block(groups, block_size)) is None:
            return plus(b, matmul(b, x, b.transpose(_by_groups(weight, groups), (1, 0))), bias)
        if order != sorted(order):
            x = take(b, x, order, x.rank - 1)
            weight = weight.with_codes(lambda codes: take(b, codes, [*order, *range(K, depth)], 1))
    x = b.pad(x, (0,) * x.rank, (*(0,) * (x.rank - 1), depth - K))
    return plus(b, matmul(b, x, b.transpose(weight.expanded(), (1, 0))), bias)


def _order_by_block(groups: Node, block_size: int) -> list[int] | None:
    """The columns in an order that makes plain blocks of their groups, as it does of GPTQ's."""
    if not groups.is_constant:
        return None
    table = groups.constant.numpy()
    order = np.argsort(table, kind="stable")
    is_plain = np.array_equal(table[order], np.arange(table.size) // block_size)
    return list(map(int, order)) if is_plain else None


def _by_groups(weight: PackedWeight, groups: Node) -> Node:
    """The weight whose every column names the block whose scale and zero point it takes."""
    b = weight.build

    def of_columns(term: Node) -> Node:
        if not term.rank:
            return b.cast(term, DType.f32)
        return b.emit("take", b.cast(b.emit("unfolded", term), DType.f32), groups, axis=1)

    one, zero = b.full((1, 1), 1, DType.f32), b.constant(0, DType.u8)
    codes = replace(weight, scales=one, zeros=zero, blocks=weight.shape, dtype=DType.f32)
    steps = b.emit("sub", part(b, codes.expanded(), 1, 0, groups.size), of_columns(weight.zeros))
    return b.cast(b.emit("mul", steps, of_columns(weight.scales)), weight.dtype)


@converter("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    b: Builder,
    data: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    require(block_size > 0, f"its block_size is {block_size}")
    blocks = blocks_along(data.shape, quantize_axis, block_size)
    if data.is_constant and isinstance(data.constant, Nibbles):
        table = unpacked(b, data, scales, zeros, blocks, scales.dtype)
    else:
        table = _in_bytes(b, data, scales, zeros, bits, blocks).expanded()
    return gather(b, table, indices, axis=gather_axis)
