"""Constant tensors: weights, and whatever is computed from them at compile time."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np

from mlx_kiln.ir.types import Array, DType, Shape, TensorType, to_mlx, to_numpy

SMALL = 64
"""Up to this many elements, a constant is identified by its contents, and one of integers is
computed at once."""
VECTOR = 2**14
"""Up to this many, it is cheap to keep at hand, and to read while planning."""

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
        self._read: Callable[[], Array] | None = None
        self.bounding: Callable[[], float] | None = None
        self.steps = 1
        """How many calls `make` makes in all, since a recipe keeps no intermediate value."""
        self.making_bytes = type_.nbytes
        """What `make` allocates in all."""

    @staticmethod
    def of(array: Array, name: str = "") -> Constant:
        type_ = TensorType(DType.of(array), array.shape)
        fresh = Constant(type_, lambda: to_mlx(array), name, array)
        # A table is identified by its contents too, so that recipes which use equal ones are equal.
        if array.size > (SMALL if name else VECTOR):
            return fresh
        return _interned.setdefault((type_, array.tobytes(), name), fresh)

    @staticmethod
    def read_by(read: Callable[[], Array], type_: TensorType, name: str) -> Constant:
        """One that is read afresh whenever it is needed."""
        constant = Constant(type_, lambda: to_mlx(read()), name)
        constant._read = read
        return constant

    @staticmethod
    def derived(
        recipe: Hashable, type_: TensorType, make: Callable[[], mx.array], name: str
    ) -> Constant:
        """The result of `make`, which `recipe` must identify."""
        if type_.size > (1 if type_.dtype.is_float else SMALL):
            return _interned.setdefault(recipe, Constant(type_, make, name))
        with mx.stream(mx.cpu):
            return Constant.of(to_numpy(make()), name)

    @property
    def is_known(self) -> bool:
        return self._known is not None

    def reshaped(self, shape: Shape) -> Constant | None:
        """A view of a known vector. Unlike a recipe, it can be read without a trip through MLX."""
        if self._known is None or self.type.size > VECTOR:
            return None
        view = Constant.of(self._known.reshape(shape), self.name)
        return view if view.type.size <= SMALL else _interned.setdefault((self, shape), view)

    def numpy(self) -> Array:
        if self._known is not None:
            return self._known
        if self._read:
            return self._read()
        with mx.stream(mx.cpu):
            return to_numpy(self.make())

    @cached_property
    def largest(self) -> float:
        """The size of the largest finite element."""
        sizes = np.abs(self.numpy().astype(np.float32, copy=False))
        return float(sizes.max(initial=0, where=np.isfinite(sizes)))

    @property
    def bound(self) -> float:
        """At least `largest`, and quicker to find for a recipe, whose operands are only read."""
        return self.bounding() if self.bounding else self.largest

    @cached_property
    def resident(self) -> mx.array:
        """The value in MLX's memory, where it stays for as long as a plan refers to it."""
        with mx.stream(mx.cpu if self.type.dtype is DType.f64 else mx.default_device()):
            # Padding by nothing copies, so the value starts a buffer of its own, on the device.
            array = mx.pad(self.make().flatten(), (0, 0)).reshape(self.type.shape)
        mx.eval(array)
        return array
