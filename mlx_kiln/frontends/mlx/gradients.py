"""Recognises the two ways in which MLX spells a convolution's gradient for its weight."""

from __future__ import annotations

import math

from mlx_kiln.frontends.building.basics import flip
from mlx_kiln.frontends.mlx.movement import sliding_windows
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.graph import beneath_reshapes


def gradient_by_patches(b: Builder, rows: Node, columns: Node) -> Node | None:
    """For a plain layer, MLX multiplies the transposed cotangent by a copy of every patch."""
    patches = beneath_reshapes(columns)
    rank = patches.rank // 2 - 1
    windows = sliding_windows(patches, range(rank + 1, 2 * rank + 1))
    if not windows or (rows.op, rows.rank, columns.rank) != ("transpose", 2, 2):
        return None
    positions, x = patches.shape[: rank + 1], patches.inputs[0]
    if rows.shape[1] != math.prod(positions) or not rows.size or x.dtype is DType.f64:
        return None
    low = (0,) * rank
    is_padded = x.op == "pad" and (x.attrs["mode"], x.attrs["fill"]) == ("constant", 0)
    if is_padded and x.shape[:: rank + 1] == x.inputs[0].shape[:: rank + 1]:
        x, low = x.inputs[0], x.attrs["low"][1:-1]
    dy = b.reshape(rows.inputs[0], (*positions, rows.shape[0]))
    gradient = b.emit("weight_gradient", x, dy, **windows, low=low, groups=1, dtype=x.dtype)
    return b.reshape(gradient, (rows.shape[0], columns.shape[1]))


def is_weight_gradient(weight: Node, result: Shape) -> bool:
    """Whether a convolution's weight is an image whose batch and channels have traded places."""
    swap = (weight.rank - 1, *range(1, weight.rank - 1), 0)
    is_swapped = weight.op == "transpose" and weight.attrs["perm"] == swap
    return is_swapped and math.prod(weight.shape[1:-1]) > math.prod(result[1:-1])


def gradient_by_convolution(
    b: Builder,
    image: Node,
    weight: Node,
    window: Shape,
    dilations: Shape,
    low: Shape,
    strides: Shape,
    spacings: Shape,
    groups: int,
) -> Node | None:
    """For any other layer, MLX convolves the input by the cotangent, both with axes swapped.

    That convolution's strides are the layer's dilations, and its dilations the layer's strides.
    """
    if not image.size or image.dtype is DType.f64:
        return None
    (channels, *sizes, batches), dy, swap = image.shape, weight.inputs[0], weight.attrs["perm"]
    by_group = (
        b.reshape(image, (channels, *sizes, groups, batches // groups)) if groups > 1 else image
    )
    x = b.transpose(by_group, (by_group.rank - 1, *range(1, by_group.rank - 1), 0))
    x = b.reshape(x, (batches // groups, *sizes, groups * channels))
    attrs = {"window": window, "dilations": dilations, "groups": groups, "dtype": image.dtype}
    if max(spacings) == 1:
        gradient = b.emit("weight_gradient", x, dy, **attrs, strides=strides, low=low)
        return b.transpose(gradient, swap)
    # A transposed layer is a plain one's gradient, so `x` and `dy` trade places.
    low = tuple((n - 1) * gap - pad for n, gap, pad in zip(window, dilations, low, strict=True))
    if groups > 1 or max(strides) > 1 or min(low) < 0:
        return None
    gradient = b.emit("weight_gradient", dy, x, **attrs, strides=spacings, low=low)
    for axis in range(1, gradient.rank - 1):
        gradient = flip(b, gradient, axis)
    return gradient
