"""The format's ops on sparse tensors. Each picks its output's cells, and a map to its input's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from mlx_kiln.frontends.lattice.dense_ops import bias_for, expect_features
from mlx_kiln.frontends.lattice.schema import MAX_TAPS, lattice_op
from mlx_kiln.frontends.lattice.scope import Scope, Sites, Sparse, Tensor, agree
from mlx_kiln.ir import DType, Node, Shape, TensorType
from mlx_kiln.ir.ops.cells import Window
from mlx_kiln.ir.types import DYNAMIC, require

_ONES = (1, 1, 1)
_ALL = ("kernel_size", "stride", "padding", "dilation")
_POOLS = {"sum": "sum", "max": "max", "avg": "mean"}


class Geometry(NamedTuple):
    kernel_size: Shape
    stride: Shape = _ONES
    padding: Shape = (0, 0, 0)
    dilation: Shape = _ONES


Placed = tuple[Sites, Window]
"""An op's output cells, and the window through which each reaches the input's."""


def _negated(values: Iterable[int]) -> Shape:
    return tuple(-n for n in values)


def _target_sites(target: Sparse, stride: Shape) -> Sites:
    have = target.sites.stride
    require(have == stride, f"the stride of an operand is {list(have)}, not {list(stride)}")
    return target.sites


def _forward(scope: Scope, x: Sites, target: Sparse | None, geometry: Geometry) -> Placed:
    taps, step, padding, dilation = geometry
    stride = tuple(t * s for t, s in zip(x.stride, step, strict=True))
    require(max(stride) < 2**31, f"a stride of {list(stride)} is beyond int32")
    before = (k % 2 * (k // 2) * d + p for k, d, p in zip(taps, dilation, padding, strict=True))
    window = Window(taps, step, _negated(before), dilation)
    if target:
        return _target_sites(target, stride), window
    if step == _ONES:
        return x, window
    return scope.distinct_sites(x.candidates, Window(divisor=step), stride), window


def _transposed(scope: Scope, x: Sites, target: Sparse | None, geometry: Geometry) -> Placed:
    taps, step, padding, dilation = geometry
    divides = all(t % s == 0 for t, s in zip(x.stride, step, strict=True))
    require(divides, f"a stride of {list(step)} does not divide the input's {list(x.stride)}")
    stride = tuple(t // s for t, s in zip(x.stride, step, strict=True))
    back = Window(taps, _ONES, padding, _negated(dilation), step)
    if target:
        return _target_sites(target, stride), back
    out = Window(taps, step, _negated(padding), dilation)
    return scope.distinct_sites((x.cells, x.live), out, stride), back


def _note_disputes(scope: Scope, op: str, geometry: Geometry) -> None:
    taps, step, padding, dilation = geometry
    tiles = taps == step and max(taps) <= 2 and not any(padding) and dilation == _ONES
    disputes = {
        "does not centre odd kernels": (
            op in ("conv3d", "target_conv3d", "pool3d") and any(k > 1 and k % 2 for k in taps)
        ),
        "outputs every cell whose window touches an input": op in ("conv3d", "pool3d")
        and not tiles,
        "returns to the cells from before the matching conv3d": (
            op in ("conv_transpose3d", "normalized_conv_transpose3d")
        ),
    }
    for dispute, applies in disputes.items():
        if applies:
            scope.disputes[f"{op} {dispute}"].append(scope.name)


def _convolution(op: str, scope: Scope, x: Sparse, *operands: Any, **attrs: Any) -> Sparse:
    target = operands[0] if op.startswith("target") else None
    weight, *bias = operands[1:] if target else operands
    geometry = Geometry(**{key: attrs[key] for key in _ALL if key in attrs})
    taps, eps = geometry.kernel_size, attrs.get("eps")
    weight.expect(DYNAMIC, *((math.prod(taps),) if weight.group else taps), x.features.channels)
    if "subm" in op:
        require(all(k % 2 for k in taps), f"the kernel must be odd, not {list(taps)}")
        eps = None if taps == geometry.dilation == _ONES else eps
    _note_disputes(scope, op, geometry)
    place = _transposed if "transpose" in op else _forward
    sites, window = place(scope, x.sites, target, geometry)
    table = scope.rows_in(x.sites, sites, window)
    inputs = (x.features.node, table, weight.node, bias_for(weight, *bias))
    outputs = weight.node.shape[0]
    return Sparse(sites, scope.features(outputs, "convolve", *inputs, group=weight.group, eps=eps))


for _name, _geometry in {
    "conv3d": _ALL,
    "conv_transpose3d": _ALL,
    "normalized_conv_transpose3d": _ALL,
    "target_conv3d": _ALL,
    "target_conv_transpose3d": _ALL,
    "target_normalized_conv_transpose3d": _ALL,
    "subm_conv3d": ("kernel_size", "dilation"),
    "normalized_subm_conv3d": ("kernel_size", "dilation"),
    "generative_conv_transpose3d": ("kernel_size", "stride"),
    "normalized_generative_conv_transpose3d": ("kernel_size", "stride"),
}.items():
    lattice_op(
        _name,
        *["sparse"] * (1 + _name.startswith("target")),
        "conv3d weight",
        "bias weight?",
        attributes=(*_geometry, "accumulation", *["eps"] * ("normalized" in _name)),
    )(partial(_convolution, _name))


def _pooled(scope: Scope, x: Sparse, placed: Placed, op: str, **attrs: Any) -> Sparse:
    sites, window = placed
    table = scope.neighbours(sites.cells, x.sites, window)
    return Sparse(sites, scope.features(x.features.channels, op, x.features.node, table, **attrs))


@lattice_op("pool3d", "sparse", attributes=_ALL)
def pool3d(scope: Scope, x: Sparse, *, mode: str, **attrs: Shape) -> Sparse:
    _note_disputes(scope, "pool3d", Geometry(**attrs))
    placed = _forward(scope, x.sites, None, Geometry(**attrs))
    return _pooled(scope, x, placed, "pool", how=_POOLS[mode])


@lattice_op("pool_transpose3d", "sparse", "sparse?", attributes=_ALL)
def pool_transpose3d(
    scope: Scope, x: Sparse, target: Sparse | None = None, **attrs: Shape
) -> Sparse:
    placed = _transposed(scope, x.sites, target, Geometry(**attrs))
    return _pooled(scope, x, placed, "pool", how="mean")


@lattice_op("trilinear_upsample3d", "sparse", "sparse?")
def trilinear(scope: Scope, x: Sparse, target: Sparse | None = None, *, stride: Shape) -> Sparse:
    geometry = Geometry(tuple(2 * s - 1 for s in stride), stride, tuple(s - 1 for s in stride))
    require(math.prod(geometry.kernel_size) <= MAX_TAPS, f"it would have over {MAX_TAPS} taps")
    placed = _transposed(scope, x.sites, target, geometry)
    return _pooled(scope, x, placed, "trilinear", stride=stride)


@lattice_op("global_pool", "sparse")
def global_pool(scope: Scope, x: Sparse, *, mode: str, batch_size: int) -> Tensor:
    batches = scope.emit("batches", x.sites.cells, x.sites.live)
    last = scope.emit("last_batch", batches) if batch_size < 0 else None
    order, edges = scope.emit_several(2, "batch_runs", batches, last, count=batch_size)
    if mode == "max":
        scope.checks[scope.emit("check", scope.emit("empty_run", edges))] = None
    operands = (x.features.node, order, edges)
    return scope.features(x.features.channels, "global_pool", *operands, how=_POOLS[mode])


@lattice_op("sparse.make", "tensor", "tensor", "tensor")
def make(
    scope: Scope,
    coords: Tensor,
    features: Tensor,
    active: Tensor,
    *,
    stride: Shape,
    coord_order: str,
) -> Sparse:
    coords.expect("the coordinates", DType.i32, DYNAMIC, 4)
    return _on_sites(scope, scope.given_sites(coords.node, active, stride), features)


def _on_sites(scope: Scope, sites: Sites, features: Tensor) -> Sparse:
    expect_features(features)
    return Sparse(sites, scope.features(features.channels, "attach", features.node, sites.cells))


@lattice_op("sparse.with_features", "sparse", "tensor")
def with_features(scope: Scope, x: Sparse, features: Tensor) -> Sparse:
    return _on_sites(scope, x.sites, features)


@lattice_op("sparse.decompose", "sparse")
def decompose(scope: Scope, x: Sparse) -> tuple[Tensor, Tensor, Tensor]:
    coords = scope.emit("physical", x.sites.cells, stride=x.sites.stride)
    return (
        Tensor(coords, TensorType(DType.i32, (DYNAMIC, 4))),
        x.features,
        Tensor(x.sites.active, TensorType(DType.i32, (1,))),
    )


def _features_at(scope: Scope, x: Sparse, sites: Sites, fill: float) -> Tensor:
    table = scope.rows_in(x.sites, sites, Window())
    return scope.features(x.features.channels, "reindex", x.features.node, table, fill=fill)


@lattice_op("sparse.reindex", "sparse", "sparse")
def reindex(scope: Scope, x: Sparse, target: Sparse, *, fill: float) -> Sparse:
    sites = _target_sites(target, x.sites.stride)
    return Sparse(sites, _features_at(scope, x, sites, fill))


def _joined(scope: Scope, lhs: Sparse, rhs: Sparse, join: str) -> Sites:
    left, right = lhs.sites, _target_sites(rhs, lhs.sites.stride)
    if join == "left" or left.cells is right.cells:
        return left
    if join == "right":
        return right
    if join == "inner":
        cells = left.cells
        live = scope.emit("found", left.live, scope.neighbours(cells, right, Window()))
    else:
        cells = scope.emit("concat", left.cells, right.cells, axis=0)
        live = scope.emit("concat", left.live, right.live, axis=0)
    return scope.distinct_sites((cells, live), Window(), left.stride)


@lattice_op("sparse.binary", "sparse", "sparse")
def binary(
    scope: Scope, lhs: Sparse, rhs: Sparse, *, op: str, join: str, lhs_fill: float, rhs_fill: float
) -> Sparse:
    widths = (lhs.features.channels, rhs.features.channels)
    require(
        agree(widths[:1], widths[1:]), f"its operands have {widths[0]} and {widths[1]} channels"
    )
    sites = _joined(scope, lhs, rhs, join)
    sides = [
        _features_at(scope, x, sites, fill).node for x, fill in ((lhs, lhs_fill), (rhs, rhs_fill))
    ]
    return Sparse(sites, scope.features(max(widths), "binary", *sides, kind=op))


@lattice_op("sparse.cat", "sparse", "sparse")
def cat(scope: Scope, lhs: Sparse, rhs: Sparse, *, join: str) -> Sparse:
    sites = _joined(scope, lhs, rhs, join)
    sides = [_features_at(scope, x, sites, 0.0).node for x in (lhs, rhs)]
    widths = (lhs.features.channels, rhs.features.channels)
    shape = (DYNAMIC, DYNAMIC if DYNAMIC in widths else sum(widths))
    return Sparse(
        sites, Tensor(scope.emit("concat", *sides, axis=1), TensorType(scope.dtype, shape))
    )


def _located(
    scope: Scope, points: Tensor, batch: Tensor, active: Tensor, **grid: Any
) -> list[Node]:
    """Whether each point is live, its cell, and where in that cell it lies."""
    points.expect("the points", DType.f32, DYNAMIC, 3)
    batch.expect("the batch indices", DType.i32, DYNAMIC)
    live = scope.live(points.node, active)
    return [live, *scope.emit_checked(2, "locate", points.node, batch.node, live, **grid)]


_GRID = ("voxel_size", "origin")


@lattice_op("voxelize", "tensor", "tensor", "tensor", "tensor", attributes=_GRID)
def voxelize(
    scope: Scope,
    points: Tensor,
    x: Tensor,
    *rest: Tensor,
    reduction: str,
    stride: Shape,
    **grid: Any,
) -> Sparse:
    expect_features(x)
    live, cells, _ = _located(scope, points, *rest, **grid, nearest=False)
    sites = scope.distinct_sites((cells, live), Window(), stride)
    operands = (x.node, scope.neighbours(cells, sites, Window()), live, sites.cells)
    return Sparse(sites, scope.features(x.channels, "voxelize", *operands, how=reduction))


@lattice_op("devoxelize", "tensor", "sparse", "tensor", "tensor", attributes=_GRID)
def devoxelize(
    scope: Scope, points: Tensor, x: Sparse, *rest: Tensor, interpolation: str, **grid: Any
) -> Tensor:
    nearest = interpolation == "nearest"
    live, cells, within = _located(scope, points, *rest, **grid, nearest=nearest)
    table = scope.neighbours(cells, x.sites, Window(_ONES if nearest else (2, 2, 2)))
    operands = (x.features.node, table, live, None if nearest else within)
    return scope.features(x.features.channels, "devoxelize", *operands)
