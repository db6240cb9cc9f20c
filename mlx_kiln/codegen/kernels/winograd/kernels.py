"""The variant, and its launches: the input transform, the product and the output transform."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.expressions import instructions
from mlx_kiln.codegen.emit.snippet import Size, at_coords
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.codegen.kernels.conv.epilogue import finishing, woven_result
from mlx_kiln.codegen.kernels.conv.phases import BY_PHASES, by_phases, has_phases, phase_outline
from mlx_kiln.codegen.kernels.conv.stock import winograd_bounds
from mlx_kiln.codegen.kernels.conv.windows import axis_sizes, coords_of, is_dense
from mlx_kiln.codegen.kernels.norm.kernels import Coverage
from mlx_kiln.codegen.kernels.norm.variants import TWO_PASSES
from mlx_kiln.codegen.kernels.winograd.ranges import HEADROOM, PLANAR, VOLUMETRIC, Ranges
from mlx_kiln.codegen.kernels.winograd.tiling import POINTS, tiled_axes
from mlx_kiln.codegen.kernels.winograd.weights import PointWeights, weights_at_points
from mlx_kiln.codegen.step import BoundStep, Held
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Builder, DType, Node, TensorType
from mlx_kiln.ir.table import LEAVES
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Fusions

_BLOCK = """graph(%x : FLOAT[2,9,11,24], %w : FLOAT[24,3,3,24], %affine : FLOAT[24]) {
  %normal = group_norm(%x, %affine, %affine) {groups=3, eps=1e-05}
  %gated = silu(%normal)
  %sums = conv(%gated, %w)
    {strides=[1, 1], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=1, dtype=FLOAT}
  %residual = add(%sums, %x)
  %y = group_norm(%residual, %affine, %affine) {groups=3, eps=1e-05}
  return %y as "y"
}"""
_VOLUME = """graph(%x : FLOAT[2,5,6,7,16], %w : FLOAT[10,3,2,3,16],
    %planes : FLOAT[2,5,1,1,1]) {
  %a = mul(%x, %planes)  %b = mul(%a, %planes)  %c = mul(%b, %planes)  %uneven = mul(%c, %planes)
  %y = conv(%uneven, %w) {strides=[1, 1, 1], dilations=[1, 1, 1],
    low=[2, 1, 1], high=[0, 1, 1], groups=1, dtype=FLOAT}
  return %y as "y"
}"""
_LANES = 2
"""Channels to a thread. Four spill Apple's registers, and are slower on an H200 too."""
_ACROSS = 32
"""Threads that share a tile in the output transform. Fewer make fewer partial moments."""
_MOST_STEPS = 4
"""Tiles to a thread."""
_POINT_INSTRUCTIONS = 6
_SIMD = 32


