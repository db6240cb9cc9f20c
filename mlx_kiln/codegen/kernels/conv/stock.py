"""The variants that hand a convolution to MLX."""

from __future__ import annotations

import math
from functools import partial

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.kernels.conv.phases import BY_PHASES, by_phases, has_phases, phase_outline
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Stock, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Builder, Graph, Node
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.conv import WINDOW_ATTRS, WINOGRAD_POSITIONS, has_winograd_form
from mlx_kiln.ir.ops.movement import copies_behind
from mlx_kiln.ir.types import ceil_div

_UNEQUAL = """graph(%x : FLOAT[1,5,6,7,16], %w : FLOAT[16,2,2,2,16], %wave : FLOAT[1,40,16],
    %each : FLOAT[16,4,1]) {
  %y = conv(%x, %w) {strides=[1, 1, 1], dilations=[1, 1, 1],
    low=[0, 0, 0], high=[1, 1, 1], groups=1, dtype=FLOAT}
  %z = conv(%wave, %each) {strides=[1], dilations=[1], low=[0], high=[3], groups=16, dtype=FLOAT}
  return %y as "y", %z as "z"
}"""
_WINOGRAD = """graph(%x : FLOAT[1,64,65,32], %w : FLOAT[224,3,3,32]) {
  %y = conv(%x, %w)
    {strides=[1, 1], dilations=[1, 1], low=[0, 1], high=[2, 1], groups=1, dtype=FLOAT}
  return %y as "y"
}"""


@variant
class StockConv(Stock):
    ops = ("conv",)
    examples = (Example("MLX's convolution, with unequal padding", _UNEQUAL),)

    def declines(self, node: Node, device: Device) -> str | None:
        if node.inputs[0].op == "gather_rows":
            return "it would store a row for each tap"
        is_winograd = node.rank == 4 and device.takes_stock_winograd(node)
        return "MLX would take Winograd's route" if is_winograd and not has_phases(node) else None

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return device.stock_conv_bounds(node)

    def prepare(self, build: Builder, node: Node, device: Device) -> Node:
        if has_phases(node) and not device.settings.is_exact:
            return by_phases(build, node).woven(build, BY_PHASES, partial(_for_mlx, build))
        return _for_mlx(build, node)

    def magnifies_rounding(self, node: Node, device: Device) -> bool:
        """Whether it may reach MLX's Winograd, as it can by phases or by planes."""
        return device.has_stock_winograd and node.inputs[1].shape[-3:-1] == (3, 3)

    def call_work(self, call: Node, device: Device) -> list[Work]:
        return device.conv_work(call)


@variant
class StockWinograd(Stock):
    """MLX's F(6x6, 3x3), on Metal. A 3-D layer has its depth taps stacked as channels.

    That reaches Winograd from a third of the channels, and transforms each result once. MLX's own
    route is a convolution for each tap, and only if the depth is not padded.
    """

    name, ops, summary = "winograd", ("conv",), "in the form for which MLX has Winograd's route"
    examples = (Example("MLX's Winograd", _WINOGRAD),)
    is_frugal = False

    def declines(self, node: Node, device: Device) -> str | None:
        if not device.has_stock_winograd:
            return "it is MLX's route on Metal"
        conv = _as_planes_see_it(node, device)
        if "upsample" in copies_behind(conv.inputs[0]):
            return "it would store the upsampled image"
        has_form = conv.size and has_winograd_form(
            (*conv.inputs[1].shape[:-1], _stacked_channels(conv)),
            (*conv.attrs["strides"], *conv.attrs["dilations"]),
            conv.attrs["groups"],
        )
        return None if has_form else "this is no plain 3x3 layer with channels in 32s"

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        conv = _as_planes_see_it(node, device)
        return winograd_bounds(_stacked_channels(conv) + conv.shape[-1], _positions(conv))

    def prepare(self, build: Builder, node: Node, device: Device) -> Node:
        if has_phases(node) and not device.settings.is_exact:
            phases = by_phases(build, node, aligned=True)
            return phases.woven(build, BY_PHASES, partial(_for_mlx, build))
        return _for_mlx(build, node)

    def magnifies_rounding(self, node: Node, device: Device) -> bool:
        return True

    def calls(self, step: BoundStep) -> list[Node]:
        return [_by_planes(step.node, step.device) if step.node.rank == 5 else step.node]


