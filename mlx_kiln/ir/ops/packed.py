"""Ops on weights in MLX's own quantised layout.

`words` holds a code of `bits` bits for each element, from the low end of each uint32, along the
last axis. Each `group_size` codes share a scale and, in the affine mode, a bias.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.rows import Part, Rows
from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import DType, Shape, TensorType, require

Mode = Literal["affine", "mxfp4", "mxfp8", "nvfp4"]

WORD_BITS = 32
AFFINE_GROUPS = (128, 64, 32)
_LAYOUTS = {
    "affine": {(bits, group) for bits in (1, 2, 3, 4, 5, 6, 8) for group in AFFINE_GROUPS},
    "mxfp4": {(4, 32)},
    "mxfp8": {(8, 32)},
    "nvfp4": {(4, 16)},
}
"""The bits and group sizes that MLX has kernels for."""
REAL_TYPES = (DType.f32, DType.f16, DType.bf16)


def _weight_shape(
    words: TensorType, terms: tuple[TensorType, ...], bits: int, group_size: int, mode: str
) -> Shape:
    """The shape that these words stand for. `terms` are their scales, and any biases."""
    known = (bits, group_size) in _LAYOUTS[mode]
    require(known, f"MLX has no {mode} layout of {bits} bits in groups of {group_size}")
    require(words.dtype is DType.u32 and words.shape, f"{words} is no packed weight")
    groups, spare = divmod(words.shape[-1] * WORD_BITS, bits * group_size)
    require(not spare, f"a row of {words} is not whole groups of {group_size} at {bits} bits")
    count, dtypes = (2, REAL_TYPES) if mode == "affine" else (1, (DType.u8,))
    wanted = "scales and biases" if count == 2 else "scales and no biases"
    require(len(terms) == count, f"the mode {mode} takes {wanted}")
    for term in terms:
        fits = term.dtype in dtypes and term.shape == (*words.shape[:-1], groups)
        require(fits, f"{term} does not fit {words} in {mode} groups of {group_size}")
    return (*words.shape[:-1], groups * group_size)


def _scales_and_biases(terms: Iterable[mx.array]) -> tuple[mx.array, mx.array | None]:
    scales, *biases = terms
    return scales, next(iter(biases), None)


def _converted_terms(node: Node) -> int:
    """The bytes of the scales and biases that must first be cast to the result's type."""
    terms = (x for x in node.inputs[-2:] if node.attrs["mode"] == "affine")
    return sum(x.size * node.dtype.itemsize for x in terms if x.dtype is not node.dtype)


def _dequantise_type(
    words: TensorType, *terms: TensorType, bits: int, group_size: int, mode: str, dtype: DType
) -> TensorType:
    require(dtype in REAL_TYPES, f"a weight cannot be expanded to {dtype}")
    return TensorType(dtype, _weight_shape(words, terms, bits, group_size, mode))


def _dequantise_scratch(node: Node) -> int:
    """A result in the scales' own type, before it is cast."""
    scales = node.inputs[1].dtype
    return node.size * scales.itemsize if scales not in (node.dtype, DType.u8) else 0


@op(
    "dequantise",
    _dequantise_type,
    side_operands=True,
    expands=True,
    scratch=_dequantise_scratch,
)
def dequantise(
    words: mx.array, *terms: mx.array, bits: int, group_size: int, mode: Mode, dtype: DType
) -> mx.array:
    """The weight that `words`, its scales and any biases stand for."""
    shape = (*words.shape[:-1], words.shape[-1] * WORD_BITS // bits)
    if not words.size:
        return mx.zeros(shape, dtype.mlx)
    rows, *others = (x if x.ndim > 1 else x[None] for x in (words, *terms))
    scales, biases = _scales_and_biases(others)
    weight = mx.dequantize(rows, scales, biases, group_size, bits, mode, dtype=dtype.mlx)
    return weight.reshape(shape)


def _product_type(
    x: TensorType,
    words: TensorType,
    *terms: TensorType,
    bits: int,
    group_size: int,
    mode: str,
    transpose: bool,
) -> TensorType:
    shape = _weight_shape(words, terms, bits, group_size, mode)
    problem = f"cannot multiply {x} by a packed weight of {list(shape)}"
    require(x.dtype in REAL_TYPES and len(shape) >= 2 and x.shape, problem)
    depth, columns = shape[:-3:-1] if transpose else shape[-2:]
    require(x.shape[-1] == depth and (len(x.shape) > 1 or len(shape) == 2), problem)
    batch = broadcast_shape(x.shape[:-2], shape[:-2])
    return TensorType(x.dtype, (*batch, *x.shape[-2:-1], columns))


def weight_size(product: Node) -> int:
    """The elements of the weight that a `quantised_matmul` reads."""
    return product.inputs[1].size * WORD_BITS // int(product.attrs["bits"])


def _product_part(node: Node, rows: Rows) -> Part | None:
    return Part({0: rows}) if node.inputs[1].rank == 2 else None


@op(
    "quantised_matmul",
    _product_type,
    side_operands=True,
    costly=True,
    part=_product_part,
    multiplies=lambda node: node.size * node.inputs[0].shape[-1],
    scratch=_converted_terms,
)
def quantised_matmul(
    x: mx.array,
    words: mx.array,
    *terms: mx.array,
    bits: int,
    group_size: int,
    mode: Mode,
    transpose: bool,
) -> mx.array:
    """`x` times the packed weight, or its transpose. The result has the type of `x`."""
    scales, biases = _scales_and_biases(y.astype(x.dtype) if mode == "affine" else y for y in terms)
    return mx.quantized_matmul(x, words, scales, biases, transpose, group_size, bits, mode)
