"""Decides which constants lie in a live module's own memory, and which are never kept beside it."""

from __future__ import annotations

from collections.abc import Sequence

from mlx_kiln.ir.constant import VECTOR, Constant


def note_sharing(value: Constant, op: str, operands: Sequence[Constant]) -> None:
    """Mark the result of an op on constants.

    A run reads each element of a matrix about once, so no whole copy of one pays for itself. A
    filter is read many times, and may be kept in another form, but never just widened. A copy in
    another half type is kept, since `precision` asked for it.
    """
    value.originals = tuple({x: None for operand in operands for x in operand.shared})
    if not value.originals:
        return
    first, dtype = operands[0], value.type.dtype
    is_view = op == "transpose" or (op == "reshape" and not first.is_transposed)
    value.is_borrowed = is_view and first.is_borrowed
    value.is_transposed = value.is_borrowed and op == "transpose"
    original = max((x.type for x in value.originals), key=lambda x: x.size)
    is_wider = dtype.itemsize > original.dtype.itemsize
    is_whole = VECTOR < original.size <= value.type.size and original.dtype.is_float
    if value.is_borrowed or not is_whole or not (is_wider or dtype is original.dtype):
        return
    if len(original.shape) == 2:
        value.is_remade = all(
            x.is_borrowed or x.is_remade or x.type.size < original.size for x in operands
        )
    else:
        value.is_remade = is_wider and op == "cast"
