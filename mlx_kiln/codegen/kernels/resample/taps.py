"""Resampling as a gather. With transposed tables, the same kernels give its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.emit.expressions import Expressions
from mlx_kiln.codegen.emit.index_maps import moved
from mlx_kiln.codegen.emit.snippet import Size
from mlx_kiln.codegen.step import BoundStep, Held
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.ir import DType, Node, TensorType
from mlx_kiln.ir.types import with_size
from mlx_kiln.settings import Fusions

_UNROLLED_TAPS = 12
_OWN_ROWS, _OWN_SUMS = 8, 32
"""The most that a streaming thread takes. Its sums have to stay in registers."""


@dataclass(frozen=True)
class _Axis:
    index: int
    indices: Node
    weights: Node

    @property
    def taps(self) -> int:
        return self.indices.shape[0]

    @property
    def outputs(self) -> int:
        return self.indices.shape[1]


_EXAMPLE = """graph(%x : FLOAT[2,9,7,12]) {
  %y = resample(%x,
    i32[2,3](0, 3, 7, 1, 4, 8), f32[2,3](0.75, 0.5, 0.25, 0.25, 0.5, 0.75),
    i32[2,2](0, 5, 2, 6), f32[2,2](1.25, 0.5, -0.25, 0.5)) {axes=[1, 2]}
  return %y as "y"
}"""


@variant
class FusedResample(Variant):
    name, ops, summary = "fused", ("resample",), "every axis in one launch"
    fuses = Fusions.GATHER | Fusions.EPILOGUE
    examples = (Example("resampling, fused", _EXAMPLE),)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        taps = math.prod(indices.shape[0] for indices in node.inputs[1::2])
        return [
            Bound(max(node.size, node.inputs[0].size), "elements", "<=", "resize.fused_elements"),
            Bound(taps, "taps a result", "<=", "resize.fused_taps"),
        ]

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(_Kernels(step).one_kernel())


@variant
class SeparableResample(FusedResample):
    name, summary = "separable", "a launch for each axis"
    examples = (Example("resampling, separable", _EXAMPLE),)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        """Return the one launch's bounds, reversed: it takes over where either of those fails."""
        beyond = [bound._replace(relation=">") for bound in super().bounds(node, device)]
        return [bound for bound in beyond if bound.holds(device.settings)] or beyond

    def calls(self, step: BoundStep) -> list[Node]:
        return step.results(_Kernels(step).separable())


class _Kernels:
    def __init__(self, step: BoundStep) -> None:
        self._step, self._body, self._node = step, step.body, (node := step.anchor)
        self._stored: dict[Node, Node] = {}
        self._x, *tables = node.inputs
        self._axes = list(map(_Axis, node.attrs["axes"], tables[::2], tables[1::2]))

    def one_kernel(self) -> Held:
        axes = sorted(self._axes, key=lambda axis: axis.index)
        return self._gather(self._x, axes, self._node, self._body.outputs, streaming=False)

    def separable(self) -> Held:
        x = self._x

        def growth(axis: _Axis) -> float:
            """Rank an axis. The last takes no vectors, so it goes when the tensor is least."""
            return 1 if axis.index == x.rank - 1 else axis.outputs / x.shape[axis.index]

        *early, last = sorted(self._axes, key=growth)
        for axis in early:
            type_ = TensorType(DType.f32, with_size(x.shape, axis.index, axis.outputs))
            y = Node("resample", (x, axis.indices, axis.weights), {"axes": (axis.index,)}, (type_,))
            self._stored[y] = self._gather(x, [axis], y, [y], streaming=True)[y]
            x = y
        return self._gather(x, [last], self._node, self._body.outputs, streaming=True)

    def _gather(
        self, x: Node, axes: list[_Axis], y: Node, outputs: Sequence[Node], *, streaming: bool
    ) -> Held:
        """Launch one gather. A `streaming` thread takes several rows, which share their reads."""
        draft = Draft(self._step, self._stored)
        across = any(axis.index == y.rank - 1 for axis in axes)
        lanes = 1 if across else draft.lanes((x, y, *outputs))
        own_rows = min(_OWN_ROWS, _OWN_SUMS // lanes) if streaming else 1
        unrolled = streaming and axes[0].taps <= _UNROLLED_TAPS
        epilogue = draft.epilogue(y, outputs, lanes)
        return draft.launch_by_rows(
            "resample",
            y,
            own_rows,
            lanes,
            unrolled=unrolled,
            taps=[axis.taps if unrolled else Size(axis.taps, f"taps{axis.index}") for axis in axes],
            terms=[
                _term(draft, x, y, axes[: depth + 1], lanes, axis is axes[-1])
                for depth, axis in enumerate(axes)
            ],
            epilogue=epilogue,
        )


def _term(draft: Draft, x: Node, y: Node, axes: list[_Axis], lanes: int, innermost: bool) -> str:
    """Declare the weight of the last axis' current tap, and if `innermost` also its element."""

    def write(work: Expressions) -> None:
        at = work.code.at_row(y.shape, "row", "column", lanes)

        def looked_up(table: Node, depth: int) -> str:
            if table.scalar is not None:
                return work.value(table, at)
            axis = axes[depth]
            stride = work.code.extent(y.shape, axis.index, axis.outputs)
            return f"{work.buffer(table)}[tap{depth} * {stride} + {at.coords[axis.index]}]"

        work.code.line(f"const float weight = {looked_up(axes[-1].weights, len(axes) - 1)};")
        if innermost:
            read = {axis.index: f"int({looked_up(axis.indices, d)})" for d, axis in enumerate(axes)}
            work.define("x", x, moved(work.code, x, at, read))

    gathered = [*(axis.indices for axis in axes), x] * innermost
    return draft.fragment(write, [axes[-1].weights, *gathered])
