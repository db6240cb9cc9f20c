"""The ops with which a split graph keeps a few rows, fills a tensor in place, and loops.

A loop's body is all that lies between its last `loop_variable` and its first `loop_result`. It is
run `turns` times. Before each further turn, a variable takes the operand of the result with the
same index. Only the executor loops: by their meanings, these ops make the first turn alone.
"""

from __future__ import annotations

import mlx.core as mx

from mlx_kiln.ir.constant import copied
from mlx_kiln.ir.table import Kind, op, temporaries
from mlx_kiln.ir.types import TensorType, require, with_size

LOOP_MARKS = ("loop_variable", "loop_result")
TURNING = ("get_rows", "put_rows")
"""The ops that must be told the turn."""
_NO_SCRATCH = temporaries(0)


@op("copy", lambda x: x, Kind.ELEMENTWISE, formula="{0}", scratch=temporaries(1))
def copy(x: mx.array) -> mx.array:
    """The same values in a buffer of their own, so that a larger one can be freed."""
    return copied(x)


@op("loop_variable", lambda x, **_: x, view=True, scratch=_NO_SCRATCH)
def loop_variable(first: mx.array, *, index: int) -> mx.array:
    return first


@op("loop_result", lambda x, **_: x, view=True, scratch=_NO_SCRATCH)
def loop_result(latest: mx.array, *, index: int, turns: int) -> mx.array:
    return latest


def _along(axis: int, start: int, count: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, start + count))


def _window_type(x: TensorType, *, axis: int, start: int, count: int, **_: int) -> TensorType:
    require(0 <= start <= x.shape[axis] - count, f"the rows leave axis {axis} of {x}")
    return TensorType(x.dtype, with_size(x.shape, axis, count))


@op("get_rows", _window_type, view=True, scratch=_NO_SCRATCH)
def get_rows(
    x: mx.array, *, axis: int, start: int, count: int, stride: int, turn: int = 0
) -> mx.array:
    """A slice that moves on by `stride` at each turn of a loop."""
    return x[_along(axis, start + turn * stride, count)]


def _begun_type(rows: TensorType, *, axis: int, size: int) -> TensorType:
    return TensorType(rows.dtype, with_size(rows.shape, axis, size))


@op("begin_rows", _begun_type, scratch=_NO_SCRATCH)
def begin_rows(rows: mx.array, *, axis: int, size: int) -> mx.array:
    """A new tensor with `size` rows, of which these are the first."""
    return put_rows(mx.zeros(with_size(rows.shape, axis, size), rows.dtype), rows, axis=axis)


def _put_type(x: TensorType, rows: TensorType, *, axis: int, start: int, **_: int) -> TensorType:
    place = _window_type(x, axis=axis, start=start, count=rows.shape[axis])
    require(rows == place, f"{rows} are no rows of {x}")
    return x


@op("put_rows", _put_type, in_place=True, scratch=_NO_SCRATCH)
def put_rows(
    x: mx.array, rows: mx.array, *, axis: int, start: int = 0, stride: int = 0, turn: int = 0
) -> mx.array:
    """The tensor with some rows replaced, which move on by `stride` at each turn of a loop."""
    result = mx.array(x)
    result[_along(axis, start + turn * stride, rows.shape[axis])] = rows
    return result
