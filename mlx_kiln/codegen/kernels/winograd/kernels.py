"""Winograd's launches: the input transform, the product and the output transform."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.expressions import instructions
from mlx_kiln.codegen.emit.snippet import at_coords
from mlx_kiln.codegen.kernel import MIN_ELEMENTS
from mlx_kiln.codegen.kernels.conv.epilogue import around_norm, finishing, woven_result
from mlx_kiln.codegen.kernels.conv.windows import axis_sizes, coords_of
from mlx_kiln.codegen.kernels.norm.kernels import Coverage
from mlx_kiln.codegen.kernels.winograd.ranges import CUBIC, PLANAR, SUMMED_PLANES, Ranges
from mlx_kiln.codegen.kernels.winograd.tiling import tiled_axes
from mlx_kiln.codegen.kernels.winograd.weights import PointWeights, weights_at_points
from mlx_kiln.codegen.step import BoundStep, Held
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Builder, DType, Node, TensorType
from mlx_kiln.ir.ops.fusion import row_factors_of
from mlx_kiln.ir.types import ceil_div

_LANES = 2
"""Channels to a thread. Four spill Apple's registers, and are slower on an H200 too."""
_ACROSS = 32
"""Threads that share a tile in the output transform. Fewer make fewer partial moments."""
_NORM_THREADS = 128
"""To a threadgroup that applies a norm. All of them wait for its factors, twice."""
_MOST_STEPS = 4
"""Tiles to a thread. Two or eight are no faster on an H200."""
_POINT_INSTRUCTIONS = 6
_SIMD = 32
_FEW_PLANES, _MANY_TILES = 16, 512
"""With these, a matrix for each plane is large enough, and saves the rows that give no result."""


def _even_share(count: int, most: int) -> int:
    """Return the least share that covers `count` in as few rounds as a share of `most` would."""
    return ceil_div(count, ceil_div(count, most))


