"""A convolution's weight gradient, on the matrix tile. It gathers windows, and copies none."""

from __future__ import annotations

import math
from dataclasses import replace

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.devices.tiles import Tile, simdgroup_tile
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.snippet import at_coords
from mlx_kiln.codegen.kernels.conv.staging import Staging
from mlx_kiln.codegen.kernels.conv.windows import window_origin
from mlx_kiln.codegen.step import PARTIALS, BoundStep, Held
from mlx_kiln.codegen.variant import Example, Stock, Variant, variant
from mlx_kiln.codegen.work import Unit, Work, filled, traffic
from mlx_kiln.ir import Builder, DType, Node, TensorType, traits
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[2,19,17,24], %dy : FLOAT[2,10,9,40]) {
  %sums = weight_gradient(%x, %dy)
    {window=[3, 3], strides=[2, 2], dilations=[1, 1], low=[1, 1], groups=1, dtype=FLOAT}
  %y = abs(%sums)
  return %y as "y"
}"""
_GROUPED = """graph(%x : FLOAT[1,5,6,7,12], %dy : FLOAT[1,5,6,7,12]) {
  %y = weight_gradient(%x, %dy) {window=[3, 1, 3], strides=[1, 1, 1], dilations=[1, 1, 2],
    low=[1, 0, 2], groups=12, dtype=FLOAT}
  return %y as "y"
}"""
_BUNDLE_CHANNELS = 32
"""Narrow groups share a tile up to this many channels, and products between them are dropped."""
_SHARE = 256, 2**14
"""Positions to a threadgroup: enough to repay its start, and few for its rounding errors."""
_WAVES = 4
"""Threadgroups to a core, so that the last of them leave little of the device idle."""
_MOST_MERGED = 256
"""Shares that one thread adds. There are more only for a small weight, which MLX sums first."""
_STAGING_SHARE = 0.5
"""Of the tile's rate. Each step finds its windows anew, where a convolution finds them once."""
_LOADING_SHARE = 0.75
"""The same for a square tile that copies its operands, and whose loads then set its time."""
_BLOCKS, _BLOCK_GAIN = (2, 4), 1.1
"""Neighbouring positions that may count as one, and what that must gain to be worth its scratch."""


@variant
class TiledWeightGradient(Variant):
    name, ops = "split_tile", ("weight_gradient",)
    summary = "a matrix tile sums each share of the positions, and the shares merge in order"
    fuses = Fusions.GATHER | Fusions.EPILOGUE
    examples = (
        Example("weight gradient, with a stride and an epilogue", _EXAMPLE),
        Example("weight gradient, in 3-D and by groups", _GROUPED),
    )

    def declines(self, node: Node, device: Device) -> str | None:
        if math.prod(node.inputs[1].shape[:-1]) >= 2**31 - _SHARE[1]:
            return "it counts positions in 32 bits"
        return super().declines(node, device)

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(_Launches(step).launches())