def winograd_bounds(channels: int, positions: int) -> list[Bound]:
    """Return the bounds that confine both Winograds, MLX's and ours."""
    return [
        Bound(channels, "channels", ">=", "conv.winograd_channels"),
        Bound(positions, "positions", ">=", "conv.winograd_positions"),
    ]


def _for_mlx(build: Builder, conv: Node) -> Node:
    """Spell out the casts that the op's meaning would make, so that they can fuse or fold.

    Unequal padding is rounded up and the spare results cut off, which saves a padded copy.
    """
    operands = [build.cast(x, conv.dtype) for x in conv.inputs]
    sides = list(zip(conv.attrs["low"], conv.attrs["high"], conv.attrs["strides"], strict=True))
    skipped = [ceil_div(max(0, high - low), stride) for low, high, stride in sides]
    equal = tuple(low + n * stride for (low, _, stride), n in zip(sides, skipped, strict=True))
    with build.standing_for(conv.sources):
        y = build.rebuild(conv, operands, low=equal, high=equal)
        for axis, first in enumerate(skipped, 1):
            if y.shape[axis] != conv.shape[axis]:
                y = build.slice(y, axis, first, conv.shape[axis])
    return y


def _as_planes_see_it(conv: Node, device: Device) -> Node:
    is_phased = has_phases(conv) and not device.settings.is_exact
    return phase_outline(conv, aligned=True) if is_phased else conv


def _stacked_channels(conv: Node) -> int:
    return conv.inputs[0].shape[-1] * math.prod(conv.inputs[1].shape[1:-3])


def _positions(conv: Node) -> int:
    return math.prod((*conv.shape[:-3], *conv.inputs[0].shape[-3:-1]))


def _by_planes(conv: Node, device: Device) -> Node:
    """Build a 3-D convolution from 2-D ones, each on a run of planes, to bound their scratch."""
    build = Builder()
    x, weight = (input_node(f"in{i}", operand.type) for i, operand in enumerate(conv.inputs))
    (batch, _, height, width, channels), (outputs, taps, *window, _) = x.shape, weight.shape
    stacked_weight = build.reshape(
        build.move_axis(weight, 1, 3), (outputs, *window, taps * channels)
    )
    planar = {key: conv.attrs[key][1:] for key in WINDOW_ATTRS}
    parts, planes = [], conv.shape[1]
    runs = _runs(conv, device)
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


def _runs(conv: Node, device: Device) -> int:
    """Return how many runs keep each within its bytes, yet large enough for Winograd."""
    x, weight = conv.inputs
    planes = conv.shape[1]
    plane_bytes = max(weight.shape[1] * x.type.nbytes // x.shape[1], conv.type.nbytes // planes)
    plane_positions = _positions(conv) // planes
    reaches = _positions(conv) >= WINOGRAD_POSITIONS
    least = ceil_div(WINOGRAD_POSITIONS, plane_positions) if reaches else 1
    most = max(1, device.threshold("conv.plane_bytes") // plane_bytes)
    return max(1, min(ceil_div(planes, most), planes // least))


def _planes(build: Builder, x: Node, first: int, count: int) -> Node:
    """Cut out some planes. Those that lie outside the volume are zeros."""
    start, stop = max(first, 0), min(first + count, x.shape[1])
    if start >= stop:
        return build.full((x.shape[0], count, *x.shape[2:]), 0, x.dtype)
    low, high = (0, start - first, 0, 0, 0), (0, first + count - stop, 0, 0, 0)
    return build.pad(build.slice(x, 1, start, stop - start), low, high)
