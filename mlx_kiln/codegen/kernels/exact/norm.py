"""A float16 group norm whose moments are merged in the order of PyTorch's CPU kernel.

PyTorch reads a group as chunks of 16 vectors, and carries their moments up like a binary counter.
That is a tree over aligned runs of chunks, whose leftover branches are merged smallest first. So
each kernel here leaves, for each lane, the moments of the whole runs, and then of the leftovers.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.snippet import in_row
from mlx_kiln.codegen.kernels.exact.base import BLOCK_EXAMPLES, ExactVariant, in_both_orders
from mlx_kiln.codegen.kernels.norm.kernels import affine_of
from mlx_kiln.codegen.kernels.norm.variants import GROUP_NORM_EXAMPLE
from mlx_kiln.codegen.step import BoundStep, Held
from mlx_kiln.codegen.variant import variant
from mlx_kiln.ir import DType, Node, TensorType
from mlx_kiln.ir.types import ceil_div
from mlx_kiln.settings import Fusions

_CPU_LANES = {"torch-x86_64": 8, "torch-arm64": 4}
_CHUNK = 16
_CASCADE_LEVELS = 4
_VECTOR_ROWS = 4


def _positions(norm: Node) -> int:
    return norm.size // norm.shape[0] // norm.shape[-1]


@variant
class ScalarOrderedNorm(ExactVariant):
    name, ops, summary = "torch_scalar", ("group_norm",), "PyTorch's order, an element a thread"
    fuses = ExactVariant.fuses | Fusions.PROLOGUE
    examples = in_both_orders(
        "small group norm", GROUP_NORM_EXAMPLE, "7c9e31c35d4f", "40cda1397e92"
    )

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        below = Bound(_positions(node), "positions", "<", "group_norm.vector_positions")
        return [] if _positions(node) % _VECTOR_ROWS else [below]

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(ExactNormKernels(step).launches(vectorised=False))


@variant
class VectorOrderedNorm(ScalarOrderedNorm):
    name, summary = "torch_vector", "PyTorch's order, a vector a thread"
    examples = BLOCK_EXAMPLES

    def declines(self, node: Node, device: Device) -> str | None:
        odd = "the positions are not in fours"
        return super().declines(node, device) or (odd if _positions(node) % _VECTOR_ROWS else None)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [Bound(_positions(node), "positions", ">=", "group_norm.vector_positions")]

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(ExactNormKernels(step).launches(vectorised=True))


class ExactNormKernels:
    """The launches of one bit-exact group norm."""

    def __init__(self, step: BoundStep) -> None:
        norm, settings = step.anchor, step.device.settings
        self._step, self._body, self._norm, self._settings = step, step.body, norm, settings
        self._groups = norm.attrs["groups"]
        self._segments = norm.shape[0] * self._groups
        self._positions = _positions(norm)
        self._cpu_lanes = _CPU_LANES[settings.numerics]

    def launches(self, *, vectorised: bool) -> Held:
        vectors = self._norm.size // self._segments // (2 * self._cpu_lanes)
        span = 2
        runs = ceil_div(vectors, _CHUNK) // span
        moments = self._partials(runs)
        while runs:
            moments = self._cascade(moments, runs, span)
            runs, span = runs >> _CASCADE_LEVELS, span << _CASCADE_LEVELS
        return self._apply(self._finish(moments), vectorised)

    def _partials(self, pairs: int) -> Node:
        draft = self._draft()
        return self._moments(draft, "exact_partials", pairs, {}, element=self._element(draft))

    def _cascade(self, moments: Node, runs: int, span: int) -> Node:
        draft = self._draft()
        return self._moments(
            draft,
            "exact_cascade",
            runs >> _CASCADE_LEVELS,
            {"runs": runs, "span": span},
            levels=_CASCADE_LEVELS,
            below=draft.input(moments),
        )

    def _moments(
        self, draft: Draft, template: str, runs: int, sizes: dict[str, int], **context: Any
    ) -> Node:
        type_ = TensorType(DType.f32, (runs + 1, self._cpu_lanes, self._segments, 2))
        moments = draft.output("moments", type_)
        held = self._launch(draft, template, type_.size // 2, sizes, moments=moments, **context)
        return held["moments"]

    def _finish(self, moments: Node) -> Node:
        draft = self._draft()
        # PyTorch holds eps in a double, of which ONNX kept the nearest float.
        eps = np.float32(self._norm.attrs["eps"])
        return self._launch(
            draft,
            "exact_finish",
            self._segments,
            {},
            eps=(float(eps), float(str(eps)) - float(eps)),
            element=self._element(draft),
            moments=draft.input(moments),
            statistics=draft.output("statistics", TensorType(DType.f32, (self._segments, 2))),
        )["statistics"]

    def _apply(self, statistics: Node, vectorised: bool) -> Held:
        draft, x = self._draft(), self._norm.inputs[0]
        lanes = draft.lanes((*self._norm.inputs, *self._body.outputs)) if vectorised else 1
        rows = _VECTOR_ROWS if vectorised else 1
        affine, operand = affine_of(draft, self._norm, lanes), draft.read(x, lanes)
        epilogue = draft.epilogue(self._norm, self._body.outputs, lanes)
        return self._launch(
            draft,
            "exact_apply",
            x.size // lanes // rows,
            {},
            lanes=lanes,
            rows=rows,
            contracted=self._settings.numerics == "torch-x86_64",
            statistics=draft.input(statistics),
            affine=affine,
            operand=operand,
            epilogue=epilogue,
        )

    def _draft(self) -> Draft:
        return Draft(self._step)

    def _launch(
        self, draft: Draft, template: str, items: int, sizes: dict[str, int], **context: Any
    ) -> Held:
        return draft.launch_each(
            template,
            items,
            {"segments": self._segments, "positions": self._positions, **sizes},
            headers=("exact_moments.h",),
            groups=self._groups,
            width=self._norm.shape[-1] // self._groups,
            cpu_lanes=self._cpu_lanes,
            chunk=_CHUNK,
            **context,
        )

    def _element(self, draft: Draft) -> str:
        """Declare statements that define `x` as value `index` of a group, channels first."""
        x = self._norm.inputs[0]
        width = x.shape[-1] // self._groups
        row = f"kiln_index(segment / {self._groups}) * positions + index % positions"
        column = f"segment % {self._groups} * {width} + int(index / positions)"
        return draft.read(x, 1, in_row(row, column))
