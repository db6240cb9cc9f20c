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
from mlx_kiln.ir import DType, Node, TensorType, traits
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
_STAGING_SHARE = 0.5
"""Of the tile's rate. Each step finds its windows anew, where a convolution finds them once."""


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
        self._conv = _as_convolution(self._gradient, self._bundle)

    def launches(self) -> Held:
        return self._merged(self._shares()[PARTIALS])

    def _shares(self) -> Held:
        step, conv, draft = self._step, self._conv, Draft(self._step)
        (x, weight), dy, groups = conv.inputs, self._gradient.inputs[1], conv.attrs["groups"]
        tile, outputs = _tile(conv, step.device), conv.shape[-1] // groups
        products, positions = math.prod(weight.shape[1:]), math.prod(dy.shape[:-1])
        down, across = ceil_div(products, tile.rows), ceil_div(outputs, tile.columns)
        wanted = positions * groups * down * across // (_WAVES * step.device.chip.cores)
        share = min(ceil_div(max(1, wanted), _SHARE[0]) * _SHARE[0], _SHARE[1])
        splits = ceil_div(positions, share)
        partials = TensorType(
            DType.f32, (splits, weight.size // weight.shape[-1], weight.shape[-1])
        )
        full = filled(products, tile.rows) * filled(outputs, tile.columns) / self._bundle
        return draft.launch(
            "weight_gradient",
            splits * groups * down * across,
            {"positions": positions, "share": share},
            threads=tile.threads,
            headers=tile.headers,
            shared_bytes=tile.shared_bytes,
            arithmetic=Work(
                0, multiplies(self._gradient), tile.unit, x.dtype, full * _STAGING_SHARE
            ),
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
        return draft.launch_each(
            "merge_splits",
            gradient.size // lanes,
            {"splits": sums.shape[0]},
            columns=inputs // lanes,
            lanes=lanes,
            reads={"y": draft.read(sums, lanes, at_coords("split", "int(row)", f"{own}column"))},
            epilogue=draft.epilogue(gradient, outputs, lanes),
        )
