"""A convolution on Hopper's tensor cores that stages each tile with its halo, and not each window.

A narrow layer is bound by its loads, and this reads the image once for all the taps of a plane.
"""

from __future__ import annotations

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.devices.tiles import HALF_LANES, HALO_HEIGHT, Tile
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.kernels.conv.epilogue import around_norm, finishing
from mlx_kiln.codegen.kernels.conv.phases import can_be_rearranged, has_phases
from mlx_kiln.codegen.kernels.conv.staging import Staging
from mlx_kiln.codegen.kernels.conv.windows import axes_of, axis_sizes, coords_of
from mlx_kiln.codegen.kernels.norm.kernels import Coverage
from mlx_kiln.codegen.kernels.norm.variants import TWO_PASSES
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.ops.conv import is_dense
from mlx_kiln.ir.ops.fusion import row_factors_of
from mlx_kiln.ir.table import LEAVES, multiplies
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[1,2,9,19,8], %w : FLOAT[40,2,3,3,8], %affine : FLOAT[40]) {
  %sums = conv(%x, %w) {strides=[1, 1, 1], dilations=[1, 1, 1],
    low=[1, 1, 1], high=[0, 1, 1], groups=1, dtype=FLOAT}
  %y = group_norm(%sums, %affine, %affine) {groups=20, eps=1e-05}
  return %y as "y"
}"""
_WHOLE_ROW = 96
"""Up to this many outputs lie in one tile, and so can be normalised there."""


@variant
class TensorHalo(Variant):
    name, ops = "tensor_halo", ("conv",)
    summary = "a tile and its halo are staged once, for the tensor cores"
    fuses = Fusions.GATHER | Fusions.EPILOGUE | Fusions.MOMENTS
    examples = (
        Example("convolution of a volume", _EXAMPLE, TWO_PASSES, dtypes=(DType.f16, DType.bf16)),
    )

    def fusions(self, node: Node) -> Fusions:
        return self.fuses | Fusions.ROW_NORM if node.shape[-1] <= _WHOLE_ROW else self.fuses

    def declines(self, node: Node, device: Device) -> str | None:
        has_taps = node.rank >= 4 and max(node.inputs[1].shape[-3:-1]) > 1
        if not (has_taps and is_dense(node)) or has_phases(node) or node.shape[-1] % HALF_LANES:
            return f"it takes plain windows over planes, and outputs in multiples of {HALF_LANES}"
        if not (node.size and device.halo_tile(node)):
            return "it takes small windows of halves, on Hopper"
        if node.inputs[1].op not in LEAVES and not can_be_rearranged(node.inputs[1]):
            return "it cannot repack weights that are computed"
        return super().declines(node, device)

    def calls(self, step: BoundStep) -> list[Node]:
        conv, draft = step.anchor, Draft(step)
        (x, weight), (depth, height, width) = conv.inputs, axes_of(conv)
        factors = row_factors_of(step.node)
        # A norm in the epilogue takes registers from the sums, and a norm's gradient takes more.
        most_sums = 32 if "paired" in step.node.attrs else 64 if factors else 128
        tile = step.device.halo_tile(conv, most_sums)
        assert tile
        lanes = draft.lanes((conv, *step.body.outputs), tile.columns // 4)
        sides = (
            (height.results, HALO_HEIGHT),
            (width.results, tile.rows // HALO_HEIGHT),
            (conv.shape[-1], tile.columns),
        )
        down, across, column_tiles = (ceil_div(*side) for side in sides)
        blocks = depth.results * down * across
        jobs = conv.shape[0] * blocks * column_tiles
        staging = Staging(x, tile, draft)
        share = step.device.halo_share(conv, tile, staging.instructions())
        cover, coords = Coverage(lanes, 4, tile.threads // 4), coords_of(conv, "at")
        if factors:
            finish = {"cover": cover, "outputs": conv.shape[-1], "unit": 0, **factors.attrs}
            finish |= around_norm(draft, step, factors, lanes, coords)
        else:
            finish = finishing(draft, step, cover, blocks, coords)
        held = draft.launch(
            "hopper_halo",
            threadgroups := min(jobs, tile.resident),
            axis_sizes((depth, height, width))
            | {"blocks": blocks, "tiles_down": down, "tiles_across": across}
            | {"jobs": jobs, "threadgroups": threadgroups},
            threads=tile.threads,
            headers=step.statistic + tile.headers,
            shared_bytes=tile.shared_bytes,
            arithmetic=Work(0, multiplies(conv), tile.unit, x.dtype, share),
            tile=tile,
            dtype=x.dtype,
            depth=depth,
            height=height,
            width=width,
            column_tiles=column_tiles,
            in_channels=x.shape[-1],
            is_ragged=any(size % side for size, side in sides),
            gather=staging.at(coords_of(x, "inner", "channel")),
            weights=draft.input(_repacked(step.stored[weight], tile, lanes)),
            **finish,
        )
        return step.results(held)


def _repacked(weight: Node, tile: Tile, lanes: int) -> Node:
    """Repack as it is staged: [tile, depth tap, step's channels, tap, 8 of them, output, channel].

    Four threads take pairs of columns in turn, so the outputs are ordered to give each `lanes`.
    """
    build, (outputs, *window, channels) = Builder(), weight.shape
    spare = (-outputs % tile.columns, *(0,) * len(window), -channels % tile.depth)
    padded = build.pad(weight, (0,) * weight.rank, spare)
    depth, height, width = (1, *window)[-3:]
    pair = min(2, lanes)  # a single lane shares its pair with that of the next four outputs
    columns = (tile.columns * pair // (8 * lanes), 2 // pair, 4, lanes // pair, pair)
    terms = (depth, height * width, padded.shape[-1] // tile.depth, tile.depth // HALF_LANES)
    split = build.reshape(padded, (padded.shape[0] // tile.columns, *columns, *terms, HALF_LANES))
    return build.transpose(split, (0, 6, 8, 7, 9, 1, 4, 3, 2, 5, 10))
