"""A rule that reads zeros, or copies of the end frames, joined to a layer's input as padding."""

from __future__ import annotations

from mlx_kiln.ir import Node
from mlx_kiln.ir.types import with_size
from mlx_kiln.passes.matching.patterns import ANY, Either, Op
from mlx_kiln.passes.matching.rewriter import Rewriter, rule
from mlx_kiln.passes.normalising.idle_taps import repeated_frame
from mlx_kiln.passes.normalising.simplify import uniform_value

_JOINED = Op("concat", name="joined")


@rule(Op("conv", Either(_JOINED, Op("pad", _JOINED)), ANY))
def raise_joined_padding(build: Rewriter, node: Node, joined: Node) -> Node | None:
    axis = joined.attrs["axis"]
    if not 0 < axis < joined.rank - 1 or not joined.size:
        return None
    padded = _by_zeros(build, joined, axis) or _by_edges(build, joined, axis)
    if not padded:
        return None
    x, weight = node.inputs
    return build.rebuild(node, [padded if x is joined else build.rebuild(x, [padded]), weight])


def _by_zeros(build: Rewriter, joined: Node, axis: int) -> Node | None:
    parts = joined.inputs
    inner = [i for i, part in enumerate(parts) if uniform_value(part) != 0]
    if not inner or (inner[0], inner[-1]) == (0, len(parts) - 1):
        return None
    x = build.rebuild(joined, parts[inner[0] : inner[-1] + 1])
    return _padded(build, joined, x, parts[: inner[0]], "constant")


def _by_edges(build: Rewriter, joined: Node, axis: int) -> Node | None:
    parts = joined.inputs
    place, x = max(enumerate(parts), key=lambda each: each[1].shape[axis])

    def repeats(part: Node, row: int) -> bool:
        frame = repeated_frame(build, part, axis)
        where = {"axis": axis, "start": row, "count": 1, "step": 1}
        return bool(frame and (frame.op, frame.inputs, frame.attrs) == ("slice", (x,), where))

    # The longest part may be the padding, if the clip is short. Then it is left as it is.
    rows = [0] * place + [x.shape[axis] - 1] * (len(parts) - place - 1)
    if not all(map(repeats, (*parts[:place], *parts[place + 1 :]), rows)):
        return None
    return _padded(build, joined, x, parts[:place], "edge")


def _padded(build: Rewriter, joined: Node, x: Node, before: tuple[Node, ...], mode: str) -> Node:
    axis, zeros = joined.attrs["axis"], (0,) * joined.rank
    low = sum(part.shape[axis] for part in before)
    low_side, high_side = (
        with_size(zeros, axis, n) for n in (low, joined.shape[axis] - x.shape[axis] - low)
    )
    with build.standing_for(joined.sources):
        return build.emit("pad", x, low=low_side, high=high_side, mode=mode, fill=0.0)
