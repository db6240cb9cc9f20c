"""A direct convolution that stages each tile with its halo, and so can take a norm as its prologue.

It has no matrix tile to fill, which suits layers with too few channels for Winograd.
"""

from __future__ import annotations

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.expressions import instructions
from mlx_kiln.codegen.emit.snippet import at_coords
from mlx_kiln.codegen.kernels.conv.epilogue import finishing
from mlx_kiln.codegen.kernels.conv.phases import has_phases
from mlx_kiln.codegen.kernels.conv.windows import axes_of, axis_sizes, coords_of
from mlx_kiln.codegen.kernels.norm.kernels import Coverage
from mlx_kiln.codegen.kernels.norm.variants import TWO_PASSES
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.codegen.work import Unit, Work, filled
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.ops.conv import is_dense
from mlx_kiln.ir.table import LEAVES, multiplies
from mlx_kiln.ir.types import ceil_div, ceil_power_of_two
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[2,3,9,19,40], %w : FLOAT[12,2,3,3,40], %in : FLOAT[40],
    %out : FLOAT[12]) {
  %normal = group_norm(%x, %in, %in) {groups=5, eps=1e-05}
  %sums = conv(%normal, %w) {strides=[1, 1, 1], dilations=[1, 1, 1],
    low=[1, 1, 1], high=[0, 1, 1], groups=1, dtype=FLOAT}
  %y = group_norm(%sums, %out, %out) {groups=3, eps=1e-05}
  return %y as "y"
}"""
_SIMDGROUPS, _HEIGHT, _WIDTH = 4, 8, 16
_OWN_OUTPUTS = 8
"""With a thread's four rows, 32 sums."""
_MOST_TAPS, _MOST_OUTPUTS = 7, 64


@variant
class Halo(Variant):
    name, ops, summary = (
        "halo",
        ("conv",),
        "a tile and its halo are staged once, and summed directly",
    )
    fuses = Fusions.GATHER | Fusions.GATHERED_PROLOGUE | Fusions.EPILOGUE | Fusions.MOMENTS
    examples = (Example("convolution with a halo, between two norms", _EXAMPLE, TWO_PASSES),)

    def declines(self, node: Node, device: Device) -> str | None:
        if not is_dense(node) or has_phases(node) or node.shape[-1] > _MOST_OUTPUTS:
            return f"it takes no stride, dilation, groups or phases, and {_MOST_OUTPUTS} outputs"
        if node.rank < 4 or not 1 < max(node.inputs[1].shape[-3:-1]) <= _MOST_TAPS:
            return f"it takes planes, and windows of 2 to {_MOST_TAPS} taps a side"
        if node.inputs[1].op not in LEAVES:
            return "it cannot repack weights that are computed"
        return super().declines(node, device)

    def calls(self, step: BoundStep) -> list[Node]:
        conv, draft, threads = step.anchor, Draft(step), 32 * _SIMDGROUPS
        (x, weight), (depth, height, width) = conv.inputs, axes_of(conv)
        outputs, channels = conv.shape[-1], x.shape[-1]
        slices = min(_SIMDGROUPS, ceil_power_of_two(ceil_div(outputs, _OWN_OUTPUTS)))
        own_outputs = min(_OWN_OUTPUTS, ceil_div(outputs, slices))
        columns = slices * own_outputs
        column_tiles = ceil_div(outputs, columns)
        pixels = (_HEIGHT + height.taps - 1) * (_WIDTH + width.taps - 1)
        device, sharers, own_rows = step.device, _SIMDGROUPS // slices, _HEIGHT * _WIDTH // 32
        # Each sharer needs four channels of a chunk, even if fewer groups then fit on a core.
        lean = (n for n in (32, 16) if pixels * (n + 4) <= device.lean_floats)
        chunk = min(max(next(lean, 8), 4 * sharers), max(4, ceil_power_of_two(channels)))
        finished = _HEIGHT * _WIDTH * sharers * columns
        rounds = 1 if finished <= max(device.lean_floats, pixels * (chunk + 4)) else 2
        lanes, out_lanes = (
            draft.lanes((x,), chunk),
            draft.lanes((conv, *step.body.outputs), columns),
        )
        cover = Coverage(out_lanes, columns // out_lanes, threads // (columns // out_lanes))
        moments = step.moments and 3 * threads * out_lanes // cover.unit(step.moments)
        floats = max(pixels * (chunk + 4), finished // rounds, moments)
        tiles = ceil_div(height.results, _HEIGHT), ceil_div(width.results, _WIDTH)
        blocks = depth.results * tiles[0] * tiles[1]
        threadgroups = conv.shape[0] * blocks * column_tiles

        share = filled(height.results, _HEIGHT) * filled(width.results, _WIDTH)
        share *= filled(outputs, columns) * filled(channels, 4 * sharers)
        share *= device.residency(floats, threads)
        staged = threadgroups * depth.taps * pixels * channels
        # Staging and summing take turns, and few outputs leave the sums waiting for their loads.
        summing = multiplies(conv) * (1 + 2 / own_outputs)
        share *= multiplies(conv) / (summing + staged * instructions(x))
        held = draft.launch(
            "halo",
            threadgroups,
            axis_sizes((depth, height, width))
            | {"blocks": blocks, "tiles_down": tiles[0], "tiles_across": tiles[1]},
            threads=threads,
            headers=step.statistic,
            arithmetic=Work(0, multiplies(conv), Unit.HALO_TILE, utilisation=share),
            depth=depth,
            height=height,
            width=width,
            tile_height=_HEIGHT,
            tile_width=_WIDTH,
            own_rows=own_rows,
            floats=floats,
            rounds=rounds,
            unrolls_width=4 * own_rows * own_outputs * height.taps * width.taps
            <= device.unrolled_multiplies,
            own_outputs=own_outputs,
            slices=slices,
            column_tiles=column_tiles,
            in_channels=channels,
            fours=ceil_div(channels, 4),
            chunk=chunk,
            lanes=lanes,
            gather=draft.read(x, lanes, at_coords(*coords_of(x, "inner", "inner_c"))),
            weights=draft.input(_repacked(step.stored[weight], columns, own_outputs)),
            **finishing(draft, step, cover, blocks, coords_of(conv, "at")),
        )
        return step.results(held)


def _repacked(weight: Node, columns: int, own_outputs: int) -> Node:
    """Repack in float32, as [slice, depth tap, four channels, x tap, y tap, channel, output]."""
    build, (outputs, *window, channels) = Builder(), weight.shape
    spare = (-outputs % columns, *(0,) * len(window), -channels % 4)
    padded = build.pad(build.cast(weight, DType.f32), (0,) * weight.rank, spare)
    taps = (1, *window)[-3:]
    split = (padded.shape[0] // own_outputs, own_outputs, *taps, padded.shape[-1] // 4, 4)
    return build.transpose(build.reshape(padded, split), (0, 2, 5, 4, 3, 6, 1))
