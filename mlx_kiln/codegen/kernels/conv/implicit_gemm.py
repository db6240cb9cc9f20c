"""The implicit-GEMM convolution, for any number of spatial axes."""

from __future__ import annotations

import math

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.devices.tiles import GROUP_MULTIPLE, has_any_rows, has_whole_groups
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.snippet import at_coords
from mlx_kiln.codegen.kernels.conv.epilogue import epilogue_of, finishing, sums_of, woven_result
from mlx_kiln.codegen.kernels.conv.few_rows import is_small_layer, row_count
from mlx_kiln.codegen.kernels.conv.phases import (
    BY_PHASES,
    by_phases,
    can_be_rearranged,
    has_phases,
    phase_outline,
)
from mlx_kiln.codegen.kernels.conv.staging import Staging, least_instructions
from mlx_kiln.codegen.kernels.conv.windows import window_origin
from mlx_kiln.codegen.kernels.norm.kernels import Coverage
from mlx_kiln.codegen.kernels.norm.variants import TWO_PASSES
from mlx_kiln.codegen.kernels.reduce.columns import partial_totals
from mlx_kiln.codegen.step import PARTIALS, BoundStep, Held
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.codegen.work import Unit, Work
from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.conv import is_dense, is_one_tap
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[2,9,7,24], %w : FLOAT[72,3,3,24], %bias : FLOAT[72]) {
  %large = upsample(%x) {factors=[1, 2, 1, 1]}
  %sums = conv(%large, %w)
    {strides=[1, 1], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=1, dtype=FLOAT}
  %biased = add(%sums, %bias)
  %y = group_norm(%biased, %bias, %bias) {groups=9, eps=1e-05}
  return %y as "y", %biased as "biased"
}"""
_STAGED = """graph(%x : FLOAT[2,11,9,3], %w : FLOAT[24,3,3,3], %wide : FLOAT[2,5,7,72],
    %gate : FLOAT[2,1,1,72], %project : FLOAT[10,1,1,72]) {
  %stem = conv(%x, %w)
    {strides=[2, 2], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=1, dtype=FLOAT}
  %gated = mul(%wide, %gate)
  %y = conv(%gated, %project)
    {strides=[1, 1], dilations=[1, 1], low=[0, 0], high=[0, 0], groups=1, dtype=FLOAT}
  return %stem as "stem", %y as "y"
}"""
_LONG = """graph(%x : FLOAT[2,19,9,16], %w : FLOAT[24,1,1,16], %residual : FLOAT[2,19,9,24]) {
  %sums = conv(%x, %w)
    {strides=[1, 1], dilations=[1, 1], low=[0, 0], high=[0, 0], groups=1, dtype=FLOAT}
  %y = add(%sums, %residual)
  return %y as "y"
}"""
_DEEP = """graph(%x : FLOAT[1,3,5,352], %w : FLOAT[24,3,3,352]) {
  %sums = conv(%x, %w)
    {strides=[1, 1], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=1, dtype=FLOAT}
  %y = abs(%sums)
  return %y as "y"
}"""
_GROUPED = """graph(%x : FLOAT[2,9,7,48], %w : FLOAT[72,3,3,16]) {
  %sums = conv(%x, %w)
    {strides=[1, 1], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=3, dtype=FLOAT}
  %y = abs(%sums)
  return %y as "y"
}"""
_WIDE_INPUT = 32
_PROLOGUE_OUTPUTS = 512
"""A prologue is computed for each tile of outputs. With more, a pass of its own costs less."""
_BLOCKS = ((2,), (4,), (2, 2), (2, 4))
"""Outputs along the last axes that may share a window."""
_BLOCK_GAIN = 1.15
"""A smaller one is within the cost model's error."""


