"""The variants that hand a convolution to MLX."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from mlx_kiln.codegen.conv import routes
from mlx_kiln.codegen.conv.phases import by_phases, has_phases
from mlx_kiln.codegen.conv.tiles import suits_tensor_cores
from mlx_kiln.codegen.variant import Bound, BoundStep, Stock, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Builder, Graph, Kind, Node, Settings, kind_of
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.movement import copies_behind
from mlx_kiln.ir.types import ceil_div

_BY_PHASES = "by phases on the small image"


@variant
class StockConv(Stock):
    ops = ("conv",)

    def declines(self, node: Node, settings: Settings) -> str | None:
        if node.inputs[0].op == "gather_rows":
            return "it would store a row for each tap"
        is_winograd = settings.machine.name != "cuda" and routes.takes_winograd(node)
        return "MLX would take Winograd's route" if is_winograd and not has_phases(node) else None

    def bounds(self, node: Node, settings: Settings) -> list[Bound]:
        """Beside our tensor-core tile, a call to cuDNN pays only for deep and large layers."""
        x, weight = node.inputs
        if not suits_tensor_cores(node, settings) or node.attrs["groups"] > 1:
            return []
        depth = math.prod(weight.shape[1:])
        deep = Bound(depth, "products a result", ">", "conv.generated_depth")
        # A view may be unfit for tensor cores, and a new number of rows must need no new kernel.
        if kind_of(x) is Kind.INDEX_MAP or not weight.is_constant or x.rank < 4:
            return [deep]
        # Too few results to occupy the device take as long as enough would.
        flops = 2 * depth * max(node.size, settings.threshold("conv.wave_results"))
        return [deep, Bound(flops, "operations", ">", "conv.generated_flops")]

    def prepare(self, build: Builder, node: Node, settings: Settings) -> Node:
        if has_phases(node) and not settings.is_exact:
            return by_phases(build, node).woven(build, _BY_PHASES, partial(_for_mlx, build))
        return _for_mlx(build, node)

    def call_work(self, call: Node, settings: Settings) -> list[Work]:
        return routes.route(call, settings)


@variant
class StockWinograd(Stock):
    """MLX's F(6x6, 3x3), on Metal. A 3-D layer has its depth taps stacked as channels.

    That reaches Winograd from a third of the channels, and transforms each result once. MLX's own
    route is a convolution for each tap, and only if the depth is not padded.
    """

    name, ops, summary = "winograd", ("conv",), "MLX's Winograd needs a fifth of the multiplies"

    def declines(self, node: Node, settings: Settings) -> str | None:
        if settings.machine.name == "cuda":
            return "it is MLX's route on Metal"
        conv = _as_planes_see_it(node, settings)
        if "upsample" in copies_behind(conv.inputs[0]):
            return "it would store the upsampled image"
        has_form = conv.size and routes.has_winograd_form(conv, _stacked_channels(conv))
        return None if has_form else "this is no plain 3x3 layer with channels in 32s"

    def bounds(self, node: Node, settings: Settings) -> list[Bound]:
        conv = _as_planes_see_it(node, settings)
        return [
            Bound(
                _stacked_channels(conv) + conv.shape[-1], "channels", ">=", "conv.winograd_channels"
            ),
            Bound(_positions(conv), "positions", ">=", "conv.winograd_positions"),
        ]

    def prepare(self, build: Builder, node: Node, settings: Settings) -> Node:
        if has_phases(node) and not settings.is_exact:
            phases = by_phases(build, node, aligned=True)
            return phases.woven(build, _BY_PHASES, partial(_for_mlx, build))
        return _for_mlx(build, node)

    def lower(self, step: BoundStep) -> list[Node]:
        return [_by_planes(step.node, step.settings) if step.node.rank == 5 else step.node]


def _for_mlx(build: Builder, conv: Node) -> Node:
    """With operands cast to the result's type here, where the casts can still fuse or fold."""
    return replace(conv, inputs=tuple(build.cast(x, conv.dtype) for x in conv.inputs))


def _as_planes_see_it(conv: Node, settings: Settings) -> Node:
    is_phased = has_phases(conv) and not settings.is_exact
    return by_phases(Builder(), conv, aligned=True).conv if is_phased else conv


def _stacked_channels(conv: Node) -> int:
    return conv.inputs[0].shape[-1] * math.prod(conv.inputs[1].shape[1:-3])


def _positions(conv: Node) -> int:
    return math.prod((*conv.shape[:-3], *conv.inputs[0].shape[-3:-1]))


def _by_planes(conv: Node, settings: Settings) -> Node:
    """A 3-D convolution as 2-D ones, each on a run of planes, which bounds their scratch."""
    build = Builder()
    x, weight = (input_node(f"in{i}", operand.type) for i, operand in enumerate(conv.inputs))
    (batch, _, height, width, channels), (outputs, taps, *window, _) = x.shape, weight.shape
    stacked_weight = build.reshape(
        build.move_axis(weight, 1, 3), (outputs, *window, taps * channels)
    )
    planar = {key: conv.attrs[key][1:] for key in ("strides", "dilations", "low", "high")}
    parts, planes = [], conv.shape[1]
    runs = _runs(conv, settings)
    for run in range(runs):
        start, stop = run * planes // runs, (run + 1) * planes // runs
        first, count = start - conv.attrs["low"][0], stop - start
        shifted = (_planes(build, x, first + tap, count) for tap in range(taps))
        stacked = build.emit("concat", *shifted, axis=4)
        images = build.reshape(stacked, (batch * count, height, width, taps * channels))
        y = build.emit("conv", images, stacked_weight, **{**conv.attrs, **planar})
        parts.append(build.reshape(y, (batch, count, *conv.shape[2:])))
    result = build.emit("concat", *parts, axis=1) if runs > 1 else parts[0]
    return inline(Graph((x, weight), (result,)), conv.inputs)[0]


def _runs(conv: Node, settings: Settings) -> int:
    """As many as keep a run within its bytes, while each still has enough positions."""
    x, weight = conv.inputs
    planes = conv.shape[1]
    plane_bytes = max(weight.shape[1] * x.type.nbytes // x.shape[1], conv.type.nbytes // planes)
    plane_positions = _positions(conv) // planes
    least = max(1, ceil_div(settings.threshold("conv.winograd_positions"), plane_positions))
    most = max(1, settings.threshold("conv.plane_bytes") // plane_bytes)
    return max(1, min(ceil_div(planes, most), planes // least))


def _planes(build: Builder, x: Node, first: int, count: int) -> Node:
    """Those that lie outside the volume are zeros."""
    start, stop = max(first, 0), min(first + count, x.shape[1])
    if start >= stop:
        return build.full((x.shape[0], count, *x.shape[2:]), 0, x.dtype)
    low, high = (0, start - first, 0, 0, 0), (0, first + count - stop, 0, 0, 0)
    return build.pad(build.slice(x, 1, start, stop - start), low, high)
