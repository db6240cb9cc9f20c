"""Constants of 4-bit integers. The IR sees a byte for each, and files hold two to a byte."""

from __future__ import annotations

import numpy as np

from mlx_kiln.errors import InputError
from mlx_kiln.ir import Array, Constant, DType, TensorType
from mlx_kiln.ir.types import ceil_div, require, to_mlx


class Nibbles(Constant):
    """Widened from `pairs`, the low half of each byte first, whenever it is read."""

    def __init__(self, pairs: Constant, type_: TensorType) -> None:
        fits = pairs.type == TensorType(DType.u8, (ceil_div(type_.size, 2),))
        is_whole = type_.dtype in (DType.i8, DType.u8) and min(type_.shape, default=0) >= 0
        require(fits and is_whole, f"{pairs.type} does not hold {type_} in 4 bits")
        super().__init__(type_, lambda: to_mlx(_widened(pairs, type_)), pairs.name)
        self.pairs, self._read = pairs, lambda: _widened(pairs, type_)

    @staticmethod
    def holding(values: Array, name: str) -> Nibbles:
        """For int8 or uint8 values that lie within 4 bits."""
        halves = np.pad(values.reshape(-1).view(np.uint8) & 15, (0, values.size % 2))
        pairs = Constant.of(halves[::2] | halves[1::2] << 4, name)
        return Nibbles(pairs, TensorType(DType.of(values), values.shape))

    def replaced(self, values: Array, name: str) -> Constant:
        new = Nibbles.holding(values, name)
        if not np.array_equal(new.numpy(), values):
            raise InputError(f"the weight {name!r} holds values that 4 bits cannot")
        return new


def _widened(pairs: Constant, type_: TensorType) -> Array:
    data = pairs.numpy()
    halves: Array = np.stack([data << 4, data], -1).view(type_.dtype.numpy) >> 4
    return halves.reshape(-1)[: type_.size].reshape(type_.shape)
