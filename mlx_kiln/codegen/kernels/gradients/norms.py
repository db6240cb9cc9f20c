"""The sums of a `group_norm`'s gradient: for each block of rows, and then for each group."""

from __future__ import annotations

from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.snippet import at_coords
from mlx_kiln.codegen.kernels.conv.epilogue import normalisings_of
from mlx_kiln.codegen.kernels.norm.kernels import covering, partials_type
from mlx_kiln.codegen.step import PARTIALS, BoundStep, Held
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.ir import Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.fusion import anchor_of, anchor_source
from mlx_kiln.ir.types import ceil_div, ceil_power_of_two
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[2,19,21,24], %g : FLOAT[2,19,21,24], %factors : f32[2,2,24],
    %scale : f32[24]) {
  %dy = mul(%g, %x)
  %y = norm_sums(%dy, %x, %factors, %scale) {groups=4}
  return %y as "y", %dy as "dy"
}"""
_AFTER_CONVOLUTION = """graph(%g : FLOAT[2,9,7,24], %w : FLOAT[24,1,1,24], %x : FLOAT[2,9,7,24],
    %factors : f32[2,2,24], %scale : f32[24]) {
  %sums = conv(%g, %w)
    {strides=[1, 1], dilations=[1, 1], low=[0, 0], high=[0, 0], groups=1, dtype=FLOAT}
  %row = slice(%factors) {axis=0, start=0, count=1, step=1}
  %centre = reshape(%row) {shape=[2, 1, 1, 24]}
  %normal = normalise(%x, %centre, %scale, %scale)
  %dy = mul(%sums, %normal)
  %y = norm_sums(%dy, %x, %factors, %scale) {groups=4}
  return %y as "y"
}"""
_STEPS = 4, 64
"""Rows to a thread: enough loads to be in flight, and few for its rounding errors."""


@variant
class NormSums(Variant):
    name, ops, summary = "two_pass", ("norm_sums",), "partial sums, and their merge"
    fuses = Fusions.GATHER | Fusions.PROLOGUE
    examples = (Example("sums of a norm's gradient", _EXAMPLE),)

    def calls(self, step: BoundStep) -> list[Node]:
        held = _partial_sums(step)
        return step.results(_finished(step, held.pop(PARTIALS)) | held)


@variant
class GivenNormSums(Variant):
    name, name_alone, ops = "given_sums", "two_pass", ("norm_sums",)
    summary = "the convolution before it does the first pass"
    takes_moments = True
    examples = (Example("sums of a norm's gradient, from a convolution", _AFTER_CONVOLUTION),)

    def wants(self, step: Node) -> tuple[Fusions, int] | None:
        is_alone = len(step.types) == 1 and self.paired_operand(step) is not None
        return (Fusions.MOMENTS, 1) if is_alone else None

    def paired_operand(self, step: Node) -> int | None:
        """Return the convolution's operand that is also the norm's, if its epilogue reads one."""
        source, outer = anchor_source(step), _operands_of(step)
        _, x, factors, _ = map(outer.get, anchor_of(step).inputs)
        if not (source and x) or x not in source.inputs or x.shape != source.shape:
            return None
        index, theirs = source.inputs.index(x), _operands_of(source)
        norms = normalisings_of(source.attrs["body"], index)
        centres = {theirs[y] for norm in norms for y in ancestors(norm.inputs[1:2]) if y in theirs}
        return index if centres == {factors} else None

    def calls(self, step: BoundStep) -> list[Node]:
        assert step.partials
        return step.results(_finished(step, step.partials))


def _operands_of(fusion: Node) -> dict[Node, Node]:
    return dict(zip(fusion.attrs["body"].inputs, fusion.inputs, strict=True))


def _partial_sums(step: BoundStep) -> Held:
    draft, (dy, x, factors, _) = Draft(step), step.anchor.inputs
    early = [output for output in step.body.outputs if output is not step.anchor]
    images, channels = x.shape[0], x.shape[-1]
    cover, tiles = covering(channels, draft.lanes((dy, x, factors, *early)))
    rows, wanted = x.size // images // channels, step.device.threshold("group_norm.blocks")
    steps = min(max(rows * images * tiles // max(1, wanted * cover.down), _STEPS[0]), _STEPS[1])
    blocks = ceil_div(rows, steps * cover.down)
    return draft.launch(
        "partial_norm_sums",
        images * blocks * tiles,
        {"rows": rows, "blocks": blocks, "steps": steps},
        headers=("norm_sums.h",),
        channels=channels,
        cover=cover,
        tiles=tiles,
        centre=draft.read(factors, cover.lanes, at_coords("0", "image", "column"), "centre"),
        cotangent=draft.read(dy, cover.lanes, name="dy", stores=early),
        operand=draft.read(x, cover.lanes),
        partials=draft.output(PARTIALS, partials_type(images, channels, blocks)),
    )


def _finished(step: BoundStep, partials: Node) -> Held:
    draft, sums = Draft(step), step.anchor
    (_, x, factors, scale), groups = sums.inputs, sums.attrs["groups"]
    images, width = x.shape[0], x.shape[-1] // groups
    return draft.launch(
        "finish_norm_sums",
        images * groups,
        {"images": images, "blocks": partials.shape[2], "rows": x.size // images // x.shape[-1]},
        headers=("norm_sums.h",),
        groups=groups,
        width=width,
        team=max(1, THREADS // ceil_power_of_two(width)),
        inverse=draft.read(factors, 1, at_coords("1", "image", "column"), "inverse"),
        scale=draft.read(scale, 1, at_coords("column"), "scale"),
        partials=draft.input(partials),
        sums=draft.output(sums, sums.type),
    )
