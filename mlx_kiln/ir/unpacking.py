"""A packed weight as the operands of `unpack`, and the same weight in other arrangements.

Only its codes, scales and zero points are moved, so values stay the file's own. On constants, all
of that folds into recipes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from mlx_kiln.ir.builder import Builder
from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.codes import block_counts, words_type
from mlx_kiln.ir.ops.movement import permuted, regroupings
from mlx_kiln.ir.ops.packed import WORD_BITS
from mlx_kiln.ir.types import DType, Shape, with_size


@dataclass(frozen=True)
class PackedWeight:
    build: Builder
    words: Node
    scales: Node
    zeros: Node
    bits: int
    shape: Shape
    blocks: Shape
    dtype: DType

    @staticmethod
    def of(build: Builder, unpack: Node) -> PackedWeight:
        words, scales, zeros = unpack.inputs
        return PackedWeight(build, words, scales, zeros, **unpack.attrs)

    def expanded(self) -> Node:
        return self.build.emit(
            "unpack",
            self.words,
            self.scales,
            self.zeros,
            bits=self.bits,
            shape=self.shape,
            blocks=tuple(max(1, min(pair)) for pair in zip(self.blocks, self.shape, strict=True)),
            dtype=self.dtype,
        )

    @property
    def stored_bytes(self) -> int:
        """In a file, where whole zero points are packed as the codes are."""
        zeros = self.zeros.type.nbytes * (8 if self.zeros.dtype.is_float else self.bits) // 8
        return self.words.type.nbytes + self.scales.type.nbytes + zeros

    def with_codes(self, move: Callable[[Node], Node]) -> PackedWeight:
        """With its codes moved about. Scales and zero points stay as they are."""
        codes = move(self.build.emit("codes_of", self.words, bits=self.bits, shape=self.shape))
        words = self.build.emit("pack", codes, bits=self.bits)
        return replace(self, words=words, shape=codes.shape)

    def _with_terms(self, move: Callable[[Node], Node], blocks: Shape) -> PackedWeight:
        zeros = move(self.zeros) if self.zeros.rank else self.zeros
        return replace(self, scales=move(self.scales), zeros=zeros, blocks=blocks)

    def transposed(self, perm: Shape) -> PackedWeight:
        def move(x: Node) -> Node:
            return self.build.transpose(x, perm)

        long_axes = [axis for axis in perm if self.shape[axis] > 1]
        if long_axes == sorted(long_axes):
            moved = self._with_shape(permuted(self.shape, perm))
        else:
            moved = self.with_codes(move)
        return moved._with_terms(move, permuted(self.blocks, perm))

    def _with_shape(self, shape: Shape) -> PackedWeight:
        words = self.build.reshape(self.words, words_type(shape, self.bits).shape)
        return replace(self, words=words, shape=shape)

    def reshaped(self, shape: Shape) -> PackedWeight | None:
        """None if its blocks would be no boxes in the new shape."""
        blocks = [1] * len(shape)
        for source, result in regroupings(self.shape, shape):
            run = _run_length(permuted(self.shape, source), permuted(self.blocks, source))
            if not run or not (box := _box_of(run, permuted(shape, result))):
                return None
            for axis, block in zip(result, box, strict=True):
                blocks[axis] = block
        counts = block_counts(shape, tuple(blocks))
        moved = self._with_shape(shape)
        return moved._with_terms(lambda x: self.build.reshape(x, counts), tuple(blocks))

    def padded(self, length: int) -> PackedWeight:
        """With its last axis this long. The new elements mean nothing, and begin no block."""
        if length == self.shape[-1]:
            return self
        none = (0,) * len(self.shape)
        last = len(none) - 1
        high = with_size(none, last, length - self.shape[-1])
        block = length if self.scales.shape[-1] == 1 else self.blocks[-1]
        longer = self.with_codes(lambda codes: self.build.pad(codes, none, high))
        return replace(longer, blocks=with_size(self.blocks, last, block))

    def rows(self, indices: Node) -> Node | None:
        """What a vector of indices takes from the first axis. Only that much is expanded.

        None if rows would grow by over an eighth, or by a block, to be whole words.
        """
        build, (block, *others), length = self.build, self.blocks, self.shape[-1]
        spare = -length % (WORD_BITS // self.bits) if self.words.rank == 1 else 0
        if not others or 8 * spare > length:
            return None
        table = self.padded(length + spare)
        if block_counts(table.shape, table.blocks) != table.scales.shape:
            return None
        words = build.emit("take", table.words, indices, axis=0)
        taken = replace(table, words=words, shape=(indices.size, *table.shape[1:]))
        if table.scales.shape[0] == 1:
            taken = replace(taken, blocks=(indices.size, *table.blocks[1:]))
        else:
            at = build.emit("div", indices, build.scalar(block, indices)) if block > 1 else indices
            taken = taken._with_terms(
                lambda x: build.emit("take", x, at, axis=0), (1, *table.blocks[1:])
            )
        return build.slice(taken.expanded(), len(others), 0, length)


def _run_length(sizes: Shape, blocks: Shape) -> int:
    """How long a block is once these axes are one; 0 if its elements would lie apart."""
    if len(sizes) == 1:
        return blocks[0]
    first = next((axis for axis, block in enumerate(blocks) if block > 1), 0)
    is_run = sizes[first] % blocks[first] == 0 and blocks[first + 1 :] == sizes[first + 1 :]
    return math.prod(blocks) if is_run or max(blocks) == 1 else 0


def _box_of(run: int, sizes: Shape) -> Shape:
    """The block that such a run is, once an axis is split into these; empty if it is none."""
    if len(sizes) == 1:
        return (run,)
    if run % sizes[-1] == 0:
        outer = _box_of(run // sizes[-1], sizes[:-1])
        return outer and (*outer, sizes[-1])
    return () if sizes[-1] % run else (*(1,) * (len(sizes) - 1), run)
