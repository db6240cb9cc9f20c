"""PyTorch's rules for the type in which an op combines tensors and Python numbers."""

from __future__ import annotations

from functools import reduce

import numpy as np

from mlx_kiln.frontends.building.basics import highest, lowest
from mlx_kiln.frontends.pytorch.dialect import Operand
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require


def as_type(b: Builder, x: Operand, dtype: DType) -> Node:
    if isinstance(x, Node):
        return b.cast(x, dtype)
    fits = dtype.is_float or dtype is DType.bool or lowest(dtype) <= x <= highest(dtype)
    require(fits, f"{x} does not fit in {dtype}")
    return b.constant(x, dtype)


def wide_type(dtype: DType) -> DType:
    return DType.f32 if dtype.is_half else dtype


def for_arithmetic(b: Builder, dtype: DType, *operands: Operand) -> list[Node]:
    """The operands of an op that gives `dtype`. A number is never rounded to a half type."""
    if dtype.is_half and not all(_is_held_by(x, dtype) for x in operands):
        dtype = DType.f32
    return [as_type(b, x, dtype) for x in operands]


def _is_held_by(x: Operand, half: DType) -> bool:
    if isinstance(x, Node):
        return x.rank > 0 or x.dtype is half
    with np.errstate(over="ignore"):
        return float(np.asarray(x).astype(half.numpy)) == x


def for_comparison(b: Builder, x: Operand, y: Operand) -> list[Node]:
    """Tensors outrank those with no axes, which outrank numbers, among types of one kind."""
    ranked = [(_kind(dtype), rank, dtype) for rank, dtype in map(_rank_and_type, (x, y))]
    best = max(each[:2] for each in ranked)
    dtype = reduce(_holding_both, (each[2] for each in ranked if each[:2] == best))
    return [as_type(b, x, dtype), as_type(b, y, dtype)]


def _rank_and_type(x: Operand) -> tuple[int, DType]:
    if isinstance(x, Node):
        return 2 if x.rank else 1, x.dtype
    return 0, {bool: DType.bool, int: DType.i64, float: DType.f32}[type(x)]


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype is not DType.bool)


def _holding_both(one: DType, other: DType) -> DType:
    if one.is_float:
        return one if one is other else DType.f64 if DType.f64 in (one, other) else DType.f32
    return DType.of(np.empty(0, np.promote_types(one.numpy, other.numpy)))
