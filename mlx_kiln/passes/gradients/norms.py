"""Spells out the gradient of each norm, as sums and the elementwise ops that apply them."""

from __future__ import annotations

from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.graph import beneath_reshapes
from mlx_kiln.passes.matching.rewriter import Context


def open_norm_gradients(graph: Graph, context: Context) -> Graph:
    """Take norms' gradients apart, and each such `group_norm`, so that both share statistics."""
    gradients = [x for x in graph.nodes if x.op == "norm_gradient"]
    if not gradients:
        return graph
    differentiated = {x.inputs[1] for x in gradients if x.attrs["norm"] == "group_norm"}
    build = Builder()

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        with build.standing_for(node.sources):
            if node.op == "group_norm" and node.inputs[0] in differentiated:
                return _Groups(build, operands[0], **node.attrs).normalised(*operands[1:])
            if node.op == "cast" and node.inputs[0].op == "norm_gradient":
                return _cast_with_its_twin(build, operands[0], node.dtype)
            if node.op != "norm_gradient":
                return build.rebuild(node, operands)
            context.fired["open_norm_gradient"] += 1
            return build.cast(_gradient(build, *operands, **node.attrs), node.dtype)

    return graph.mapped(rebuild)


def _cast_with_its_twin(build: Builder, gradient: Node, dtype: DType) -> Node:
    """A scale's gradient and a shift's are rows of one tensor, so one launch casts both."""
    if (row := beneath_reshapes(gradient)).op != "slice":
        return build.cast(gradient, dtype)
    return build.reshape(build.rebuild(row, [build.cast(row.inputs[0], dtype)]), gradient.shape)


def _gradient(
    build: Builder, dy: Node, x: Node, scale: Node, *, norm: str, wrt: str, eps: float, groups: int
) -> Node:
    scale = build.cast(scale, DType.f32)
    if norm == "group_norm":
        return _Groups(build, x, groups=groups, eps=eps).gradient(dy, scale, wrt)
    return _of_rows(build, dy, x, scale, wrt, eps, is_centred=norm == "layer_norm")


class _Groups:
    """The statistics of one `group_norm`."""

    def __init__(self, build: Builder, x: Node, *, groups: int, eps: float) -> None:
        self._build, self._x, self._groups = build, x, groups
        ones = build.full(x.shape[-1:], 1, DType.f32)
        self._factors = build.emit("norm_factors", x, ones, groups=groups, eps=eps)

    def _row(self, table: Node, index: int) -> Node:
        images, *space, channels = self._x.shape
        row = self._build.slice(table, 0, index, 1)
        return self._build.reshape(row, (images, *(1,) * len(space), channels))

    def _gain(self, scale: Node) -> Node:
        build = self._build
        return build.emit("mul", self._row(self._factors, 1), build.cast(scale, DType.f32))

    def normalised(self, scale: Node, shift: Node) -> Node:
        centre, shift = self._row(self._factors, 0), self._build.cast(shift, DType.f32)
        return self._build.emit("normalise", self._x, centre, self._gain(scale), shift)

    def gradient(self, dy: Node, scale: Node, wrt: str) -> Node:
        build, x = self._build, self._x
        sums = build.emit("norm_sums", dy, x, self._factors, scale, groups=self._groups)
        if wrt != "x":
            both = build.slice(sums, 0, 0, 2)
            both = build.emit("reduce", both, how="sum", axes=(1,)) if x.shape[0] > 1 else both
            return build.reshape(build.slice(both, 0, int(wrt == "scale"), 1), scale.shape)
        centre, offset, slope = self._row(self._factors, 0), self._row(sums, 2), self._row(sums, 3)
        rest = build.emit("normalise", build.cast(x, DType.f32), centre, slope, offset)
        # As one op, no part of it can be done before the sums, and so be stored.
        return build.emit("normalise", dy, build.scalar(0, rest), self._gain(scale), rest)


def _of_rows(
    build: Builder, dy: Node, x: Node, scale: Node, wrt: str, eps: float, *, is_centred: bool
) -> Node:
    def mean(values: Node) -> Node:
        return build.emit("reduce", values, how="mean", axes=(x.rank - 1,))

    def centred(values: Node) -> Node:
        return build.emit("sub", values, mean(values)) if is_centred else values

    dy, x = build.cast(dy, DType.f32), centred(build.cast(x, DType.f32))
    variance = build.emit("add", mean(build.emit("mul", x, x)), build.scalar(eps, x))
    inverse = build.emit("div", build.scalar(1, x), build.emit("sqrt", variance))
    normal = build.emit("mul", x, inverse)
    if wrt != "x":
        return _by_channel(build, build.emit("mul", dy, normal) if wrt == "scale" else dy)
    scaled = build.emit("mul", dy, scale)
    along = build.emit("mul", normal, mean(build.emit("mul", scaled, normal)))
    return build.emit("mul", build.emit("sub", centred(scaled), along), inverse)


def _by_channel(build: Builder, terms: Node) -> Node:
    """Sum over every axis but the last."""
    if terms.size > terms.shape[-1]:
        terms = build.emit("reduce", terms, how="sum", axes=tuple(range(terms.rank - 1)))
    return build.reshape(terms, terms.shape[-1:])
