"""Makes the graph channels-last.

Convolutions, pools and norms are already channels-last, each between two transposes. Sinking a
transpose below whatever commutes with it brings it to the next one, and the two cancel.
"""

from __future__ import annotations

from mlx_kiln.ir import Builder, DType, Graph, Node, Shape
from mlx_kiln.ir.ops.movement import RUN_OF_PARTS, copies_behind, inverse, permuted, regroupings
from mlx_kiln.ir.table import recall_types
from mlx_kiln.passes.matching.patterns import ANY, Op, Value
from mlx_kiln.passes.matching.rewriter import Context, Rewriter, rewriting, rule
from mlx_kiln.passes.normalising.channel_shuffles import (
    read_channels_as_stored,
    shuffle_channels_last,
)
from mlx_kiln.passes.normalising.chunks import join_chunks
from mlx_kiln.passes.normalising.fold_affine import norm_in_half
from mlx_kiln.passes.normalising.frame_convs import merge_depth_taps
from mlx_kiln.passes.normalising.idle_taps import (
    drop_taps_on_padding,
    merge_taps_on_one_frame,
    one_term_as_multiply,
)
from mlx_kiln.passes.normalising.joined_padding import raise_joined_padding
from mlx_kiln.passes.normalising.pixel_shuffles import (
    merge_shuffles,
    reorder_channels_in_weights,
    shuffle_as_interleave,
)
from mlx_kiln.passes.normalising.simplify import ELEMENTWISE, TIDYING
from mlx_kiln.passes.normalising.upsamples import SINKING_UPSAMPLES
from mlx_kiln.settings import MAX_OPERAND_READS

X = Value("x")
_TRANSPOSED = Op("transpose", X, name="transpose")
_MOST_PARTS = MAX_OPERAND_READS - 3
"""What a convolution's kernel has buffers for, besides its weight and a batch norm's two."""
_BY_AXIS = ("low", "high", "factors", "shape")


def _to_channels_first(rank: int) -> Shape:
    return (0, rank - 1, *range(1, rank - 1))


def _relaid(build: Builder, node: Node, operands: list[Node], order: Shape) -> Node:
    """The node for operands whose axes have been put in this order."""
    places = inverse(order)
    changes: dict[str, object] = {
        key: permuted(node.attrs[key], order) for key in _BY_AXIS if key in node.attrs
    }
    if "axis" in node.attrs:
        changes["axis"] = places[node.attrs["axis"]]
    if "axes" in node.attrs:
        axes = permuted(places, node.attrs["axes"])
        changes["axes"] = axes if node.op == "resample" else tuple(sorted(axes))
    if node.op not in ("take", "resample") and len(operands) > 1:
        # No rule may see this node: an operand's fresh transpose would sink below it, without end.
        attrs = {**node.attrs, **changes}
        types = recall_types(node.op, operands, attrs)
        return Node(node.op, tuple(operands), attrs, types, node.sources)
    return build.rebuild(node, operands, **changes)


def _sunk(build: Rewriter, node: Node, operands: list[Node], perm: Shape) -> Node:
    return build.transpose(_relaid(build, node, operands, inverse(perm)), perm)


@rule(Op((*ELEMENTWISE, "concat")))
def sink_below_combination(build: Rewriter, node: Node) -> Node | None:
    variables = [x for x in node.inputs if not x.is_constant]
    largest = max(x.size for x in variables) if variables and node.op != "concat" else 0
    leading = [x for x in variables if x.size >= largest]
    perms = [x.attrs["perm"] for x in leading if x.op == "transpose" and x.rank == node.rank]
    if _to_channels_first(node.rank) in perms:
        perm = _to_channels_first(node.rank)
    elif perms and perms == [perms[0]] * len(leading):
        perm = perms[0]
    else:
        return None

    def relaid(x: Node) -> Node:
        if x.op == "transpose" and x.attrs["perm"] == perm:
            return x.inputs[0]
        return build.transpose(build.with_rank(x, node.rank), inverse(perm)) if x.rank else x

    return _sunk(build, node, list(map(relaid, node.inputs)), perm)


@rule(Op(("pad", "slice", "upsample", "reduce", "broadcast"), _TRANSPOSED))
def sink_below_unary(build: Rewriter, node: Node, transpose: Node, x: Node) -> Node | None:
    if node.op == "reduce" and x.op == "input" and build.is_shared(transpose):
        return None  # an input that is read in one order of axes may be given in that order
    return _sunk(build, node, [x], transpose.attrs["perm"]) if node.rank == x.rank else None


@rule(Op(("take", "resample")))
def sink_below_lookup(build: Rewriter, node: Node) -> Node | None:
    x, *tables = node.inputs
    if x.op != "transpose" or node.rank != x.rank:
        return None
    return _sunk(build, node, [x.inputs[0], *tables], x.attrs["perm"])


