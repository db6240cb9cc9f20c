"""Constant tensors: weights, and whatever is computed from them at compile time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from weakref import WeakValueDictionary

import mlx.core as mx

from mlx_kiln.ir.types import Array, DType, TensorType, to_mlx, to_numpy

SMALL = 64
"""Up to this many elements, a constant is computed at once and identified by its contents."""

_interned: WeakValueDictionary[Hashable, Constant] = WeakValueDictionary()


class Constant:
    """An immutable tensor.

    A large derived constant is a recipe until a plan runs, so planning does not repack weights.
    Equal recipes are one object, so the plans for different input shapes share device memory.
    """

    def __init__(
        self, type_: TensorType, make: Callable[[], mx.array], name: str, known: Array | None = None
    ) -> None:
        self.type = type_
        self.name = name
        self.make = make
        self._known = known
        self.steps = 1
        """How many calls `make` makes in all, since a recipe keeps no intermediate value."""

    @staticmethod
    def of(array: Array, name: str = "") -> Constant:
        type_ = TensorType(DType.of(array), array.shape)
        fresh = Constant(type_, lambda: to_mlx(array), name, array)
        if array.size > SMALL:
            return fresh
        return _interned.setdefault((type_, array.tobytes(), name), fresh)

    @staticmethod
    def derived(
        recipe: Hashable, type_: TensorType, make: Callable[[], mx.array], name: str
    ) -> Constant:
        """The result of `make`, which `recipe` must identify."""
        if type_.size > SMALL:
            return _interned.setdefault(recipe, Constant(type_, make, name))
        with mx.stream(mx.cpu):
            return Constant.of(to_numpy(make()), name)

    def numpy(self) -> Array:
        if self._known is not None:
            return self._known
        with mx.stream(mx.cpu):
            return to_numpy(self.make())

    @cached_property
    def resident(self) -> mx.array:
        """The value in MLX's memory, where it stays for as long as a plan refers to it."""
        with mx.stream(mx.cpu if self.type.dtype is DType.f64 else mx.default_device()):
            # Padding by nothing copies, so the value starts a buffer of its own, on the device.
            array = mx.pad(self.make().flatten(), (0, 0)).reshape(self.type.shape)
        mx.eval(array)
        return array
