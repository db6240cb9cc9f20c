"""Kernels that take a statistic of each segment of a tensor, and then apply it.

A segment is a group of one image for `group_norm`, and a row for the other norms and softmax.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.snippet import Size, in_row
from mlx_kiln.codegen.step import PARTIALS, BoundStep, Held
from mlx_kiln.ir import DType, Node, TensorType, traits
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.types import ceil_div, ceil_power_of_two

_VECTORS_A_THREAD = 4
_SIMD, _MOST_KEPT = 32, 6
"""A thread takes up to this many if its team then fits in a simdgroup, and needs no barrier."""
_LOADS_IN_FLIGHT, _FLOATS_IN_FLIGHT = 8, 32
"""A few teams in long loops have nothing else to hide the memory's latency."""
_MAX_STEPS = 64
"""Rows that one thread folds into its running mean. More would let rounding errors add up."""


def partials_type(images: int, units: int, blocks: int) -> TensorType:
    return TensorType(DType.f32, (images, units, blocks, 3))


@dataclass(frozen=True)
class Coverage:
    """How a threadgroup covers rows: each thread keeps one vector of columns, and steps down."""

    lanes: int
    across: int
    down: int

    def as_widths(self, draft: Draft) -> dict[str, Size | int]:
        """Return it for a template whose text may serve any number of channels."""
        across, down = draft.width(self.across, "across"), draft.width(self.down, "down")
        return {"lanes": self.lanes, "across": across, "down": down}

    def unit(self, group_channels: int) -> int:
        """Return the most neighbouring channels that always share both a thread and a group."""
        return math.gcd(self.lanes, group_channels)