@rule(Op("reshape", _TRANSPOSED))
def sink_below_reshape(build: Rewriter, node: Node, transpose: Node, x: Node) -> Node | None:
    """Sink a transpose below a reshape whose merged axes are neighbours, in order, before it."""
    if not node.size:
        return None
    places = {axis: i for i, axis in enumerate(a for a, n in enumerate(x.shape) if n > 1)}
    runs = []
    for source, result in regroupings(transpose.shape, node.shape):
        found = [places[transpose.attrs["perm"][axis]] for axis in source]
        if found != list(range(found[0], found[0] + len(found))):
            return None
        runs.append((found[0], result))
    order = [axis for _, result in sorted(runs) for axis in result]
    # Unit axes may go anywhere: where channels-last would put them, or else where they are.
    layout = inverse(_to_channels_first(node.rank)) if node.rank > 2 else ()
    if not layout or [axis for axis in layout if node.shape[axis] > 1] != order:
        layout = tuple(order.pop(0) if n > 1 else axis for axis, n in enumerate(node.shape))
    return build.transpose(build.reshape(x, permuted(node.shape, layout)), inverse(layout))


@rule(Op("transpose", Op(("upsample", "pad", "concat", "slice", "take", "cast"), name="copy")))
def hoist_above_copy(build: Rewriter, node: Node, copy: Node) -> Node | None:
    """Move a change of layout above a copy of a graph's input, so that kernels can gather it."""
    perm = node.attrs["perm"]
    data = copy.inputs if copy.op == "concat" else copy.inputs[:1]
    is_layout = perm == inverse(_to_channels_first(node.rank)) and data[0].rank == node.rank
    widens = copy.dtype is DType.f32 and data[0].dtype.is_half
    # An input that is read in one order of axes, as an app's cache is, may be given in that order.
    is_most = copy.op == "slice" and data[0].op == "input" and 2 * copy.size >= data[0].size
    is_gathered = widens or copies_behind(data[0] if copy.op == "cast" else copy)
    if not (is_layout and (is_gathered or is_most)):
        return None
    operands = [*(build.transpose(x, perm) for x in data), *copy.inputs[len(data) :]]
    return _relaid(build, copy, operands, perm)


@rule(Op("transpose", X))
def transpose_as_reshape(build: Rewriter, node: Node, x: Node) -> Node | None:
    moved = [axis for axis in node.attrs["perm"] if x.shape[axis] != 1]
    return build.reshape(x, node.shape) if moved == sorted(moved) else None


@rule(Op("conv", Op("pad", X, name="pad"), ANY))
def fold_zero_padding(build: Rewriter, node: Node, pad: Node, x: Node) -> Node | None:
    sides = {side: pad.attrs[side] for side in ("low", "high")}
    spatial_only = not any(widths[0] or widths[-1] for widths in sides.values())
    if pad.attrs["mode"] != "constant" or pad.attrs["fill"] or not spatial_only or not x.size:
        return None
    build.absorb(pad)
    wider = {
        side: tuple(map(sum, zip(node.attrs[side], widths[1:-1], strict=True)))
        for side, widths in sides.items()
    }
    return build.emit("conv", x, node.inputs[1], **{**node.attrs, **wider})


@rule(Op("concat"))
def join_in_runs(build: Rewriter, node: Node) -> Node | None:
    """Join many parts in runs, since a kernel has few buffers. A dense block shares its runs."""
    parts, axis = node.inputs, node.attrs["axis"]
    if len(parts) <= _MOST_PARTS or axis != node.rank - 1 or not node.dtype.is_float:
        return None
    whole = len(parts) - len(parts) % RUN_OF_PARTS
    runs = (parts[start : start + RUN_OF_PARTS] for start in range(0, whole, RUN_OF_PARTS))
    return build.rebuild(node, [*(build.rebuild(node, run) for run in runs), *parts[whole:]])


_sink = rewriting(
    *TIDYING,
    sink_below_combination,
    sink_below_unary,
    sink_below_lookup,
    sink_below_reshape,
    shuffle_as_interleave,
    shuffle_channels_last,
)
_settle = rewriting(
    *TIDYING,
    hoist_above_copy,
    transpose_as_reshape,
    *SINKING_UPSAMPLES,
    join_chunks,
    fold_zero_padding,
    merge_shuffles,
    merge_depth_taps,
    raise_joined_padding,
    drop_taps_on_padding,
    merge_taps_on_one_frame,
    one_term_as_multiply,
    norm_in_half,
    reorder_channels_in_weights,
    read_channels_as_stored,
    join_in_runs,
)


def layout(graph: Graph, context: Context) -> Graph:
    return _settle(_sink(graph, context), context)
