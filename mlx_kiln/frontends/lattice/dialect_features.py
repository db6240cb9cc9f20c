"""Expands the nodes that compute features, into ops that the passes know how to fuse."""

from __future__ import annotations

import functools

import numpy as np

from mlx_kiln.frontends.lattice.dialect import (
    column,
    expansion,
    flat,
    integers,
    masked,
    run_lengths,
    runs,
)
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.types import require

_GELUS = {"none": "gelu", "precise": "gelu", "tanh": "gelu_tanh"}
_LEAST_PARTS, _MOST_PARTS, _ALL_PARTS = 8, 256, 2**14
"""A batch is pooled in parts, so that a large one fills the GPU. Their number does not follow the
rows', as the kernel that merges them would then follow it too."""


def _wide(build: Builder, x: Node) -> Node:
    return build.cast(x, DType.f32)


def _gathered(build: Builder, x: Node, table: Node, fill: float) -> Node:
    if not x.size:
        return build.full((*table.shape, x.shape[1]), fill, x.dtype)
    return build.emit("gather_rows", x, table, fill=fill)


def _pooled(build: Builder, op: str, x: Node, *tables: Node, how: str) -> Node:
    """Without any row to read, there is a spare one that no table names."""
    return build.emit(op, build.pad(x, (0, 0), (int(not x.size), 0)), *tables, how=how)


def _fitted(build: Builder, weight: Node, x: Node, group: int) -> Node:
    """The weight in the type of `x`, and without the channels that packing added."""
    have, channels = weight.shape[-1], x.shape[-1]
    problem = (
        f"{channels} channels do not fit the weight {weight.constant.name!r}, of {weight.type}"
    )
    require(have == channels + (group and -channels % group), problem)
    return build.cast(build.slice(weight, weight.rank - 1, 0, channels), x.dtype)


def _biased(build: Builder, y: Node, bias: Node | None) -> Node:
    return build.emit("add", y, build.cast(bias, y.dtype)) if bias else y


@expansion
def attach(build: Builder, features: Node, cells: Node) -> Node:
    rows, channels = features.shape
    require(rows == cells.shape[0], f"{cells.shape[0]} rows of coordinates have {rows} of features")
    require(channels, "the features have no channels")
    return features


@expansion
def concat(build: Builder, *parts: Node, axis: int) -> Node:
    return build.emit("concat", *parts, axis=axis)


@expansion
def reindex(build: Builder, x: Node, table: Node | None, *, fill: float) -> Node:
    return _gathered(build, x, flat(build, table), fill) if table else x


@expansion
def binary(build: Builder, lhs: Node, rhs: Node, *, kind: str) -> Node:
    require(lhs.shape == rhs.shape, f"its operands are {lhs.type} and {rhs.type}")
    return build.emit(kind, lhs, rhs)


@expansion
def convolve(
    build: Builder,
    x: Node,
    table: Node | None,
    weight: Node,
    bias: Node | None,
    *,
    group: int,
    eps: float | None,
) -> Node:
    """A dense convolution along the taps of each row's neighbours, which has one position."""
    rows, outputs = (table or x).shape[0], weight.shape[0]
    taps = table.shape[1:] if table else ()
    weight = build.reshape(_fitted(build, weight, x, group), (outputs, *taps, x.shape[1]))
    one, none = (1,) * len(taps), (0,) * len(taps)
    y = build.emit(
        "conv",
        _gathered(build, x, table, 0.0) if table else x,
        weight,
        **{"strides": one, "dilations": one, "low": none, "high": none},
        groups=1,
        dtype=x.dtype if eps is None else DType.f32,
    )
    y = build.reshape(y, (rows, outputs))
    if eps is not None:
        total = build.emit("add", _energy(build, weight, table), build.constant(eps, DType.f32))
        y = build.emit("div", y, build.emit("sqrt", total))
    return _biased(build, y, bias)


def _energy(build: Builder, weight: Node, table: Node | None) -> Node:
    """For each row and output channel, the sum of the squared weights of the taps that exist."""
    squares = build.emit("mul", _wide(build, weight), _wide(build, weight))
    sums = build.emit("reduce", squares, how="sum", axes=(weight.rank - 1,))
    by_tap = build.transpose(build.reshape(sums, (weight.shape[0], sums.shape[1])), (1, 0))
    if table is None:
        return by_tap
    missing = build.emit("less", table, build.scalar(0, table))
    taps = build.emit("where", missing, table, integers(build, table.shape[1]))
    return pool(build, by_tap, taps, how="sum")


@expansion
def pool(build: Builder, x: Node, table: Node, *, how: str) -> Node:
    return _pooled(build, "pool_rows", x, table, build.constant(1, DType.f32), how=how)


@expansion
def trilinear(build: Builder, x: Node, table: Node, *, stride: Shape) -> Node:
    tents = [1 - np.abs(np.arange(1 - s, s)) / s for s in stride]
    weights = build.constant(np.einsum("x,y,z->xyz", *tents).ravel(), DType.f32)
    return _pooled(build, "pool_rows", x, table, weights, how="mean")


