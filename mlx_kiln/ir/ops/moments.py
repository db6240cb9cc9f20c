"""A `group_norm` taken apart, for strips and for convolutions that apply it as they read."""

from __future__ import annotations

import mlx.core as mx

from mlx_kiln.ir.ops.elementwise import broadcast_shape, widened
from mlx_kiln.ir.rows import Part, aligned_rows
from mlx_kiln.ir.table import Kind, op, temporaries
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


def _factors_type(parts: TensorType, scale: TensorType, *, eps: float) -> TensorType:
    fits = len(parts.shape) == 4 and len(scale.shape) == 1 and scale.size % parts.shape[2] == 0
    require(fits and parts.dtype is scale.dtype is DType.f32, f"{parts} do not fit {scale}")
    return TensorType(DType.f32, (2, parts.shape[1], scale.size))


@op("merge_moments", _factors_type)
def merge_moments(parts: mx.array, scale: mx.array, *, eps: float) -> mx.array:
    """From `moments` joined along axis 0, the norm's factors: each channel's centre and gain."""
    counts, means, squares = parts[..., 0], parts[..., 1], parts[..., 2]
    shares = counts / counts.sum(0)
    mean = means[0] + (shares * (means - means[0])).sum(0)
    variance = (shares * (squares / counts + mx.square(means - mean))).sum(0)
    centre, gain = (
        mx.repeat(x, scale.size // parts.shape[2], 1) for x in (mean, mx.rsqrt(variance + eps))
    )
    return mx.stack([centre, gain * scale])


@op(
    "norm_factors",
    lambda x, scale, *, groups, eps: _factors_type(_moments_type(x, groups=groups), scale, eps=eps),
    side_operands=True,
    scratch=temporaries(3, widens=True),
)
def norm_factors(x: mx.array, scale: mx.array, *, groups: int, eps: float) -> mx.array:
    """The same factors, from a whole tensor."""
    return merge_moments(moments(x, groups=groups), scale, eps=eps)


def _normalised_type(x: TensorType, *vectors: TensorType) -> TensorType:
    fits = broadcast_shape(x.shape, *(vector.shape for vector in vectors)) == x.shape
    require(fits and all(v.dtype is DType.f32 for v in vectors), f"these are no factors for {x}")
    return x


@op(
    "normalise",
    _normalised_type,
    Kind.ELEMENTWISE,
    formula="({0} - {1}) * {2} + {3}",
    part=lambda node, rows: Part(aligned_rows(node, rows, range(4))),
    scratch=temporaries(2, widens=True),
)
def normalise(x: mx.array, centre: mx.array, gain: mx.array, shift: mx.array) -> mx.array:
    """A norm's second pass."""
    return ((widened(x) - centre) * gain + shift).astype(x.dtype)
