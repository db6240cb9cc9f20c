"""Takes norms apart, so that a convolution can apply them as it reads."""

from __future__ import annotations

from collections.abc import Container, Iterator

from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.row_regions import ROW_NORMS
from mlx_kiln.ir.table import is_local

_LONGEST_PROLOGUE = 16


def norm_prologues(graph: Graph) -> dict[Node, list[Node]]:
    """Return, for each convolution that alone reads some norms, those and the ops after them."""
    found: dict[Node, list[Node]] = {}
    for norm in (
        node for node in graph.nodes if node.op in ("group_norm", "normalise", *ROW_NORMS)
    ):
        chain = [norm]
        ends: list[Node] = []
        for user in _followers(graph, chain):
            (chain if is_local(user) and len(chain) < _LONGEST_PROLOGUE else ends).append(user)
        is_private = [end.op for end in ends] == ["conv"] and not any(map(graph.is_output, chain))
        if is_private and not (norm.op in ROW_NORMS and _meets_other_rows(chain)):
            found.setdefault(ends[0], []).extend(chain)
    return found


def _meets_other_rows(chain: list[Node]) -> bool:
    """Whether it is joined to stored frames, so that each load of a prologue would be a branch."""
    joins = (x for x in chain if x.op == "concat" and x.attrs["axis"] < x.rank - 1)
    return any(part not in chain for x in joins for part in x.inputs)


def _followers(graph: Graph, growing: list[Node]) -> Iterator[Node]:
    seen = set()
    for node in growing:
        for user in graph.users[node]:
            if user not in seen:
                seen.add(user)
                yield user


def with_open_norms(graph: Graph, norms: Container[Node]) -> Graph:
    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        if node not in norms:
            return node.reading(operands)
        build = Builder()
        with build.standing_for(node.sources):
            if node.op in ROW_NORMS:
                return by_row_factors(build, node, *operands)
            x, scale, shift = operands
            factors = build.emit("norm_factors", x, build.cast(scale, DType.f32), **node.attrs)
            return normalised(build, x, factors, shift)

    return graph.mapped(rebuild)


def by_row_factors(build: Builder, norm: Node, x: Node, *affine: Node) -> Node:
    """Build a norm over channels from the factors of its rows."""
    factors = build.emit("row_factors", x, norm=norm.op, eps=norm.attrs["eps"])
    zero = build.constant(0, DType.f32)
    gain, centre = factors, zero
    if norm.op == "layer_norm":
        gain, centre = (build.slice(factors, x.rank - 1, place, 1) for place in (0, 1))
    scale, shift, *_ = (*(build.cast(vector, DType.f32) for vector in affine), zero)
    return build.emit(
        "normalise", build.emit("normalise", x, centre, gain, zero), zero, scale, shift
    )


def normalised(build: Builder, x: Node, factors: Node, shift: Node) -> Node:
    by_channel = (x.shape[0], *(1,) * (x.rank - 2), x.shape[-1])
    centre, gain = (build.reshape(build.slice(factors, 0, row, 1), by_channel) for row in (0, 1))
    return build.emit("normalise", x, centre, gain, build.cast(shift, DType.f32))