@expansion
def global_pool(build: Builder, x: Node, order: Node, edges: Node, *, how: str) -> Node:
    batches, channels = edges.size - 1, x.shape[1]
    parts = min(_MOST_PARTS, max(_LEAST_PARTS, _ALL_PARTS // max(batches, 1)))
    lengths = column(build, run_lengths(build, edges))
    each = build.emit("div", lengths, build.scalar(parts, lengths))
    firsts = column(build, build.slice(edges, 0, 0, batches))
    starts = build.emit("add", firsts, build.emit("mul", each, integers(build, parts)))
    end = build.slice(edges, 0, batches, 1)
    bounds = build.emit("concat", flat(build, starts), end, axis=0)

    combine = "max" if how == "max" else "sum"
    order = build.pad(order, (0,), (int(not order.size),))
    partial = _pooled(build, "pool_runs", x, order, bounds, how=combine)
    by_batch = build.reshape(partial, (batches, parts, channels))
    y = build.reshape(build.emit("reduce", by_batch, how=combine, axes=(1,)), (batches, channels))
    if how != "mean":
        return y
    return build.emit(
        "div", y, _wide(build, build.emit("maximum", lengths, build.scalar(1, lengths)))
    )


@expansion
def voxelize(build: Builder, x: Node, table: Node, live: Node, cells: Node, *, how: str) -> Node:
    require(x.shape[0] == live.size, f"{live.size} points have {x.shape[0]} rows of features")
    if not x.size:
        return build.full((cells.shape[0], x.shape[1]), 0, x.dtype)
    rows = flat(build, masked(build, live, table))
    return build.emit("pool_runs", x, *runs(build, rows, cells.shape[0]), how=how)


@expansion
def devoxelize(build: Builder, x: Node, table: Node, live: Node, within: Node | None) -> Node:
    table = masked(build, live, table)
    if within is None:
        return reindex(build, x, table, fill=0.0)
    shares = []
    for axis, is_far in enumerate(np.indices((2, 2, 2)).reshape(3, -1)):
        far = build.slice(within, 1, axis, 1)
        near = build.emit("sub", build.scalar(1, far), far)
        shares.append(build.emit("where", build.constant(is_far, DType.bool), far, near))
    weights = functools.reduce(functools.partial(build.emit, "mul"), shares)
    return _pooled(build, "pool_rows", x, table, weights, how="sum")


@expansion
def linear(build: Builder, x: Node, weight: Node, bias: Node | None, *, group: int) -> Node:
    matrix = build.transpose(_fitted(build, weight, x, group), (1, 0))
    return _biased(build, build.emit("matmul", x, matrix), bias)


@expansion
def embedding(build: Builder, indices: Node, table: Node) -> Node:
    rows = build.emit("checked_index", indices, size=table.shape[0], user=build.sources[0])
    return build.emit("take", table, rows, axis=0)


@expansion
def unary(build: Builder, x: Node, *, kind: str) -> Node:
    return build.emit(kind, _wide(build, x))


@expansion
def activation(
    build: Builder,
    x: Node,
    *,
    kind: str,
    approximate: str,
    alpha: float,
    beta: float,
    threshold: float,
) -> Node:
    x = _wide(build, x)

    def with_number(op: str, value: Node, number: float) -> Node:
        return build.emit(op, value, build.scalar(number, value))

    match kind:
        case "relu":
            return with_number("maximum", x, 0)
        case "leaky_relu":
            return build.emit("where", with_number("less", x, 0), with_number("mul", x, alpha), x)
        case "softplus":
            scaled = with_number("mul", x, beta)
            smooth = with_number("div", build.emit("softplus", scaled), beta)
            return build.emit("where", with_number("less_equal", scaled, threshold), smooth, x)
        case "gelu" if approximate == "fast":
            return build.emit("mul", x, build.emit("sigmoid", with_number("mul", x, 1.702)))
    return build.emit(_GELUS[approximate] if kind == "gelu" else kind, x)


@expansion
def batch_norm(build: Builder, x: Node, *vectors: Node, eps: float) -> Node:
    x, scale, bias, mean, variance = (_wide(build, value) for value in (x, *vectors))
    require(scale.shape == x.shape[1:], f"{scale.type} does not cover the channels of {x.type}")
    deviation = build.emit("sqrt", build.emit("add", variance, build.scalar(eps, variance)))
    scaled = build.emit("mul", build.emit("sub", x, mean), build.emit("div", scale, deviation))
    return build.emit("add", scaled, bias)


@expansion
def layer_norm(build: Builder, *operands: Node, eps: float) -> Node:
    return build.emit("layer_norm", *(_wide(build, x) for x in operands), eps=eps)


@expansion
def rms_norm(build: Builder, *operands: Node, eps: float) -> Node:
    return build.emit("rms_norm", *(_wide(build, x) for x in operands), eps=eps)
