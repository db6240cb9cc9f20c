"""Rules that take from a convolution the taps that add nothing, as on a video's first frame."""

from __future__ import annotations

from mlx_kiln.ir import Constant, DType, Node
from mlx_kiln.ir.facts import ask
from mlx_kiln.ir.ops.conv import WINDOW_ATTRS, is_pointwise
from mlx_kiln.ir.ops.movement import regroupings
from mlx_kiln.ir.types import with_size
from mlx_kiln.passes.matching.patterns import Op, Value
from mlx_kiln.passes.matching.rewriter import Rewriter, rule
from mlx_kiln.passes.normalising.fold_affine import LARGEST_WEIGHT

_CONV = Op("conv", Value("x"), Op("constant", name="weight"))


def _axes(build: Rewriter, conv: Node) -> list[int]:
    """Return the axes with several taps; none in the bit-exact mode, which keeps every tap."""
    may_change = conv.size and conv.inputs[0].size and not build.settings.is_exact
    return [i for i in range(1, conv.rank - 1) if may_change and conv.inputs[1].shape[i] > 1]


@rule(_CONV)
def drop_taps_on_padding(build: Rewriter, node: Node, x: Node, weight: Node) -> Node | None:
    for axis in _axes(build, node):
        stride, gap, low, high = (node.attrs[key][axis - 1] for key in WINDOW_ATTRS)
        taps, last_start = weight.shape[axis], (node.shape[axis] - 1) * stride
        before = max(0, (low - last_start) // gap)
        after = max(0, min(high, (taps - 1) * gap - low - x.shape[axis] + 1) // gap)
        if 0 < before + after < taps:
            return build.rebuild(
                node,
                [x, build.slice(weight, axis, before, taps - before - after)],
                low=with_size(node.attrs["low"], axis - 1, low - before * gap),
                high=with_size(node.attrs["high"], axis - 1, high - after * gap),
            )
    return None


def repeated_frame(build: Rewriter, x: Node, axis: int) -> Node | None:
    """A value with one place along the axis, if that is all that `x` repeats along it."""
    one = with_size(x.shape, axis, 1)
    if x.shape == one or not x.inputs:
        return x if x.shape == one else None
    source = x.inputs[0]
    match x.op:
        case "concat" if x.attrs["axis"] == axis:
            parts = {repeated_frame(build, part, axis) for part in x.inputs}
            return parts.pop() if len(parts) == 1 else None
        case "transpose":
            frame = repeated_frame(build, source, x.attrs["perm"][axis])
            return frame and build.rebuild(x, [frame])
        case "reshape":
            runs = regroupings(source.shape, x.shape)
            same = [old[0] for old, new in runs if new == [axis] and len(old) == 1]
            frame = repeated_frame(build, source, same[0]) if same else None
            return frame and build.reshape(frame, one)
    copies = x.op in ("upsample", "broadcast") or (x.op == "pad" and x.attrs["mode"] == "edge")
    return source if copies and source.shape == one else None


@rule(_CONV)
def merge_taps_on_one_frame(build: Rewriter, node: Node, x: Node, weight: Node) -> Node | None:
    for axis in _axes(build, node):
        is_padded = node.attrs["low"][axis - 1] or node.attrs["high"][axis - 1]
        if node.shape[axis] > 1 or is_padded or weight.dtype is DType.f64:
            continue
        if (frame := repeated_frame(build, x, axis)) and ask(_has_room, weight.constant):
            merged = build.emit("reduce", weight, how="sum", axes=(axis,))
            return build.rebuild(node, [frame, merged])
    return None


def _has_room(weight: Constant) -> bool:
    return weight.bound <= LARGEST_WEIGHT


@rule(Op("conv", Value("x"), Value("weight")))
def one_term_as_multiply(build: Rewriter, node: Node, x: Node, weight: Node) -> Node | None:
    """A shortcut from a one-channel image can then be computed where it is read, and not stored."""
    if x.shape[-1] != 1 or build.settings.is_exact or not x.dtype is weight.dtype is node.dtype:
        return None
    attrs = node.attrs
    if not is_pointwise(weight.shape, attrs["strides"], (*attrs["low"], *attrs["high"]), 1):
        return None
    return build.emit("mul", x, build.reshape(weight, node.shape[-1:]))
