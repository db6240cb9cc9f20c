"""`mx.conv_general` with the faults that it has on Metal, from a reading of MLX's source."""

import math

import mlx.core as mx
import numpy as np

REAL = mx.conv_general


def _sides(padding):
    is_pair = isinstance(padding[0], tuple | list)
    return tuple(map(tuple, padding)) if is_pair else (tuple(padding),) * 2


def _is_winograd(x, weight, strides, dilations, low, groups):
    is_by_planes = x.ndim == 5 and x.shape[0] == 1 and low[0] == 0
    return (
        (x.ndim == 4 or is_by_planes)
        and weight.shape[-3:-1] == (3, 3)
        and {*strides, *dilations, groups} == {1}
        and x.shape[-1] % 32 == weight.shape[0] % 32 == 0
        and x.shape[-1] + weight.shape[0] >= 256
        and math.prod(x.shape[:-1]) >= 4096
    )


def as_on_metal(x, weight, strides, padding, dilations, groups):
    """Past the low padding it reads whatever lies there, and its half Winograd is far off."""
    low, high = _sides(padding)
    beyond = [(0, max(0, after - before)) for before, after in zip(low, high, strict=True)]
    stray = mx.pad(x, [(0, 0), *beyond, (0, 0)], constant_values=1)
    y = REAL(stray, weight, strides, (low, tuple(map(min, low, high))), dilations, groups=groups)
    if y.dtype != mx.float32 and _is_winograd(x, weight, strides, dilations, low, groups):
        return y * mx.array(np.random.default_rng(0).uniform(0.86, 1.14, y.shape), y.dtype)
    return y


def refusing_unequal_padding(x, weight, strides, padding, *others, **keywords):
    low, high = _sides(padding)
    assert low == high, "Metal is told only the low padding"
    return REAL(x, weight, strides, padding, *others, **keywords)
