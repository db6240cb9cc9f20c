"""The statistics of a `group_norm` whose operand is never whole in memory."""

from __future__ import annotations

import mlx.core as mx

from mlx_kiln.ir.table import op, temporaries
from mlx_kiln.ir.types import DType, TensorType, require


def _moments_type(x: TensorType, *, groups: int) -> TensorType:
    fits = x.dtype.is_float and x.size and groups > 0 and x.shape[-1] % groups == 0
    require(fits, f"{x} has no moments in {groups} groups")
    return TensorType(DType.f32, (1, x.shape[0], groups, 3))


@op("moments", _moments_type, scratch=temporaries(3, widens=True))
def moments(x: mx.array, *, groups: int) -> mx.array:
    """For each image and group: the count, the mean, and the sum of squared deviations."""
    x = x.astype(mx.float32).reshape(x.shape[0], -1, groups, x.shape[-1] // groups)
    rough = x.mean((1, 3))
    centred = x - rough[:, None, :, None]
    error = centred.mean((1, 3))  # the rounding error of a large first mean
    count = mx.full(rough.shape, float(x.shape[1] * x.shape[3]))
    squares = mx.square(centred - error[:, None, :, None]).sum((1, 3))
    return mx.stack([count, rough + error, squares], -1)[None]


def _merged_type(parts: TensorType, scale: TensorType, *, eps: float) -> tuple[TensorType, ...]:
    fits = len(parts.shape) == 4 and len(scale.shape) == 1 and scale.size % parts.shape[2] == 0
    require(fits and parts.dtype is scale.dtype is DType.f32, f"{parts} do not fit {scale}")
    return (TensorType(DType.f32, (parts.shape[1], scale.size)),) * 2


@op("merge_moments", _merged_type)
def merge_moments(parts: mx.array, scale: mx.array, *, eps: float) -> list[mx.array]:
    """From `moments` joined along axis 0: what to subtract from each channel, and its gain."""
    counts, means, squares = parts[..., 0], parts[..., 1], parts[..., 2]
    shares = counts / counts.sum(0)
    mean = means[0] + (shares * (means - means[0])).sum(0)
    variance = (shares * (squares / counts + mx.square(means - mean))).sum(0)
    width = scale.size // parts.shape[2]
    return [mx.repeat(mean, width, 1), mx.repeat(mx.rsqrt(variance + eps), width, 1) * scale]
