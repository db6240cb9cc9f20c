"""Matrix products."""

from __future__ import annotations

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.rows import Part, Rows, aligned_rows
from mlx_kiln.ir.table import op, temporaries
from mlx_kiln.ir.types import DType, Shape, TensorType, require


def _matmul_type(x: TensorType, y: TensorType, bias: TensorType | None = None) -> TensorType:
    fits = min(len(x.shape), len(y.shape)) >= 2 and x.shape[-1] == y.shape[-2]
    require(fits and x.dtype is y.dtype, f"cannot multiply {x} by {y}")
    result = TensorType(
        x.dtype, (*broadcast_shape(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    )
    require(bias in (None, TensorType(x.dtype, y.shape[-1:])), f"{bias} is no bias for {result}")
    return result


def _matmul_part(node: Node, rows: Rows) -> Part:
    is_batch = rows.axis < node.rank - 2
    return Part(aligned_rows(node, rows, range(2 if is_batch else 1)))


@op(
    "matmul",
    _matmul_type,
    part=_matmul_part,
    costly=True,
    multiplies=lambda node: node.size * node.inputs[0].shape[-1],
)
def matmul(x: mx.array, y: mx.array, bias: mx.array | None = None) -> mx.array:
    if mx.issubdtype(x.dtype, mx.floating):
        return x @ y if bias is None else mx.addmm(bias, x, y)
    product = (x[..., None] * y[..., None, :, :]).sum(-2).astype(x.dtype)  # MLX's is float-only
    return product if bias is None else product + bias


def _byte_matmul_type(x: TensorType, y: TensorType) -> TensorType:
    """An expanded weight holds its integers as floats."""
    return TensorType(DType.i32, _matmul_type(x, TensorType(x.dtype, y.shape)).shape)


@op("byte_matmul", _byte_matmul_type)
def byte_matmul(x: mx.array, y: mx.array) -> mx.array:
    """The exact product of integers that lie within 255 of zero."""
    x, y = x.astype(mx.float32), y.astype(mx.float32)
    run = 256  # float32 holds the sum of this many such products exactly
    parts = [
        (x[..., start : start + run] @ y[..., start : start + run, :]).astype(mx.int32)
        for start in range(0, max(x.shape[-1], 1), run)
    ]
    return sum(parts[1:], parts[0])


@op("channel_balance", lambda weight: TensorType(DType.f32, (weight.shape[-1], 1)))
def channel_balance(weight: mx.array) -> mx.array:
    """For each input channel of a layer, a factor that evens out the sizes of its weights.

    It is 1 unless the channel's weights are under a sixteenth of the largest, in every output.
    """
    least, by_tap = 1e-30, weight.reshape(weight.shape[0], -1, weight.shape[-1])
    sizes = mx.abs(by_tap).max(1).astype(mx.float32)
    shares = sizes / mx.maximum(sizes.max(1, keepdims=True), least)
    return mx.clip(16 * mx.where(mx.isnan(shares), 1, shares).max(0), least, 1)[:, None]


@op("stored", lambda x: x, scratch=temporaries(0))
def stored(x: mx.array) -> mx.array:
    """The operand, in order in memory. No kernel reads through it."""
    return mx.contiguous(x)


def _stacked_shape(shape: Shape, window: int, ways: int, period: int, chunks: int) -> Shape:
    batch, rows, columns = shape
    count, rest = divmod(rows - window + 1 - ways + period, period * chunks)
    require(count > 0 and not rest, f"{rows} rows have no windows of {window} in {ways} ways")
    return (chunks, batch, ways, count, window * columns)


def _stacked_type(x: TensorType, **layout: int) -> TensorType:
    return TensorType(x.dtype, _stacked_shape(x.shape, **layout))


@op("stack_rows", _stacked_type, view=True, scratch=temporaries(0))
def stack_rows(x: mx.array, *, window: int, ways: int, period: int, chunks: int) -> mx.array:
    """Return a view for a matrix product, in which row r runs on through `window` - 1 more rows.

    It is row r // period of matrix r % period, and only the first `ways` matrices are given. With a
    period of `window` or more, no matrix overlaps itself. Each is then cut into equal `chunks`.
    """
    (_, rows, columns), shape = x.shape, _stacked_shape(x.shape, window, ways, period, chunks)
    strides = (shape[3] * period, rows, 1, period)
    return mx.as_strided(x, shape, (*(stride * columns for stride in strides), 1))
