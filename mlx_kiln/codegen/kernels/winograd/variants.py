"""Winograd's variants, which differ in their points along a volume's depth and along the sides."""

from __future__ import annotations

from typing import Literal

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.kernels.conv.phases import BY_PHASES, by_phases, has_phases, phase_outline
from mlx_kiln.codegen.kernels.conv.stock import winograd_bounds
from mlx_kiln.codegen.kernels.norm.variants import TWO_PASSES
from mlx_kiln.codegen.kernels.winograd.kernels import Launches, holds_whole_rows
from mlx_kiln.codegen.kernels.winograd.tiling import FEW_POINTS, POINTS, planar_points, tiled_axes
from mlx_kiln.codegen.kernels.winograd.weights import least_made_bytes
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.ir import Builder, DType, Node
from mlx_kiln.ir.ops.conv import is_dense
from mlx_kiln.ir.table import LEAVES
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
_CACHED = """graph(%x : FLOAT[2,4,5,6,20], %w : FLOAT[20,3,3,3,20], %gain : FLOAT[20]) {
  %sums = conv(%x, %w) {strides=[1, 1, 1], dilations=[1, 1, 1],
    low=[2, 1, 1], high=[0, 1, 1], groups=1, dtype=FLOAT}
  %last = slice(%sums) {axis=1, start=2, count=2, step=1}
  %cache = rms_norm(%last, %gain) {eps=1e-05}
  return %sums as "sums", %cache as "cache"
}"""
_CUBES = """graph(%x : FLOAT[2,7,6,9,12], %w : FLOAT[12,3,3,3,12], %affine : FLOAT[12]) {
  %sums = conv(%x, %w) {strides=[1, 1, 1], dilations=[1, 1, 1],
    low=[2, 1, 1], high=[0, 1, 1], groups=1, dtype=FLOAT}
  %y = group_norm(%sums, %affine, %affine) {groups=3, eps=1e-05}
  return %y as "y"
}"""
_IN_PARTS = {"conv.resident_bytes": 0, "conv.transient_bytes": 2**14}
_WIDE = "conv.float16_wide_columns"
_CUBE_DEPTHS = (2, 3, 4)
"""A tile's planes share out its 36 points evenly."""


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
    depth_points, side_points = 1, POINTS
    examples: tuple[Example, ...] = (
        Example("Winograd, between two norms", _BLOCK, TWO_PASSES),
        Example("Winograd, in 3-D and from plain weights", _VOLUME, {"conv.resident_bytes": 0}),
        Example("Winograd, with a norm over channels after it", _CACHED),
    )

    def declines(self, node: Node, device: Device) -> str | None:
        conv = _outline(node)
        if not is_dense(conv):
            return "it takes no stride, dilation or groups"
        if not 1 < max(axis.taps for axis in tiled_axes(conv)[1:]) < POINTS:
            return f"it takes windows of 2 to {POINTS - 1} taps a side"
        if node.inputs[1].op not in (*LEAVES, "stored"):
            return "it cannot transform weights that are computed"
        limit = "conv.transient_bytes"
        if least_made_bytes(conv, self.depth_points, device) > 2 * device.threshold(limit):
            return f"its transformed weights are too large ({device.settings.cite(limit)})"
        if device.settings.is_exact:
            return "the bit-exact mode allows no other algorithm"
        return super().declines(node, device)

    def fusions(self, node: Node) -> Fusions:
        has_rows = not has_phases(node) and holds_whole_rows(node, self.depth_points)
        return self.fuses | Fusions.ROW_NORM if has_rows else self.fuses

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        x, weight = node.inputs
        channels = x.shape[-1] * tiled_axes(node)[0].taps + weight.shape[0]
        bounds = winograd_bounds(channels, x.size // x.shape[-1])
        if _suits_few_points(conv := _outline(node)):
            relation: Literal["<", ">="] = ">=" if self.side_points == POINTS else "<"
            bounds.append(Bound(conv.shape[-2], "columns", relation, _WIDE, decisive=False))
        return bounds

    def prepare(self, build: Builder, node: Node, device: Device) -> Node:
        return by_phases(build, node).woven(build, BY_PHASES) if has_phases(node) else node

    def magnifies_rounding(self, node: Node, device: Device) -> bool:
        return True

    def calls(self, step: BoundStep) -> list[Node]:
        points = min(self.side_points, planar_points(step.anchor, step.device))
        return step.results(Launches(step, self.depth_points, points).launches())


@variant
class PreciseWinograd(FusedWinograd):
    """For a model's coarsest layers. They take little of its time, but add as much to its error."""

    name, side_points = "fused_winograd_precise", FEW_POINTS
    summary = "Winograd's transforms, with four points a side, which keep more of float16's digits"
    examples = (
        Example("Winograd, with four points a side", _CUBES, {_WIDE: 64}, dtypes=(DType.f16,)),
    )

    def declines(self, node: Node, device: Device) -> str | None:
        if not (device.threshold(_WIDE) and _suits_few_points(_outline(node))):
            return "it is for narrow layers of up to 3 taps a side, in float16"
        return super().declines(node, device)


@variant
class ShallowWinograd(FusedWinograd):
    name, depth_points = "fused_winograd_shallow", FEW_POINTS
    summary = "Winograd's transforms, with four points along the depth"
    margin = 1.08
    examples = (Example("Winograd, with four points along the depth", _CUBES, _IN_PARTS),)

    def declines(self, node: Node, device: Device) -> str | None:
        if node.rank != 5:
            return "it is for volumes"
        depth, *planar = tiled_axes(_outline(node), self.depth_points)
        if min(axis.taps for axis in (depth, *planar)) == 1:
            return "it takes several taps along every axis"
        if depth.tile not in _CUBE_DEPTHS:
            return f"{self.depth_points} points do not suit {depth.taps} taps along the depth"
        limit = "conv.float16_depth_points"
        if node.inputs[0].dtype is DType.f16 and self.depth_points > device.threshold(limit):
            return f"it would cost float16 too much accuracy ({device.settings.cite(limit)})"
        return super().declines(node, device)


@variant
class DeepWinograd(ShallowWinograd):
    name, depth_points = "fused_winograd_deep", POINTS
    summary = "Winograd's transforms, with six points along the depth too"
    margin = 1.12
    examples = (
        Example(
            "Winograd, with six points along the depth",
            _CUBES,
            TWO_PASSES,
            dtypes=(DType.f32, DType.bf16),
        ),
    )


def _suits_few_points(conv: Node) -> bool:
    taps = conv.inputs[1].shape[1:-1][-2:]
    return conv.inputs[0].dtype is DType.f16 and all(count < FEW_POINTS for count in taps)


def _outline(conv: Node) -> Node:
    """Return the convolution as it would be run."""
    return phase_outline(conv) if has_phases(conv) else conv