@variant
class FusedWinograd(Variant):
    name, ops = "fused_winograd", ("conv",)
    summary = "Winograd's transforms, generated, around MLX's matrix product"
    fuses = (
        Fusions.GATHER
        | Fusions.GATHERED_PROLOGUE
        | Fusions.EPILOGUE
        | Fusions.SCATTER
        | Fusions.MOMENTS
    )
    margin, is_frugal = 1.05, False
    scratch_limit = "conv.band_bytes"
    examples = (
        Example("Winograd, between two norms", _BLOCK, TWO_PASSES),
        Example("Winograd, in 3-D and from plain weights", _VOLUME, {"conv.resident_bytes": 0}),
    )

    def declines(self, node: Node, device: Device) -> str | None:
        conv = phase_outline(node) if has_phases(node) else node
        if not is_dense(conv):
            return "it takes no stride, dilation or groups"
        if not 1 < max(axis.taps for axis in tiled_axes(conv)[1:]) < POINTS:
            return f"it takes windows of 2 to {POINTS - 1} taps a side"
        if node.inputs[1].op not in LEAVES:
            return "it cannot transform weights that are computed"
        if device.settings.is_exact:
            return "the bit-exact mode allows no other algorithm"
        return super().declines(node, device)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        x, weight = node.inputs
        channels = x.shape[-1] * tiled_axes(node)[0].taps + weight.shape[0]
        return winograd_bounds(channels, x.size // x.shape[-1])

    def prepare(self, build: Builder, node: Node, device: Device) -> Node:
        return by_phases(build, node).woven(build, BY_PHASES) if has_phases(node) else node

    def magnifies_rounding(self, node: Node, device: Device) -> bool:
        return True

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(_Launches(step).launches())


@dataclass(frozen=True)
class _Team:
    """The threads of the input transform that share a tile's channels."""

    size: int
    count: int
    """Teams to a threadgroup."""
    shuffled: int
    """Runs of this many threads always lie within one team and one simdgroup."""

    @staticmethod
    def of(vectors: int) -> _Team:
        size = ceil_div(vectors, ceil_div(vectors, THREADS))
        return _Team(size, THREADS // size, math.gcd(size, _SIMD))


class _Launches:
    """The points are [point, row, channel], and the products [point, way, row / ways, output].

    A row is one plane of one tile, in the order image, tile row, tile column, plane. So a volume's
    depth taps are neighbouring rows, and the last `taps - 1` planes of each tile give no result.
    """

    def __init__(self, step: BoundStep) -> None:
        self._step, self._conv = step, step.anchor
        self._x, self._weight = self._conv.inputs
        self._axes = depth, height, width = tiled_axes(self._conv)
        self._tiles, self._planes = height.tiles * width.tiles, depth.results + depth.taps - 1
        # Where rows may not overlap, each way has every `taps`-th row.
        self._ways = 1 if step.device.multiplies_overlapping_rows else depth.taps
        rows = self._x.shape[0] * self._tiles * self._planes
        self._rows = ceil_div(rows, self._ways) * self._ways
        self._ranges: Ranges | None = None
        if self._x.dtype.is_half and self._weight.dtype.is_half:
            self._ranges = VOLUMETRIC if depth.taps > 1 else PLANAR

    def launches(self) -> Held:
        build = Builder()
        weights = weights_at_points(self._step, DType.f16 if self._ranges else DType.f32)
        tiles = self._input_transform(weights)
        window = self._axes[0].taps
        stacked = build.emit("stack_rows", tiles["points"], window=window, ways=self._ways)
        return self._output_transform(build.emit("matmul", stacked, weights.values), tiles, weights)

    def _shared(self) -> tuple[dict[str, int], dict[str, Any]]:
        """Return the arguments and the constants that both transforms have."""
        depth, height, width = self._axes
        sizes = axis_sizes(self._axes) | {"tiles_down": height.tiles, "tiles_across": width.tiles}
        is_volume = self._conv.rank == 5
        sizes |= {"planes": self._planes} if is_volume else {}
        axes = {"depth": depth, "height": height, "width": width}
        return sizes, {**axes, "is_volume": is_volume, "ranges": self._ranges}

    def _headers(self) -> tuple[str, ...]:
        return ("winograd.h", "ranges.h") if self._ranges else ("winograd.h",)

    def _steps(self, items: int) -> int:
        """Return the most tiles to a thread that leave enough threadgroups to fill the device."""
        enough = THREADS * self._step.device.threshold("group_norm.blocks") // 4
        return min(_MOST_STEPS, max(1, items // max(1, enough)))

    def _input_transform(self, weights: PointWeights) -> Held:
        """Launch it. It writes the `points`, and for float16 scratch each row's range."""
        x, draft, (depth, height, width) = (
            self._x,
            Draft(self._step, shares_widths=True),
            self._axes,
        )
        lanes = draft.lanes((x,), _LANES)
        gather = draft.read(x, lanes, at_coords(*coords_of(x, "inner")))
        sizes, context = self._shared()
        shape = (height.points * width.points, self._rows + depth.taps - 1, x.shape[-1])
        steps, team = self._steps(shape[1] * shape[2] // lanes), _Team.of(shape[2] // lanes)
        tile_rows = ceil_div(shape[1], self._planes * width.tiles)
        walks = ceil_div(width.tiles, steps)
        sizes |= {"rows": shape[1], "images": x.shape[0], "steps": steps, "walks_across": walks}
        context["points"] = draft.output("points", TensorType(weights.values.dtype, shape))
        if weights.balance:
            context["balance"] = draft.input(weights.balance)
            context["row_ranges"] = draft.output("ranges", TensorType(DType.f32, shape[1:2]))
        read = math.prod(shape) * (1 - (steps - 1) / steps * (width.taps - 1) / POINTS)
        return draft.launch(
            "winograd_input",
            ceil_div(tile_rows * walks * self._planes, team.count),
            sizes,
            threads=ceil_div(team.count * team.size, _SIMD) * _SIMD,
            headers=self._headers(),
            arithmetic=Work(0, instructions=read * (instructions(x) + _POINT_INSTRUCTIONS)),
            channels=Size(x.shape[-1], "channels"),
            lanes=lanes,
            team={key: Size(value, key) for key, value in vars(team).items()},
            most_threads=THREADS,
            most_steps=_MOST_STEPS,
            dtype=weights.values.dtype,
            headroom=HEADROOM,
            gather=gather,
            **context,
        )

    def _output_transform(self, products: Node, tiles: Held, weights: PointWeights) -> Held:
        step, conv, draft = self._step, self._conv, Draft(self._step, shares_widths=True)
        result, images, outputs = woven_result(step), conv.shape[0], conv.shape[-1]
        lanes = draft.lanes((result, *step.body.outputs), _LANES)
        column_tiles = ceil_div(outputs // lanes, _ACROSS)
        across = ceil_div(outputs // lanes, column_tiles)
        cover = Coverage(lanes, across, THREADS // across)
        pieces = self._tiles * self._axes[0].results
        steps = self._steps(images * pieces * outputs // lanes) if step.moments else 1
        blocks = ceil_div(pieces, steps * cover.down)
        finish = finishing(draft, step, cover, blocks, coords_of(conv, "at"))
        sizes, context = self._shared()
        if weights.scales:
            context["scales"] = draft.input(weights.scales)
            context["row_ranges"] = draft.input(tiles["ranges"])
        if self._ranges is VOLUMETRIC:
            context["points"] = draft.seldom_read(tiles["points"])
            context["weights"] = draft.seldom_read(weights.values)
        return draft.launch(
            "winograd_output",
            images * blocks * column_tiles,
            {**sizes, "rows": self._rows, "pieces": pieces, "blocks": blocks, "steps": steps},
            headers=(*self._headers(), *["moments.h"] * bool(step.moments)),
            column_tiles=Size(column_tiles, "column_tiles"),
            ways=self._ways,
            products=draft.input(products),
            is_vector=lanes > 1 and products.size >= MIN_ELEMENTS,
            inputs=Size(self._x.shape[-1], "inputs"),
            **finish,
            **context,
        )
