"""Resampling as a gather. With transposed tables, the same kernels give its gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlx_kiln.codegen.index_maps import moved
from mlx_kiln.codegen.snippet import Snippet, size
from mlx_kiln.codegen.writer import KernelWriter
from mlx_kiln.ir import DType, Graph, Node, Settings, TensorType
from mlx_kiln.ir.ops.movement import with_size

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


class ResampleLowering:
    def __init__(self, body: Graph, node: Node, stored: Mapping[Node, Node], settings: Settings):
        self._body, self._node, self._settings = body, node, settings
        self._stored = dict(stored)
        self._x, *tables = node.inputs
        self._axes = list(map(_Axis, node.attrs["axes"], tables[::2], tables[1::2]))

    def one_kernel(self) -> dict[Node | str, Node]:
        axes = sorted(self._axes, key=lambda axis: axis.index)
        return self._gather(self._x, axes, self._node, self._body.outputs, streaming=False)

    def separable(self) -> dict[Node | str, Node]:
        x = self._x

        def growth(axis: _Axis) -> float:
            """The last axis takes no vectors, so its turn comes when the tensor is smallest."""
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
    ) -> dict[Node | str, Node]:
        """A `streaming` thread takes several rows, which share their tables or their reads."""
        writer = KernelWriter(self._body, self._stored, self._settings)
        across = any(axis.index == y.rank - 1 for axis in axes)
        lanes = 1 if across else writer.lanes((x, y, *outputs))
        own_rows = min(_OWN_ROWS, _OWN_SUMS // lanes) if streaming else 1
        unrolled = streaming and axes[0].taps <= _UNROLLED_TAPS
        epilogue = writer.epilogue(y, outputs, lanes)
        return writer.launch_by_rows(
            "resample",
            y,
            own_rows,
            lanes,
            unrolled=unrolled,
            taps=[axis.taps if unrolled else size(axis.taps) for axis in axes],
            terms=[
                _term(writer, x, y, axes[: depth + 1], lanes, axis is axes[-1])
                for depth, axis in enumerate(axes)
            ],
            epilogue=epilogue,
        )


def _term(
    writer: KernelWriter, x: Node, y: Node, axes: list[_Axis], lanes: int, innermost: bool
) -> Snippet:
    """The weight of the last of these axes' current tap; for the `innermost`, also its element."""
    work = writer.expressions()
    at = work.code.at_row(y.shape, "row", "column", lanes)

    def looked_up(table: Node, depth: int) -> str:
        if table.scalar is not None:
            return work.value(table, at)
        axis = axes[depth]
        stride = at.extent(axis.index, axis.outputs)
        return f"{work.buffer(table)}[tap{depth} * {stride} + {at.coords[axis.index]}]"

    work.code.line(f"const float weight = {looked_up(axes[-1].weights, len(axes) - 1)};")
    if innermost:
        read = {axis.index: f"int({looked_up(axis.indices, d)})" for d, axis in enumerate(axes)}
        work.define("x", x, moved(work.code, x, at, read))
    return work.code