def holds_whole_rows(conv: Node, depth_points: int) -> bool:
    """Whether a threadgroup of the output transform has room for all the channels of a tile."""
    outputs, planes = conv.shape[-1], tiled_axes(conv, depth_points)[0].tile
    return outputs // math.gcd(outputs, _LANES) * planes <= THREADS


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
        size = _even_share(vectors, THREADS)
        return _Team(size, THREADS // size, math.gcd(size, _SIMD))


class Launches:
    """The points are [point, row, channel], and the products [chunk, point, way, row, output].

    A row is one tile, in the order image, tile row, tile column, depth. Where the depth is not
    transformed, it is one plane of a tile. A volume's depth taps are then neighbouring rows, and
    the last `taps - 1` planes of each tile start no window. Every way reads all the points, so they
    are multiplied in chunks that stay in the cache meanwhile.
    """

    def __init__(self, step: BoundStep, depth_points: int, points: int) -> None:
        self._step, self._conv = step, step.anchor
        self._x, self._weight = self._conv.inputs
        self._axes = depth, height, width = tiled_axes(self._conv, depth_points, points)
        window = depth.summed_taps
        self._tiles, self._planes = height.tiles * width.tiles, depth.tiles + window - 1
        tiles = self._x.shape[0] * self._tiles
        any_stride = step.device.multiplies_overlapping_rows
        is_shallow = any_stride and depth.tiles <= _FEW_PLANES and tiles >= _MANY_TILES
        if window > 1 and (depth.tiles == 1 or is_shallow):  # a way for each plane of the result
            self._ways, self._period, count = depth.tiles, self._planes, tiles
        else:  # where rows may not overlap, each way has every `taps`-th row
            self._ways = self._period = 1 if any_stride else window
            count = ceil_div(tiles * self._planes, self._ways)
        row_bytes = self._x.shape[-1] * self._x.dtype.itemsize * self._period * (self._ways > 1)
        most_bytes = max(1, row_bytes, step.device.threshold("conv.reread_bytes"))
        self._chunks = max(1, ceil_div(count * row_bytes, most_bytes))
        self._way_rows = ceil_div(count, self._chunks)
        last = (self._way_rows * self._chunks - 1) * self._period
        self._point_rows = last + self._ways + window - 1
        self._ranges: Ranges | None = None
        if self._x.dtype.is_half and self._weight.dtype.is_half:
            self._ranges = CUBIC if depth.points > 1 else SUMMED_PLANES if window > 1 else PLANAR

    def launches(self) -> Held:
        build, window = Builder(), self._axes[0].summed_taps
        weights = weights_at_points(self._step, self._axes, self._ranges)
        tiles = self._input_transform(weights)
        layout = {"window": window, "ways": self._ways, "period": self._period}
        rows = build.emit("stack_rows", tiles["points"], chunks=self._chunks, **layout)
        count, products = weights.parts[0].shape[0], []
        for number, part in enumerate(weights.parts):
            own = build.slice(rows, 1, number * count, count) if count < rows.shape[1] else rows
            products.append(build.emit("matmul", own, part))
        return self._output_transform(products, tiles, weights)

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
        x, (depth, height, width) = self._x, self._axes
        draft, dtype = Draft(self._step, shares_widths=True), weights.parts[0].dtype
        lanes = draft.lanes((x,), _LANES)
        gather = draft.read(x, lanes, at_coords(*coords_of(x, "inner")))
        sizes, context = self._shared()
        shape = (depth.points * height.points * width.points, self._point_rows, x.shape[-1])
        vectors = shape[2] // lanes
        steps, team = self._steps(depth.points * shape[1] * vectors), _Team.of(vectors)
        if depth.points > 1:
            across = _even_share(vectors, _SIMD)
            team = _Team(ceil_div(across * depth.points, _SIMD) * _SIMD, 1, _SIMD)
            context["across"] = draft.width(across, "across")
        tile_rows = ceil_div(shape[1], self._planes * width.tiles)
        walks = ceil_div(width.tiles, steps)
        sizes |= {"rows": shape[1], "images": x.shape[0], "steps": steps, "walks_across": walks}
        context["points"] = draft.output("points", TensorType(dtype, shape))
        if weights.balance:
            context["balance"] = draft.input(weights.balance)
            context["row_ranges"] = draft.output("ranges", TensorType(DType.f32, shape[1:2]))
        read = math.prod(shape) * (1 - (steps - 1) / steps * (width.taps - 1) / width.points)
        return draft.launch(
            "winograd_input",
            ceil_div(tile_rows * walks * self._planes, team.count),
            sizes,
            threads=ceil_div(team.count * team.size, _SIMD) * _SIMD,
            headers=self._headers(),
            arithmetic=Work(0, instructions=read * (instructions(x) + _POINT_INSTRUCTIONS)),
            channels=draft.width(x.shape[-1], "channels"),
            lanes=lanes,
            team={key: draft.width(value, key) for key, value in vars(team).items()},
            most_threads=_SIMD * depth.points if depth.points > 1 else THREADS,
            most_steps=_MOST_STEPS,
            dtype=dtype,
            gather=gather,
            **context,
        )

    def _cover(self, draft: Draft, result: Node, *, has_norm: bool) -> Coverage:
        """Return how a threadgroup of the output transform covers planes of tiles."""
        outputs, planes = self._conv.shape[-1], self._axes[0].tile
        lanes = draft.lanes(() if has_norm else (result, *self._step.body.outputs), _LANES)
        lanes = math.gcd(lanes, outputs)
        across = outputs // lanes if has_norm else _even_share(outputs // lanes, _ACROSS)
        threads = _NORM_THREADS if has_norm else THREADS
        return Coverage(lanes, across, max(1, threads // across // planes) * planes)

    def _output_transform(self, products: list[Node], tiles: Held, weights: PointWeights) -> Held:
        step, conv, draft = self._step, self._conv, Draft(self._step, shares_widths=True)
        result, images, outputs = woven_result(step), conv.shape[0], conv.shape[-1]
        depth, factors = self._axes[0], row_factors_of(step.node)
        cover = self._cover(draft, result, has_norm=bool(factors))
        lanes = cover.lanes
        column_tiles = ceil_div(outputs // lanes, cover.across)
        pieces = self._tiles * depth.tiles * depth.tile
        steps = self._steps(images * pieces * outputs // lanes) if step.moments else 1
        blocks = ceil_div(pieces, steps * cover.down)
        coords = coords_of(conv, "at")
        if factors:
            finish = {"cover": cover, "outputs": outputs, "unit": 0, **factors.attrs}
            finish |= around_norm(draft, step, factors, lanes, coords)
        else:
            finish = finishing(draft, step, cover, blocks, coords)
        sizes, context = self._shared()
        rows = self._way_rows * self._ways
        if self._period > 1:
            sizes |= {"period": self._period, "way_rows": self._way_rows}
        if weights.scales:
            context["scales"] = draft.input(weights.scales)
            context["row_ranges"] = draft.input(tiles["ranges"])
        if self._ranges is SUMMED_PLANES:
            (values,) = weights.parts
            is_made = values.op == "transpose"
            sizes["point_rows"] = self._point_rows
            sizes["term_step"], sizes["output_step"] = (
                (1, values.shape[2]) if is_made else (outputs, 1)
            )
            context["points"] = draft.seldom_read(tiles["points"])
            context["weights"] = draft.seldom_read(values.inputs[0] if is_made else values)
        return draft.launch(
            "winograd_output",
            images * blocks * column_tiles,
            {**sizes, "rows": rows, "pieces": pieces, "blocks": blocks, "steps": steps},
            threads=ceil_div(cover.across * cover.down, _SIMD) * _SIMD if factors else THREADS,
            headers=(*self._headers(), *step.statistic),
            column_tiles=draft.width(column_tiles, "column_tiles"),
            has_ways=self._period > 1,
            products=[draft.input(x) for x in products],
            is_vector=lanes > 1 and products[0].size >= MIN_ELEMENTS,
            inputs=draft.width(self._x.shape[-1], "inputs"),
            **finish,
            **context,
        )
