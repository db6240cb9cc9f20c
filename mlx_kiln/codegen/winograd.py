"""A 3-D convolution as MLX's 2-D one, whose input has the depth taps stacked as channels.

That reaches Winograd's algorithm from a third of the channels, and transforms each result once.
MLX's own route is a convolution for each tap, and only if the depth is not padded.
"""

from __future__ import annotations

from mlx_kiln.ir import Builder, Graph, Node, Settings
from mlx_kiln.ir.dialect import inline
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.linear import winograd_sizes
from mlx_kiln.ir.types import ceil_div


def lower_by_planes(conv: Node, settings: Settings) -> Node:
    """A run of planes at a time, since Winograd's scratch is several times its input."""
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
    plane_positions = winograd_sizes(conv, settings)["conv.winograd_positions"] // planes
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
