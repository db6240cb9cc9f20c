"""Normalisations. Statistics are float32 or wider, whatever `stash_type` allows."""

from __future__ import annotations

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.building.basics import along, axis_of, scaled
from mlx_kiln.frontends.building.norms import (
    inverse_root,
    moments_of,
    norm_by_groups,
    trailing_norm,
)
from mlx_kiln.frontends.onnx.registry import converter
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.types import require


@converter("InstanceNormalization")
def instance_norm(b: Builder, x: Node, scale: Node, shift: Node, *, epsilon: float = 1e-5) -> Node:
    return norm_by_groups(b, x, scale, shift, scale.size, epsilon)


@converter("GroupNormalization")
def group_norm(
    b: Builder,
    x: Node,
    scale: Node,
    shift: Node,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = DType.f32,
    opset: int,
) -> Node:
    if opset < 21:  # one scale and shift a group, not a channel
        factors = (x.shape[1] // num_groups,)
        scale, shift = (b.emit("upsample", vector, factors=factors) for vector in (scale, shift))
    return norm_by_groups(b, x, scale, shift, num_groups, epsilon)


@converter("LayerNormalization")
def layer_norm(
    b: Builder,
    x: Node,
    scale: Node,
    shift: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.f32,
    outputs: int = 1,
) -> list[Node]:
    axis = axis_of(axis, x.rank)
    y = trailing_norm(b, "layer_norm", x, [scale, shift or b.scalar(0, scale)], axis, epsilon)
    if outputs == 1:
        return [y]
    mean, variance = moments_of(b, x, list(range(axis, x.rank)))
    return [y, b.cast(mean, stash_type), b.cast(inverse_root(b, variance, epsilon), stash_type)]


@converter("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    b: Builder,
    x: Node,
    scale: Node,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = DType.f32,
) -> Node:
    y = trailing_norm(b, "rms_norm", x, [scale], axis_of(axis, x.rank), epsilon)
    return b.cast(y, scale.dtype)


@converter("BatchNormalization")
def batch_norm(
    b: Builder,
    x: Node,
    scale: Node,
    shift: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
    opset: int,
    outputs: int,
) -> list[Node]:
    if opset < 14 and outputs > 1:
        raise UnsupportedError("training mode before opset 14")
    wide = DType.f64 if x.dtype is DType.f64 else DType.f32
    running, statistics = [], [b.cast(mean, wide), b.cast(variance, wide)]
    if training_mode:
        moments = moments_of(b, x, [axis for axis in range(x.rank) if axis != 1])
        measured = [b.reshape(moment, mean.shape) for moment in moments]
        for old, new in zip(statistics, measured, strict=True):
            blend = b.emit("add", scaled(b, old, momentum), scaled(b, new, 1 - momentum))
            running.append(b.cast(blend, mean.dtype))
        statistics = measured
    factor = b.emit("mul", b.cast(scale, wide), inverse_root(b, statistics[1], epsilon))
    offset = b.emit("sub", b.cast(shift, wide), b.emit("mul", statistics[0], factor))
    if spatial:
        require(factor.shape == (x.shape[1:2] or (1,)), f"{scale.type} does not fit {x.type}")
        factor, offset = (along(b, vector, 1, x.rank) for vector in (factor, offset))
    # In half precision the two terms could cancel each other's digits.
    y = b.emit("add", b.emit("mul", b.cast(x, wide), factor), offset)
    return [b.cast(y, x.dtype), *running]
