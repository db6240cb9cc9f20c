"""Constants, shapes, and ops that rearrange a tensor in a way known at compile time."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from mlx_kiln.frontends.building.basics import (
    apply,
    axes_of,
    axis_of,
    broadcast,
    chunks,
    concat,
    iota,
    part,
    permute,
    positions,
    squeeze,
    where,
)
from mlx_kiln.frontends.building.extending import padded, tiled
from mlx_kiln.frontends.onnx.registry import OWN_DOMAIN, Floats, Ints, converter
from mlx_kiln.ir import Array, Builder, Constant, DType, Node
from mlx_kiln.ir.dialect import check_table
from mlx_kiln.ir.graph import constant_node
from mlx_kiln.ir.ops.elementwise import broadcast_shape
from mlx_kiln.ir.types import ceil_div, require


@converter("Constant")
def constant(
    b: Builder,
    *,
    value: Constant | None = None,
    sparse_value: Constant | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
) -> Node:
    if tensor := value or sparse_value:
        return b.add(constant_node(tensor))
    for numbers in (value_int, value_ints):
        if numbers is not None:
            return b.constant(numbers, DType.i64)
    reals = value_floats if value_float is None else value_float
    if reals is None:
        raise ValueError("it has no value")
    return b.constant(reals, DType.f32)


@converter("ConstantOfShape")
def constant_of_shape(b: Builder, sizes: Ints, *, value: Constant | None = None) -> Node:
    fill = b.constant(0, DType.f32) if value is None else b.add(constant_node(value))
    return broadcast(b, b.reshape(fill, ()), sizes)


@converter("Range")
def range_(b: Builder, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Node:
    dtype = DType.of(start)
    first, last, step = (x.item() for x in (start, limit, delta))
    require(step != 0, "its step is zero")
    if not dtype.is_float:
        return b.constant(first + positions(len(range(first, last, step))) * step, dtype)
    count = max(math.ceil((last - first) / step), 0)
    return b.constant(first + positions(count) * step, dtype)


@converter("EyeLike")
def eye_like(b: Builder, x: Node, *, dtype: DType | None = None, k: int = 0) -> Node:
    require(x.rank == 2, f"{x.type} is not a matrix")
    return b.cast(apply(b, "equal", _diagonals(b, x), k), dtype or x.dtype)


@converter("Trilu")
def trilu(b: Builder, x: Node, k: Node | None = None, *, upper: bool = True) -> Node:
    edge, diagonals = 0 if k is None else b.reshape(k, ()), _diagonals(b, x)
    kept = apply(b, "less_equal", *((edge, diagonals) if upper else (diagonals, edge)))
    return where(b, kept, x, 0)


def _diagonals(b: Builder, x: Node) -> Node:
    rows, columns = x.shape[-2:]
    return b.emit("sub", iota(b, columns, DType.i64), iota(b, rows, DType.i64, 0, 2))


@converter("Identity", "OptionalGetElement")
def identity(b: Builder, x: Node) -> Node:
    return x


@converter("Detach", domain=OWN_DOMAIN)
def detach(b: Builder, x: Node) -> Node:
    return b.emit("stop_gradient", x) if x.dtype.is_float else x


@converter("OptionalHasElement")
def is_present(b: Builder, x: Node | None = None) -> Node:
    return b.constant(x is not None, DType.bool)


@converter("Shape")
def shape_of(b: Builder, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return b.constant(np.array(x.shape[start:end], np.int64), DType.i64)


@converter("Size")
def size_of(b: Builder, x: Node) -> Node:
    return b.constant(x.size, DType.i64)


@converter("Reshape")
def reshape(b: Builder, x: Node, target: Ints, *, allowzero: bool = False) -> Node:
    problem = f"cannot reshape {x.type} to {list(target)}"
    require(allowzero or 0 not in target[x.rank :], problem)
    sizes = [x.shape[i] if size == 0 and not allowzero else size for i, size in enumerate(target)]
    if -1 in sizes:
        others = -math.prod(sizes)
        require(others > 0 and x.size % others == 0, problem)
        sizes[sizes.index(-1)] = x.size // others
    return b.reshape(x, sizes)


@converter("Flatten")
def flatten(b: Builder, x: Node, *, axis: int = 1) -> Node:
    require(abs(axis) <= x.rank, f"axis {axis} is out of range for {x.type}")
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converter("Squeeze")
def squeeze_(b: Builder, x: Node, axes: Ints = ()) -> Node:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    chosen = axes_of(axes, x.rank) or ones
    require(set(chosen) <= set(ones), f"cannot squeeze axes {list(axes)} of {x.type}")
    return squeeze(b, x, chosen)


@converter("Unsqueeze")
def unsqueeze_(b: Builder, x: Node, axes: Ints) -> Node:
    sizes = list(x.shape)
    for axis in sorted(axes_of(axes, x.rank + len(axes))):
        sizes.insert(axis, 1)
    return b.reshape(x, sizes)


@converter("Transpose")
def transpose(b: Builder, x: Node, *, perm: Ints = ()) -> Node:
    # Against the standard, PyTorch's exporter leaves the negative axes of `movedim` as they are.
    return permute(b, x, axes_of(perm, x.rank) or range(x.rank)[::-1])


@converter("Expand")
def expand(b: Builder, x: Node, target: Ints) -> Node:
    return broadcast(b, x, broadcast_shape(x.shape, target))


@converter("Tile")
def tile(b: Builder, x: Node, repeats: Ints) -> Node:
    return tiled(b, x, repeats)


@converter("Concat")
def concat_(b: Builder, *parts: Node, axis: int) -> Node:
    # Old exporters join a tensor of any rank with an empty vector.
    filled = [x for x in parts if x.shape != (0,)] or parts
    return concat(b, filled, axis_of(axis, filled[0].rank))


@converter("Split")
def split_(
    b: Builder, x: Node, split: Ints = (), *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Node]:
    axis = axis_of(axis, x.rank)
    if not split:
        count = num_outputs or outputs
        check_table(count)
        each = ceil_div(x.shape[axis], count)
        split = tuple(max(min(each, x.shape[axis] - each * i), 0) for i in range(count))
    return chunks(b, x, axis, split)


@converter("Slice")
def slice_(
    b: Builder, x: Node, starts: Ints, ends: Ints, axes: Ints = (), steps: Ints = ()
) -> Node:
    axes, steps = axes_of(axes or range(len(starts)), x.rank), steps or (1,) * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "its bounds differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        # Unlike Python, ONNX starts a backward slice at 0 if its start lies before the axis.
        kept = range(size)[max(start, -size) : end : step]
        x = part(b, x, axis, kept.start, len(kept), step)
    return x


@converter("Pad")
def pad(
    b: Builder,
    x: Node,
    pads: Ints,
    fill: Node | None = None,
    axes: Ints = (),
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0.0,
) -> Node:
    return padded(b, x, pads, axes_of(axes or range(x.rank), x.rank), mode, fill, value)


@converter("DepthToSpace")
def depth_to_space(
    b: Builder, x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Node:
    batch, channels, height, width = x.shape
    block, depth = (blocksize, blocksize), channels // blocksize**2
    if mode == "DCR":
        x = permute(b, b.reshape(x, (batch, *block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        x = permute(b, b.reshape(x, (batch, depth, *block, height, width)), (0, 1, 4, 2, 5, 3))
    return b.reshape(x, (batch, depth, height * blocksize, width * blocksize))


@converter("SpaceToDepth")
def space_to_depth(
    b: Builder, x: Node, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Node:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    x = b.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    x = permute(b, x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(x, (batch, channels * blocksize**2, rows, columns))