@variant
class ImplicitGemm(Variant):
    name, ops, summary = "implicit_gemm", ("conv",), "a matrix tile that gathers its windows"
    fuses = Fusions.GATHER | Fusions.EPILOGUE | Fusions.SCATTER | Fusions.GATE | Fusions.MOMENTS
    examples = (
        Example("convolution, with gather, epilogue and moments", _EXAMPLE, TWO_PASSES),
        Example("convolution, of three channels and with a prologue", _STAGED),
        Example("convolution, of more tiles than cores", _LONG, {"conv.wave_results": 0}),
        Example("convolution, with its sums split", _DEEP, {"conv.wave_results": 2**20}),
        Example("convolution, with a group on each tile", _GROUPED),
    )

    def fusions(self, node: Node) -> Fusions:
        if node.attrs["groups"] > 1:  # a gate's halves would read different channels
            return self.fuses & ~Fusions.GATE
        reads_once = is_one_tap(node) and node.shape[-1] <= _PROLOGUE_OUTPUTS
        return self.fuses | Fusions.GATHERED_PROLOGUE if reads_once else self.fuses

    def declines(self, node: Node, device: Device) -> str | None:
        if node.attrs["groups"] > 1 and not has_whole_groups(node):
            return f"it takes groups whose inputs and outputs are multiples of {GROUP_MULTIPLE}"
        return super().declines(node, device)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [row_count(node, ">")] if is_small_layer(node) else []

    def prepare(self, build: Builder, node: Node, device: Device) -> Node:
        x, weight = node.inputs
        if device.settings.is_exact or not can_be_rearranged(weight):
            return node
        if has_phases(node):
            phases = by_phases(build, node)
            saves = multiplies(phases.conv) < multiplies(node)
            return phases.woven(build, BY_PHASES) if saves else node
        # With few output channels the gather is the whole cost, and a block's windows overlap.
        few = Bound(node.shape[-1], "output channels", "<=", "conv.few_outputs")
        overlaps = max(weight.shape[1:-1], default=1) > 1
        if (
            few.holds(device.settings)
            and x.shape[-1] >= _WIDE_INPUT
            and is_dense(node)
            and overlaps
        ):
            blocks = by_phases(build, node, block=(2,) * (node.rank - 2))
            return blocks.woven(build, f"by blocks, as {few.describe(device.settings)}")
        is_plain = {*node.attrs["dilations"], node.attrs["groups"]} == {1}
        if overlaps and is_plain and _gains_by_width(node, device):
            return _widened(build, node, device)
        return node

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(_Kernel(step).launches())


def _gains_by_width(conv: Node, device: Device) -> bool:
    """Whether its tile is bound by its loads, as one on tensor units is."""
    return device.tile(conv).unit is Unit.TENSOR_TILE


def _widened(build: Builder, conv: Node, device: Device) -> Node:
    """Rewrite by blocks, if the loads that a wider tile saves are worth its products with zero."""

    def time(conv: Node) -> float:
        return multiplies(conv) / device.tile_share(
            conv, least_instructions(conv, device.tile(conv))
        )

    fitting = (
        x for x in _BLOCKS if len(x) <= conv.rank - 2 and math.prod(x) * conv.shape[-1] <= 128
    )
    times = {block: time(phase_outline(conv, block=block)) for block in fitting}
    best = min(times, key=times.__getitem__, default=None)
    if best is None or _BLOCK_GAIN * times[best] > time(conv):
        return conv
    return by_phases(build, conv, block=best).woven(build, "by blocks, which fill a wider tile")


