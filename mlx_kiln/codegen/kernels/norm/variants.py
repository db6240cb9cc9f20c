"""When a norm takes one launch and when two passes, and how the moments of strips are merged."""

from __future__ import annotations

from typing import Literal

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.kernels.norm.kernels import NormKernels
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.ir import Node
from mlx_kiln.ir.ops.fusion import anchor_of
from mlx_kiln.settings import Fusions

GROUP_NORM_EXAMPLE = """graph(%x : FLOAT[2,19,21,96], %affine : FLOAT[96]) {
  %normal = group_norm(%x, %affine, %affine) {groups=32, eps=1e-05}
  %y = silu(%normal)
  return %y as "y"
}"""
_ROWS = """graph(%x : FLOAT[19,1000], %affine : FLOAT[1000]) {
  %normal = layer_norm(%x, %affine, %affine) {eps=1e-05}
  %y = softmax(%x)
  return %normal as "normal", %y as "y"
}"""
_AFTER_CONVOLUTION = """graph(%x : FLOAT[2,9,7,24], %w : FLOAT[72,1,1,24], %affine : FLOAT[72]) {
  %sums = conv(%x, %w)
    {strides=[1, 1], dilations=[1, 1], low=[0, 0], high=[0, 0], groups=1, dtype=FLOAT}
  %y = group_norm(%sums, %affine, %affine) {groups=9, eps=1e-05}
  return %y as "y"
}"""
_STRIPS = """graph(%top : FLOAT[2,9,21,24], %bottom : FLOAT[2,5,21,24], %scale : f32[24]) {
  %first = moments(%top) {groups=4}
  %second = moments(%bottom) {groups=4}
  %parts = concat(%first, %second) {axis=0}
  %merged = merge_moments(%parts, %scale) {eps=1e-05}
  %own = norm_factors(%top, %scale) {groups=4, eps=1e-05}
  return %merged as "merged", %own as "own"
}"""
TWO_PASSES = {"group_norm.fused_elements": 0}
_SECTOR_BYTES = 32
"""The least that a GPU reads from memory at once."""


def group_size(norm: Node, relation: Literal["<=", ">"], device: Device) -> Bound:
    """Return a bound on a group's size. A narrow one counts as a whole sector of every row."""
    name, width = "group_norm.fused_elements", max(1, norm.shape[-1] // norm.attrs["groups"])
    elements = norm.size // max(1, norm.shape[0] * norm.attrs["groups"])
    read = elements // width * min(norm.shape[-1], _SECTOR_BYTES // norm.dtype.itemsize)
    if name not in device.settings.overridden and elements <= device.threshold(name) < read:
        return Bound(read, "elements read for a narrow group", relation, name)
    return Bound(elements, "elements a group", relation, name)


@variant
class FusedNorm(Variant):
    name, summary = "fused", "a statistic and its use share one launch"
    ops = ("group_norm", "layer_norm", "rms_norm", "l2_norm", "softmax")
    fuses = Fusions.GATHER | Fusions.PROLOGUE | Fusions.EPILOGUE
    examples = (
        Example("group norm, fused", GROUP_NORM_EXAMPLE),
        Example("layer norm and softmax", _ROWS),
    )

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [group_size(node, "<=", device)] if node.op == "group_norm" else []

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(NormKernels(step).one_kernel())


@variant
class TwoPassNorm(Variant):
    name, summary = "two_pass", "partial moments, their merge, and their use"
    ops: tuple[str, ...] = ("group_norm",)
    fuses = FusedNorm.fuses
    examples = (Example("group norm, two passes", GROUP_NORM_EXAMPLE),)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [group_size(node, ">", device)] if node.op == "group_norm" else []

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(NormKernels(step).two_passes(step.partials))


@variant
class Statistics(TwoPassNorm):
    ops, summary = ("moments", "norm_factors"), "partial moments, and their merge"
    fuses = Fusions.GATHER | Fusions.PROLOGUE
    examples = (Example("moments of strips, merged", _STRIPS),)


@variant
class GivenMoments(Variant):
    name, name_alone, ops = "given_moments", "two_pass", ("group_norm", *Statistics.ops)
    summary = "the convolution before it does the first pass"
    takes_moments = True
    examples = (Example("group norm, given its moments", _AFTER_CONVOLUTION, TWO_PASSES),)

    def wants(self, step: Node) -> tuple[Fusions, int]:
        norm = anchor_of(step)
        return Fusions.MOMENTS, norm.inputs[0].shape[-1] // norm.attrs["groups"]

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(NormKernels(step).two_passes(step.partials))


@variant
class MergedMoments(Variant):
    name, ops = "merged_moments", ("merge_moments",)
    summary = "the strips' statistics make the whole image's"
    examples = Statistics.examples

    def calls(self, step: BoundStep) -> list[Node]:
        node, draft = step.anchor, Draft(step, shares_widths=True)
        parts, scale = node.inputs
        count, images, groups, _ = parts.shape
        held = draft.launch_each(
            "merge_moments",
            images * scale.size,
            {"count": count, "images": images},
            headers=("moments.h",),
            eps=node.attrs["eps"],
            groups=groups,
            channels=draft.width(scale.size, "channels"),
            parts=draft.input(parts),
            scale=draft.input(scale),
            factors=draft.output(node, node.type),
        )
        return list(held.values())
