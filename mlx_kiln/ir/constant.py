"""Constant tensors: weights, and whatever is computed from them at compile time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np

from mlx_kiln.ir.buffers import is_aligned, is_readable_in_place
from mlx_kiln.ir.facts import Facts, note_read
from mlx_kiln.ir.types import Array, DType, Shape, TensorType, to_mlx, to_numpy

SMALL = 64
"""Up to this many elements, a constant is identified by its contents, and one of integers is
computed at once."""
VECTOR = 2**14
"""Up to this many, it is cheap to keep at hand, and to read while planning."""

_interned: WeakValueDictionary[Hashable, Constant] = WeakValueDictionary()


class Lineage(NamedTuple):
    """How a constant follows from others, so that it can be made again when they are replaced."""

    derive: Callable[..., Constant]
    operands: tuple[Constant, ...]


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
        self.lineage: Lineage | None = None
        self.is_borrowed = False
        """Whether `make` gives a view of an array that the user's module holds too."""
        self.is_transposed = False
        """Whether that view's elements are out of order."""
        self.originals: tuple[Constant, ...] = ()
        """The borrowed weights that it is derived from."""
        self.is_remade = False
        """Whether each run makes it again, since keeping it would double a module's weight."""
        self.steps = 1
        """How many calls `make` makes in all, since a recipe keeps no intermediate value."""
        self.making_bytes = type_.nbytes
        """What `make` allocates in all."""

    @staticmethod
    def of(array: Array, name: str = "") -> Constant:
        fresh = _holding(array, name)
        # A table is identified by its contents too, so that recipes which use equal ones are equal.
        if array.size > (SMALL if name else VECTOR):
            return fresh
        return _interned.setdefault((fresh.type, array.tobytes(), name), fresh)

    @staticmethod
    def read_by(read: Callable[[], Array], type_: TensorType, name: str) -> Constant:
        """One that is read afresh whenever it is needed."""
        constant = Constant(type_, lambda: to_mlx(read()), name)
        constant._read = read
        return constant

    @staticmethod
    def borrowed(array: mx.array, name: str = "") -> Constant:
        """One that shares the memory of an evaluated array, which nobody may assign to."""

        def read() -> Array:
            return to_numpy(copied(array))  # on CUDA, reading moves a buffer off the device

        if array.size <= SMALL or (array.size <= VECTOR and not name):
            return Constant.of(read(), name)
        constant = Constant(TensorType(DType.of(array), array.shape), lambda: array, name)
        constant._read, constant.is_borrowed, constant.making_bytes = read, True, 0
        return constant

    @staticmethod
    def by_recipe(recipe: Hashable) -> Constant | None:
        """Return the constant that `derived` made from this recipe, if it is still in use."""
        return _interned.get(recipe)

    @staticmethod
    def derived(
        recipe: Hashable, type_: TensorType, make: Callable[[], mx.array], name: str, by: Lineage
    ) -> Constant:
        """The result of `make`, which `recipe` must identify."""
        if not type_.size:  # on which some of MLX's ops crash
            return Constant.of(np.empty(type_.shape, type_.dtype.numpy), name)
        if type_.size > (1 if type_.dtype.is_float else SMALL):
            constant = _interned.setdefault(recipe, Constant(type_, make, name))
            constant.lineage = by
            return constant
        for operand in by.operands:
            note_read(operand)
        with mx.stream(mx.cpu):
            return Constant.of(to_numpy(make()), name)

    def replaced(self, values: Array, name: str) -> Constant:
        """A weight with other values, which is stored as this one is."""
        return Constant.of(values, name)

    @property
    def is_known(self) -> bool:
        return self._known is not None

    def reshaped(self, shape: Shape) -> Constant | None:
        """A view of a known vector. Unlike a recipe, it can be read without a trip through MLX."""
        if self._known is None or self.type.size > VECTOR:
            return None
        if not self.name:
            return Constant.of(self._known.reshape(shape))
        return _interned.setdefault((self, shape), _holding(self._known.reshape(shape), self.name))

    def numpy(self) -> Array:
        note_read(self)
        return self._values()

    def _values(self) -> Array:
        if self._known is not None:
            return self._known
        if self._read:
            return self._read()
        with mx.stream(mx.cpu):
            return to_numpy(self.make())

    @property
    def largest(self) -> float:
        """The size of the largest finite element."""
        note_read(self)
        return self._largest

    @cached_property
    def _largest(self) -> float:
        if self.is_borrowed:
            sizes: Any = mx.abs(self.make().astype(mx.float32))
            return float(mx.where(mx.isfinite(sizes), sizes, 0).max())
        values = self._values().astype(np.float32, copy=False)
        if np.isfinite(extreme := np.maximum(values.max(initial=0), -values.min(initial=0))):
            return float(extreme)
        return float(np.abs(values).max(initial=0, where=np.isfinite(values)))

    @property
    def bound(self) -> float:
        """At least `largest`, and quicker to find for a recipe, whose operands are only read."""
        return self.bounding() if self.bounding else self.largest

    @property
    def shared(self) -> tuple[Constant, ...]:
        """The borrowed weights that it is, or is derived from."""
        return self.originals or (self,) * self.is_borrowed

    @cached_property
    def is_in_place(self) -> bool:
        """Whether it is a module's matrix that `resident` is sure not to copy."""
        is_matrix = self.is_borrowed and not self.lineage and len(self.type.shape) == 2
        return is_matrix and is_readable_in_place(self.make())

    @property
    def resident(self) -> mx.array:
        """The value in MLX's memory. Unless it is remade, it stays while a plan refers to it."""
        return self.make() if self.is_remade else self._resident

    @cached_property
    def _resident(self) -> mx.array:
        if self.is_in_place:
            return self.make()
        with mx.stream(mx.cpu if self.type.dtype is DType.f64 else mx.default_device()):
            array = self.make()
            if not (self.is_borrowed and is_aligned(array := mx.contiguous(array))):
                array = copied(array)
        mx.eval(array)
        return array


def roots_of(constants: Iterable[Constant]) -> set[Constant]:
    """Return the constants that these are derived from, and those that are not derived."""
    roots, level = set[Constant](), set(constants)
    while level:
        roots |= {x for x in level if not x.lineage}
        level = {operand for x in level if x.lineage for operand in x.lineage.operands}
    return roots


def relied_on(facts: Facts) -> set[Constant]:
    """Return the weights whose values a compilation has read, or has asked about."""
    asked = (x for _, arguments in facts.answers for x in arguments if isinstance(x, Constant))
    return roots_of((*facts.read, *asked))


def _holding(array: Array, name: str) -> Constant:
    return Constant(TensorType(DType.of(array), array.shape), lambda: to_mlx(array), name, array)


def copied(array: mx.array) -> mx.array:
    """The array at the start of a buffer of its own, on the device. Padding by nothing copies."""
    with mx.stream(mx.cpu if array.dtype == mx.float64 else mx.default_device()):
        return mx.pad(array.flatten(), (0, 0)).reshape(array.shape)
