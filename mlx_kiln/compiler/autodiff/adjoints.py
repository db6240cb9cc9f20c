"""The gradients of the ops that have kernels of their own in both directions.

Every other op's gradient is MLX's, of its meaning.
"""

from __future__ import annotations

from collections.abc import Callable

from mlx_kiln.frontends.building.convolutions import input_gradient
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.taps import resampled, taps_of

Adjoint = Callable[[Builder, Node, Node, int], "Node | None"]
"""Takes a node, its cotangent and the index of an operand. None leaves that gradient to MLX."""


def _convolution(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    (x, weight), attrs = node.inputs, node.attrs
    if node.rank < 3 or node.dtype is DType.f64:
        return None
    dy = build.cast(dy, x.dtype)
    geometry = {name: attrs[name] for name in ("strides", "dilations", "low", "groups")}
    if index == 0:
        return input_gradient(build, dy, weight, x.shape[1:-1], **geometry)
    window = weight.shape[1:-1]
    return build.emit("weight_gradient", x, dy, window=window, dtype=weight.dtype, **geometry)


def _norm(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    x, scale = node.inputs[:2]
    if node.dtype is DType.f64:
        return None
    attrs = {"groups": 1, **node.attrs, "wrt": ("x", "scale", "shift")[index]}
    return build.emit("norm_gradient", dy, x, scale, norm=node.op, **attrs)


def _resize(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    if (by_axis := taps_of(node)) is None:
        return None
    return resampled(build, dy, {axis: taps.transposed() for axis, taps in by_axis.items()})


def _upsample(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    """A sum over blocks, which a convolution before it takes in."""
    factors = node.attrs["factors"]
    channels = next((x for x in (node.rank - 1, 1) if node.rank > 2 and factors[x] == 1), None)
    if channels is None or factors[0] > 1:
        return _resize(build, node, dy, index)
    block = tuple(n for axis, n in enumerate(factors) if axis not in (0, channels))
    window = {"window": block, "strides": block, "dilations": (1,) * len(block)}
    pooled = build.emit("pool", build.move_axis(dy, channels, -1), how="sum", **window)
    return build.move_axis(pooled, -1, channels)


def _interleave(build: Builder, node: Node, dy: Node, index: int) -> Node | None:
    """Return the cotangent's phases, if they line up, as they do where a stride is its window."""
    (x,), shifts = node.inputs, node.attrs["shifts"]
    if any(map(any, shifts)) or x.size != node.size:
        return None
    return build.blocks_as_channels(dy, x.shape[1:-1], tuple(map(len, shifts)))


ADJOINTS: dict[str, Adjoint] = {
    "conv": _convolution,
    "interleave": _interleave,
    "upsample": _upsample,
    **dict.fromkeys(("group_norm", "layer_norm", "rms_norm"), _norm),
    **dict.fromkeys(("resample", "take"), _resize),
}
