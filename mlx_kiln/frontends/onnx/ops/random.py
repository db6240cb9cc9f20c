"""Random ops. They draw from MLX's generator, so their numbers are not another runtime's."""

from __future__ import annotations

import zlib

from mlx_kiln.frontends.building.basics import apply, scaled, squeeze, unsqueeze, where, widen
from mlx_kiln.frontends.onnx.registry import Ints, converter
from mlx_kiln.ir import Builder, DType, Node


def _draw(b: Builder, distribution: str, shape: Ints, seed: float | None) -> Node:
    key = None if seed is None else zlib.crc32(repr(seed).encode())
    return b.emit("random", distribution=distribution, shape=shape, seed=key, draw=b.serial())


@converter("RandomNormal")
def normal(
    b: Builder,
    *,
    shape: Ints,
    dtype: DType = DType.f32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Node:
    return b.cast(apply(b, "add", scaled(b, _draw(b, "normal", shape, seed), scale), mean), dtype)


@converter("RandomUniform")
def uniform(
    b: Builder,
    *,
    shape: Ints,
    dtype: DType = DType.f32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Node:
    spread = scaled(b, _draw(b, "uniform", shape, seed), high - low)
    return b.cast(apply(b, "add", spread, low), dtype)


@converter("RandomNormalLike")
def normal_like(
    b: Builder,
    x: Node,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Node:
    return normal(b, shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@converter("RandomUniformLike")
def uniform_like(
    b: Builder,
    x: Node,
    *,
    dtype: DType | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Node:
    return uniform(b, shape=x.shape, dtype=dtype or x.dtype, low=low, high=high, seed=seed)


@converter("Bernoulli")
def bernoulli(
    b: Builder, chance: Node, *, dtype: DType | None = None, seed: float | None = None
) -> Node:
    hit = b.emit("less", _draw(b, "uniform", chance.shape, seed), b.cast(chance, DType.f32))
    return b.cast(hit, dtype or chance.dtype)


@converter("Multinomial")
def multinomial(
    b: Builder,
    logits: Node,
    *,
    dtype: DType = DType.i32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Node:
    batch, classes = logits.shape
    noise = _draw(b, "gumbel", (batch, sample_size, classes), seed)
    noisy = b.emit("add", unsqueeze(b, b.cast(logits, DType.f32), 1), noise)
    return b.cast(squeeze(b, b.emit("arg_reduce", noisy, how="max", axis=2), [2]), dtype)


@converter("Dropout")
def dropout(
    b: Builder,
    x: Node,
    rate: Node | None = None,
    training: bool = False,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
    opset: int,
) -> list[Node]:
    if not training:
        return [x, b.full(x.shape, True, DType.bool if opset >= 10 else x.dtype)]
    rate = b.cast(rate, DType.f32) if rate else b.constant(ratio, DType.f32)
    kept = b.emit("less_equal", rate, _draw(b, "uniform", x.shape, seed))
    wide = widen(b, x)
    boosted = b.emit("div", wide, b.cast(apply(b, "sub", 1, rate), wide.dtype))
    return [where(b, kept, b.cast(boosted, x.dtype), 0), kept]