@variant
class StockWeightGradient(Stock):
    ops, summary = ("weight_gradient",), "one of MLX's products for each tap"

    def call_work(self, call: Node, device: Device) -> list[Work]:
        taps, scratch = math.prod(call.attrs["window"]), traits(call).scratch(call)
        share = filled(call.shape[0] // call.attrs["groups"], 64) * filled(call.shape[-1], 64)
        products = Work(
            taps * traffic(call), multiplies(call), Unit.STOCK_MATMUL, call.dtype, share
        )
        return [
            Work(2 * scratch, launches=4, scratch_bytes=scratch),
            replace(products, launches=taps),
        ]


def _as_convolution(gradient: Node, bundle: int) -> Node:
    """Return the convolution whose windows it reads, with each `bundle` of groups as one group."""
    (x, dy), attrs = gradient.inputs, dict(gradient.attrs)
    weight = TensorType(x.dtype, (*gradient.shape[:-1], gradient.shape[-1] * bundle))
    attrs["high"] = (1,) * (x.rank - 2)  # so that every window is tested against the edges
    attrs["groups"] //= bundle
    return Node("conv", (x, input_node("", weight)), attrs, (dy.type,))


def _by_blocks(conv: Node, block: int) -> Node:
    """Return the convolution that makes `block` neighbouring results at once, as more channels."""
    (x, weight), (*outer, stride) = conv.inputs, conv.attrs["strides"]
    outputs, *window, taps, inputs = weight.shape
    wider = TensorType(x.dtype, (block * outputs, *window, taps + (block - 1) * stride, inputs))
    result = TensorType(conv.dtype, (*conv.shape[:-2], conv.shape[-2] // block, block * outputs))
    attrs = {**conv.attrs, "strides": (*outer, stride * block)}
    return Node("conv", (x, input_node("", wider)), attrs, (result,))


def _best_block(conv: Node, device: Device) -> int:
    """Few channels leave a tile mostly empty, and a block's windows share their loads."""
    if conv.attrs["dilations"][-1] > 1:
        return 1
    blocks = (x for x in _BLOCKS if not conv.shape[-2] % x)
    times = {x: _BLOCK_GAIN * _time(_by_blocks(conv, x), device) for x in blocks}
    return min(times := {1: _time(conv, device), **times}, key=times.__getitem__)


def _time(conv: Node, device: Device) -> float:
    """Return the time of its weight gradient, in multiplies at the tile's full rate."""
    tile, groups = _tile(conv, device), int(conv.attrs["groups"])
    products, outputs = math.prod(conv.inputs[1].shape[1:]), conv.shape[-1] // groups
    tiles = groups * ceil_div(products, tile.rows) * ceil_div(outputs, tile.columns)
    loading = tile.rows * (tile.rows + tile.columns) / 2 / _LOADING_SHARE
    each = loading if tile.can_copy else tile.rows * tile.columns / _STAGING_SHARE
    return conv.size // conv.shape[-1] * tiles * each


def _tile(conv: Node, device: Device) -> Tile:
    """Return the device's tile for a group's outputs, in whole blocks as wide as it is deep."""

    def layer(outputs: int) -> Node:
        x = input_node("", TensorType(conv.inputs[0].dtype, (1, _SHARE[1])))
        weight = input_node("", TensorType(conv.dtype, (outputs, _SHARE[1])))
        return Node("conv", (x, weight), {"groups": 1}, (TensorType(x.dtype, (1, outputs)),))

    def tile_for(outputs: int) -> Tile:
        tile = device.tile(layer(outputs))
        return tile if tile.can_copy else simdgroup_tile(layer(outputs))

    block, outputs = tile_for(1).depth, conv.shape[-1] // conv.attrs["groups"]
    return tile_for(block * min(2, ceil_div(outputs, block)))


class _Launches:
    """A row of the product is a tap of an input channel, and a column an output channel."""

    def __init__(self, step: BoundStep) -> None:
        self._step, self._gradient = step, step.anchor
        groups, (outputs, *_, inputs) = self._gradient.attrs["groups"], self._gradient.shape
        fitting = range(1, max(1, _BUNDLE_CHANNELS // max(inputs, outputs // groups)) + 1)
        self._bundle = max(count for count in fitting if not groups % count)
        conv = _as_convolution(self._gradient, self._bundle)
        self._block = _best_block(conv, step.device) if groups == 1 else 1
        self._conv = _by_blocks(conv, self._block)

    def launches(self) -> Held:
        partials = self._shares()[PARTIALS]
        if partials.shape[0] * self._block > _MOST_MERGED:
            partials = Builder().emit("reduce", partials, how="sum", axes=(0,))
        return self._merged(partials)

    def _shares(self) -> Held:
        step, conv, draft = self._step, self._conv, Draft(self._step)
        (x, weight), groups = conv.inputs, conv.attrs["groups"]
        dy = Builder().reshape(self._gradient.inputs[1], conv.shape)
        tile, outputs = _tile(conv, step.device), conv.shape[-1] // groups
        products, positions = math.prod(weight.shape[1:]), math.prod(dy.shape[:-1])
        down, across = ceil_div(products, tile.rows), ceil_div(outputs, tile.columns)
        wanted = positions * groups * down * across // (_WAVES * step.device.chip.cores)
        share = min(ceil_div(max(1, wanted), _SHARE[0]) * _SHARE[0], _SHARE[1])
        splits = ceil_div(positions, share)
        partials = TensorType(
            DType.f32, (splits, weight.size // weight.shape[-1], weight.shape[-1])
        )
        useful = multiplies(self._gradient)
        return draft.launch(
            "weight_gradient",
            splits * groups * down * across,
            {"positions": positions, "share": share},
            threads=tile.threads,
            headers=tile.headers,
            shared_bytes=tile.shared_bytes,
            arithmetic=Work(0, useful, tile.unit, x.dtype, useful / _time(conv, step.device)),
            tile=tile,
            by_positions=True,
            dtype=x.dtype,
            groups=groups,
            outputs=outputs,
            products=products,
            window=weight.shape[1:-1],
            tap_products=[math.prod(weight.shape[a:]) for a in range(2, conv.rank)],
            in_channels=weight.shape[-1],
            origin=window_origin(draft, conv, tile.lanes),
            gather=Staging(x, tile, draft, weight.shape[-1]).windows(conv),
            weights=Staging(dy, tile, draft, outputs).rows(),
            partials=draft.output(PARTIALS, partials),
        )

    def _merged(self, partials: Node) -> Held:
        gradient, sums = self._gradient, input_node("sums", partials.type)
        draft, outputs = Draft(self._step, {sums: partials}), self._step.body.outputs
        lanes, inputs = draft.lanes((gradient, *outputs)), gradient.shape[-1]
        group_rows = sums.shape[1] // gradient.attrs["groups"]
        own = f"int(row) / {group_rows} % {self._bundle} * {inputs} + " * (self._bundle > 1)
        split, row = "split", "int(row)"
        if (block := self._block) > 1:  # each position of a block is one more share, further along
            taps, wide = gradient.shape[-2], self._conv.inputs[1].shape[-2]
            apart = sums.shape[1] // block + gradient.attrs["strides"][-1]
            split = f"split / {block}"
            row = f"int(row) / {taps} * {wide} + int(row) % {taps} + split % {block} * {apart}"
        return draft.launch_each(
            "merge_splits",
            gradient.size // lanes,
            {"splits": sums.shape[0] * block},
            columns=inputs // lanes,
            lanes=lanes,
            reads={"y": draft.read(sums, lanes, at_coords(split, row, f"{own}column"))},
            epilogue=draft.epilogue(gradient, outputs, lanes),
        )
