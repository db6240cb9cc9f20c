"""`resize`: the resampling kernels, without a model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.codegen.devices import Device
from mlx_kiln.compiler.autodiff.resampler import Resampler
from mlx_kiln.compiler.options import Options
from mlx_kiln.errors import InputError
from mlx_kiln.frontends.interpolate import Interpolation, Mode
from mlx_kiln.frontends.mlx.markers import marked_resize
from mlx_kiln.frontends.mlx.stand_ins import current_listener
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.types import TypeMismatchError
from mlx_kiln.runtime.inputs import as_array

_CACHED_RESIZES = 64
_FLOATS = {name: x for x in DType if x.is_float for name in (str(x.mlx), x.numpy_name)}


def resize(
    x: Any,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Mode = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> mx.array:
    """PyTorch's `interpolate`, on an MLX or NumPy array of floats. It is differentiable.

    The axes of `x` are the batch, the channels, and one to three spatial axes.
    """
    if not isinstance(x, mx.array | np.ndarray):
        raise InputError(f"resize takes an MLX or NumPy array, not {type(x).__name__}")
    dtype = _FLOATS.get(str(x.dtype))
    if dtype is None:
        raise InputError(f"resize takes floats, not {x.dtype}")
    request = Interpolation.checked(
        x.shape, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    x, resampler = as_array(x, dtype, "x"), _cached_resampler(request, dtype)
    if current_listener():  # so it is compiled with its caller
        return marked_resize(evaluate(resampler.source, [x])[0], x, request)
    return resampler(x)


def resampler(request: Interpolation, dtype: DType, device: Device) -> Resampler:
    try:
        return Resampler(TensorType(dtype, request.shape), request.taps(), device)
    except TypeMismatchError as error:
        raise InputError(f"cannot resize to {list(request.sizes)}: {error}") from error


@lru_cache(_CACHED_RESIZES)
def _cached_resampler(request: Interpolation, dtype: DType) -> Resampler:
    return resampler(request, dtype, Options().device)