def covering(channels: int, lanes: int) -> tuple[Coverage, int]:
    """Return how a threadgroup covers rows of so many channels, and how many share a row."""
    columns = channels // lanes
    tiles = ceil_div(columns, THREADS)
    across = ceil_div(columns, tiles)
    return Coverage(lanes, across, THREADS // across), tiles


def affine_of(draft: Draft, norm: Node, lanes: int) -> str:
    """Declare statements that define `gain` and `shift` at `column`, if the norm has them."""
    vectors = zip(("gain", "shift"), norm.inputs[1:], strict=False)
    return "\n".join(draft.read(vector, lanes, in_row("0"), name) for name, vector in vectors)


class NormKernels:
    """The launches of a step whose anchor is a norm, its statistics alone, or a softmax."""

    def __init__(self, step: BoundStep) -> None:
        body, norm = step.body, step.anchor
        self._step, self._body, self._norm, self._device = step, body, norm, step.device
        self._stored: dict[Node, Node] = {}
        self._eps = norm.attrs["eps"] if "eps" in traits(norm).attributes else None
        self._x = norm.inputs[0]
        self._channels = self._x.shape[-1]
        self._groups = norm.attrs["groups"] if "groups" in traits(norm).attributes else 1
        self._width = self._channels // self._groups
        rows = self._x.size // self._channels
        self._images = self._x.shape[0] if "groups" in norm.attrs else rows
        self._rows = rows // self._images
        self._late = [out for out in body.outputs if norm in ancestors([out])]
        self._early = [out for out in body.outputs if out not in self._late]

    def one_kernel(self) -> Held:
        draft = self._draft()
        lanes = draft.lanes((*self._norm.inputs, *self._body.outputs))
        bundle = 1 if lanes % self._width else lanes // self._width
        width, groups = self._width * bundle, self._groups // bundle
        lanes = math.gcd(lanes, width)
        vectors = self._rows * width // lanes
        team = min(THREADS, ceil_power_of_two(ceil_div(vectors, _VECTORS_A_THREAD)))
        team = min(team, _SIMD) if vectors <= _SIMD * _MOST_KEPT else team
        segments, own = self._images * groups, ceil_div(vectors, team)
        # A group's size is an argument of the launch, and so cannot size an array.
        keeps = "groups" not in self._norm.attrs and own <= _MOST_KEPT
        return draft.launch(
            "normalise",
            ceil_div(segments, THREADS // team),
            {"images": self._images, "rows": self._rows},
            headers=("softmax.h" if self._norm.op == "softmax" else "moments.h",),
            op=self._norm.op,
            eps=self._eps,
            groups=groups,
            width=width if "groups" in self._norm.attrs else draft.width(width, "width"),
            bundle=bundle,
            lanes=lanes,
            in_flight=min(_LOADS_IN_FLIGHT, _FLOATS_IN_FLIGHT // lanes),
            team=team,
            kept=keeps and own,
            prologue=draft.read(self._x, lanes, stores=self._early),
            operand=draft.read(self._x, lanes),
            affine=affine_of(draft, self._norm, lanes),
            epilogue=draft.epilogue(self._norm, self._late, lanes),
        )

    def two_passes(self, partials: Node | None) -> Held:
        """Launch both passes, or only the second if the operand came with its `partials`."""
        results: Held = {}
        if partials is None:
            results = self._gather_partials()
            partials = results.pop(PARTIALS)
            self._stored |= {output: results[output] for output in self._early}
        else:
            self._late = list(self._body.outputs)
        if self._norm.op != "group_norm":
            return results | {self._norm: self._finish(partials)}
        return results | self._apply(self._finish(partials))

    def _gather_partials(self) -> Held:
        draft = self._draft()
        cover, tiles = covering(self._channels, draft.lanes((self._x, *self._early)))
        wanted = ceil_div(max(1, self._device.threshold("group_norm.blocks")), self._images * tiles)
        steps = min(_MAX_STEPS, max(_VECTORS_A_THREAD, ceil_div(self._rows, wanted * cover.down)))
        blocks = ceil_div(self._rows, steps * cover.down)
        unit = cover.unit(self._width)
        return draft.launch(
            "partial_moments",
            self._images * blocks * tiles,
            {"rows": self._rows, "blocks": blocks, "steps": steps},
            headers=("moments.h",),
            channels=draft.width(self._channels, "channels"),
            cover=cover.as_widths(draft),
            tiles=draft.width(tiles, "tiles"),
            unit=unit,
            prologue=draft.read(self._x, cover.lanes, stores=self._early),
            partials=draft.output(
                PARTIALS, partials_type(self._images, self._channels // unit, blocks)
            ),
        )

    def _finish(self, partials: Node) -> Node:
        draft = self._draft()
        segments = self._images * self._groups
        is_norm = self._norm.op == "group_norm"
        statistics = TensorType(DType.f32, (segments, 2)) if is_norm else self._norm.type
        return draft.launch(
            "finish_moments",
            segments,
            {"count": partials.size // 3 // segments, "segments": segments},
            headers=("moments.h",),
            op=self._norm.op,
            groups=self._groups,
            width=draft.width(self._width, "width"),
            affine=self._norm.op == "norm_factors" and affine_of(draft, self._norm, 1),
            eps=self._eps,
            partials=draft.input(partials),
            statistics=draft.output("statistics", statistics),
        )["statistics"]

    def _apply(self, statistics: Node) -> Held:
        draft = self._draft()
        cover, tiles = covering(self._channels, draft.lanes((*self._norm.inputs, *self._late)))
        steps = min(_MAX_STEPS, max(1, self._device.threshold("group_norm.apply_steps")))
        blocks = ceil_div(self._rows, steps * cover.down)
        return draft.launch(
            "apply_moments",
            self._images * blocks * tiles,
            {"rows": self._rows, "blocks": blocks},
            channels=draft.width(self._channels, "channels"),
            groups=self._groups,
            cover=cover.as_widths(draft),
            tiles=draft.width(tiles, "tiles"),
            steps=steps,
            statistics=draft.input(statistics),
            operand=draft.read(self._x, cover.lanes),
            affine=affine_of(draft, self._norm, cover.lanes),
            epilogue=draft.epilogue(self._norm, self._late, cover.lanes),
        )

    def _draft(self) -> Draft:
        return Draft(self._step, self._stored, shares_widths=True)
