"""A reduction that keeps the last axis, such as a mean over each image's positions.

It sees its operand as [images, rows, channels], and reduces the rows.
"""

from __future__ import annotations

import math

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.snippet import Size, in_row
from mlx_kiln.codegen.kernels.norm.kernels import Coverage
from mlx_kiln.codegen.step import PARTIALS, BoundStep, Held
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.ir import DType, Node, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.fusion import anchor_of
from mlx_kiln.ir.types import ceil_div, ceil_power_of_two
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[2,37,35,24], %small : FLOAT[3,5,20]) {
  %gated = silu(%x)
  %mean = reduce(%gated) {how="mean", axes=[1, 2]}
  %y = tanh(%mean)
  %top = reduce(%small) {how="max", axes=[1]}
  return %y as "y", %gated as "gated", %top as "top"
}"""
_SQUEEZE = """graph(%x : FLOAT[2,13,11,24], %each : FLOAT[24,3,3,1]) {
  %sums = conv(%x, %each)
    {strides=[1, 1], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=24, dtype=FLOAT}
  %gated = silu(%sums)
  %y = reduce(%gated) {how="mean", axes=[1, 2]}
  return %y as "y"
}"""
_LEAST_ACROSS = 8
"""Threads side by side. With a vector each, they read 128 bytes in a row."""
_LEAST_STEPS, _FEW_STEPS, _MOST_STEPS = 4, 32, 256
"""Rows to a thread: enough loads to be in flight, too few for a second launch to pay, and the most
whose rounding errors may add up."""


class Reduction(Variant):
    """What generated reductions have in common."""

    def declines(self, node: Node, device: Device) -> str | None:
        if device.settings.is_exact:
            return "the bit-exact mode keeps MLX's order of sums"
        return super().declines(node, device) if node.dtype.is_float else "it takes floats"


@variant
class Columns(Reduction):
    name, ops, summary = "columns", ("reduce",), "threads step down the rows, and then merge"
    fuses = Fusions.GATHER | Fusions.PROLOGUE | Fusions.EPILOGUE
    examples = (Example("reductions, with prologue and epilogue", _EXAMPLE),)

    def declines(self, node: Node, device: Device) -> str | None:
        reduced = _reduced_axes(node)
        if not reduced or reduced[-1] == node.rank - 1:
            return "it keeps the last axis"
        if math.prod(node.shape[reduced[0] : reduced[-1]]) > 1:
            return "the axes that it reduces are not neighbours"
        rows = node.inputs[0].size // max(1, node.size)
        if max(rows, node.size) >= 2**31:
            return "it counts rows in 32 bits"
        return super().declines(node, device)

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(_Launches(step).launches())


@variant
class GivenSums(Columns):
    name, name_alone = "given_sums", "columns"
    summary = "the convolution before it sums each block"
    takes_moments = True
    examples = (Example("mean, given its partial sums", _SQUEEZE),)

    def wants(self, step: Node) -> tuple[Fusions, int] | None:
        reduce = anchor_of(step)
        x, outputs = reduce.inputs[0], step.attrs["body"].outputs
        is_by_image = reduce.shape == (x.shape[0], *(1,) * (x.rank - 2), x.shape[-1])
        only_sums = reduce.attrs["how"] in ("sum", "mean") and not _early(outputs, reduce)
        return (Fusions.SUMS, 1) if is_by_image and only_sums else None


def _reduced_axes(reduce: Node) -> list[int]:
    return [axis for axis, n in enumerate(reduce.inputs[0].shape) if n != reduce.shape[axis]]


def _early(outputs: tuple[Node, ...], reduce: Node) -> list[Node]:
    """Return the prologue's results, which are told from the epilogue's by their size."""
    return [output for output in outputs if output.size != reduce.size]


def partial_totals(draft: Draft, shape: tuple[int, int, int], lanes: int) -> str:
    """Store `y` at `row` and `column` of the totals, which are [images, blocks, channels]."""
    pitch = draft.width(shape[-1], "channels")
    to = f"{draft.output(PARTIALS, TensorType(DType.f32, shape))} + (row * {pitch} + column)"
    line = f"kiln_put({to}, y);" if lanes > 1 else f"*({to}) = y[0];"
    return draft.fragment(lambda work: work.code.line(line))


class _Launches:
    """One launch, or one for blocks of rows and one for their totals."""

    def __init__(self, step: BoundStep) -> None:
        self._step, self._reduce = step, step.anchor
        self._x = x = self._reduce.inputs[0]
        self._images = math.prod(x.shape[: _reduced_axes(self._reduce)[0]])
        self._channels = self._reduce.size // self._images
        self._early = _early(step.body.outputs, self._reduce)
        self._late = [output for output in step.body.outputs if output not in self._early]

    def launches(self) -> Held:
        given = self._step.partials
        held: Held = {PARTIALS: given} if given else self._launch(self._x)
        if partials := held.pop(PARTIALS, None):
            held |= self._launch(input_node("partials", partials.type), partials)
        return held

    def _launch(self, x: Node, partials: Node | None = None) -> Held:
        draft = Draft(self._step, {x: partials} if partials else {}, shares_widths=True)
        early, images, channels = [] if partials else self._early, self._images, self._channels
        lanes = draft.lanes((x, self._reduce, *early, *self._late))
        rows, columns = x.size // images // channels, channels // lanes
        down = min(THREADS // _LEAST_ACROSS, ceil_power_of_two(ceil_div(rows, _LEAST_STEPS)))
        cover, steps = Coverage(lanes, THREADS // down, down), ceil_div(rows, down)
        if not partials:
            steps = self._steps(steps, ceil_div(images * columns, cover.across))
        blocks = ceil_div(rows, steps * down)

        rows_in, totals = in_row(shape=(images * rows, channels)), in_row(shape=(images, channels))
        is_mean = self._reduce.attrs["how"] == "mean" and blocks == 1
        return draft.launch(
            "reduce",
            ceil_div(images * blocks * columns, cover.across),
            {"images": images, "rows": rows, "blocks": blocks, "steps": steps},
            headers=("totals.h",),
            how=self._reduce.attrs["how"],
            cover=cover,
            columns=draft.width(columns, "columns"),
            count=Size(self._x.size // self._reduce.size, "count") if is_mean else None,
            prologue=draft.read(x, lanes, rows_in, stores=early),
            epilogue=draft.epilogue(self._reduce, self._late, lanes, totals)
            if blocks == 1
            else partial_totals(draft, (images, blocks, channels), lanes),
        )

    def _steps(self, steps: int, threadgroups: int) -> int:
        """Return a thread's rows: all `steps`, unless blocks are needed to fill the device."""
        enough = max(1, self._step.device.threshold("group_norm.blocks") // 4)
        return min(steps, _MOST_STEPS, max(_FEW_STEPS, steps * threadgroups // enough))
