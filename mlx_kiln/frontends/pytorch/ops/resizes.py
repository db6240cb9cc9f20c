"""Resizes, adaptive pools and grid sampling."""

from __future__ import annotations

from mlx_kiln.frontends.building.basics import reduced, take_each_axis
from mlx_kiln.frontends.building.pools import pool
from mlx_kiln.frontends.building.sampling import sampled
from mlx_kiln.frontends.building.windows import Slide
from mlx_kiln.frontends.interpolate import Interpolation, Mode
from mlx_kiln.frontends.pytorch.dialect import Result, converter
from mlx_kiln.frontends.pytorch.ops.windows import with_batch
from mlx_kiln.ir import Builder, Node, Shape
from mlx_kiln.ir.taps import resampled
from mlx_kiln.ir.types import require

Factors = tuple[float | None, ...] | None


def _interpolation(
    x: Node, out: Result, factors: Factors, mode: Mode, corners: bool = False, blurs: bool = False
) -> Interpolation:
    """A factor, where one is given, places the samples, and not the ratio of the sizes."""
    sizes = out.shape[2 - x.rank :]
    triples = zip(x.shape[2:], sizes, factors or (None,) * len(sizes), strict=True)
    scales = tuple(1 / factor if factor else n / m for n, m, factor in triples)
    return Interpolation(x.shape, sizes, scales, mode, corners, blurs)


@converter("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec", mode="nearest")
@converter("_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec", mode="nearest-exact")
@converter("_upsample_nearest_exact3d.vec", mode="nearest-exact")
def nearest(
    b: Builder, out: Result, x: Node, sizes: Shape | None, factors: Factors, *, mode: Mode
) -> Node:
    by_axis = _interpolation(x, out, factors, mode).taps()
    return take_each_axis(b, x, {axis: taps.indices[0] for axis, taps in by_axis.items()})


@converter("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec", mode="linear")
@converter("upsample_bicubic2d.vec", mode="bicubic")
@converter("_upsample_bilinear2d_aa.vec", mode="bilinear", antialias=True)
@converter("_upsample_bicubic2d_aa.vec", mode="bicubic", antialias=True)
@converter("_upsample_lanczos2d_aa.vec", mode="lanczos", antialias=True)
def filtered(
    b: Builder,
    out: Result,
    x: Node,
    sizes: Shape | None,
    align_corners: bool,
    factors: Factors,
    *,
    mode: Mode,
    antialias: bool = False,
) -> Node:
    require(x.dtype.is_float, "PyTorch filters integers in fixed point")
    return resampled(b, x, _interpolation(x, out, factors, mode, align_corners, antialias).taps())


@converter("adaptive_avg_pool2d _adaptive_avg_pool2d", rank=2)
@converter("adaptive_avg_pool3d _adaptive_avg_pool3d", rank=3)
def adaptive_average(b: Builder, out: Result, x: Node, sizes: Shape, *, rank: int) -> Node:
    x, sizes = with_batch(b, x, rank), out.shape[-rank:]
    if set(sizes) == {1}:
        return reduced(b, x, "mean", *range(2, x.rank))
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if any(n % m for n, m in pairs):
        return resampled(b, x, _interpolation(x, out, None, "area").taps())
    path = [Slide(n, n // m, n // m, 1, 0, 0) for n, m in pairs]
    return b.channels_first(pool(b, b.channels_last(x), "mean", path, False))


@converter("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(
    b: Builder, out: Result, x: Node, grid: Node, mode: int, padding: int, align_corners: bool
) -> Node:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return sampled(b, x, grid, modes[mode], paddings[padding], align_corners)