class _Kernel:
    """One step's launches. A row of the product is an output position, and a column a channel."""

    def __init__(self, step: BoundStep) -> None:
        self._step, self._conv = step, step.anchor
        self._x, self._weight = self._conv.inputs
        self._depth = self._weight.size // self._conv.shape[-1]
        self._tile = step.device.tile(self._conv)
        self._results = (woven_result(step), *step.body.outputs)

    def launches(self) -> Held:
        steps = ceil_div(self._depth, self._tile.depth)
        splits = 1 if self._step.moments else self._step.device.splits(self._conv)
        own_steps = ceil_div(steps, splits)
        if own_steps == steps:
            return self._product(self._depth)
        return self._merged(self._product(own_steps * self._tile.depth)[PARTIALS])

    def _product(self, own_depth: int) -> Held:
        """Launch threadgroups that sum `own_depth` products, and store bare sums if not all."""
        step, conv, tile = self._step, self._conv, self._tile
        # A single tap divides by no channel count. A tile on tensor units has no slot to spare.
        is_pointwise = self._depth == self._weight.shape[-1] and conv.attrs["groups"] == 1
        draft = Draft(step, shares_widths=is_pointwise and tile.unit is not Unit.TENSOR_TILE)
        splits, outputs = ceil_div(self._depth, own_depth), conv.shape[-1]
        images = conv.shape[0] if step.moments else 1  # a tile's moments belong to one image
        rows = conv.size // outputs // images
        blocks, tiles = ceil_div(rows, tile.rows), ceil_div(outputs, tile.columns)
        sums = ("y",) if splits > 1 else tuple(sums_of(step))
        width = tile.columns // len(sums)  # under a gate, a tile has these columns of each half
        jobs, staging = splits * images * blocks * tiles, Staging(self._x, tile, draft)
        stays = self._takes_turns(jobs, draft.lanes(self._results, width // 4), staging)
        turns = {"jobs": jobs, "threadgroups": tile.resident} if stays else {}
        lanes = draft.lanes(self._results, width)
        cover = Coverage(lanes, width // lanes, tile.threads // (width // lanes))
        if splits == 1:
            finish = finishing(draft, step, cover, blocks)
        else:
            store = partial_totals(draft, (splits, rows, outputs), lanes)
            finish = {
                "cover": cover,
                "outputs": draft.width(outputs, "outputs"),
                "epilogue": store,
                "unit": 0,
            }
        share = step.device.tile_share(conv, staging.instructions(), splits)
        return draft.launch(
            "hopper_conv" if stays else "conv",
            tile.resident if stays else jobs,
            {"rows": rows, "blocks": blocks} | turns,
            threads=tile.threads,
            headers=step.statistic + tile.headers,
            shared_bytes=tile.shared_bytes,
            arithmetic=Work(0, multiplies(conv), tile.unit, self._x.dtype, share),
            tile=tile,
            tiles=draft.width(tiles, "tiles"),
            dtype=self._x.dtype,
            window=self._weight.shape[1:-1],
            tap_products=[
                not is_pointwise and math.prod(self._weight.shape[axis:])
                for axis in range(2, conv.rank)
            ],
            in_channels=not is_pointwise and self._weight.shape[-1],
            group_outputs=conv.attrs["groups"] > 1 and outputs // conv.attrs["groups"],
            depth=draft.width(self._depth, "depth"),
            own_depth=draft.width(own_depth, "own_depth"),
            step_depth=min(tile.depth, self._depth),
            has_ragged_depth=splits * own_depth != self._depth or self._depth % tile.depth > 0,
            has_ragged_columns=outputs // len(sums) % width > 0,
            splits=splits,
            sum_names=sums,
            origin=window_origin(draft, conv, tile.lanes),
            gather=staging.windows(conv),
            weights=Staging(self._weight, tile, draft).weights(),
            **finish,
        )

    def _takes_turns(self, jobs: int, own_lanes: int, staging: Staging) -> bool:
        """Whether a threadgroup takes one tile after another, and stores them from its registers.

        That pays only with whole vectors. A sparse layer's kernel must not depend on its rows.
        """
        has_vectors = own_lanes == staging.lanes == self._tile.lanes
        is_plain = not (self._step.moments or has_any_rows(self._conv))
        return 0 < self._tile.resident < jobs and has_vectors and is_plain

    def _merged(self, partials: Node) -> Held:
        sums = input_node("sums", partials.type)
        draft = Draft(self._step, {sums: partials}, shares_widths=True)
        lanes, reads = draft.lanes(self._results), {}
        for name, start in sums_of(self._step).items():
            column = f"{start} + column" if start else "column"
            reads[name] = draft.read(sums, lanes, at_coords("split", "int(row)", column))
        return draft.launch_each(
            "merge_splits",
            self._conv.size // lanes // len(reads),
            {"splits": sums.shape[0]},
            columns=draft.width(sums.shape[-1] // lanes // len(reads), "columns"),
            lanes=lanes,
            reads=reads,
            epilogue=epilogue_of(draft, self._step, lanes, ()),
        )
