"""Computes a vector whose lanes an index map permutes, by naming each lane's source on its own.

Swapping neighbours, as a rotary embedding does, is then free: the vector is loaded whole, and its
lanes change places in registers. A lane that comes from further away is loaded by itself.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from mlx_kiln.codegen.emit.index_maps import keeps_lanes
from mlx_kiln.codegen.emit.snippet import Position
from mlx_kiln.ir import Kind, Node, kind_of

if TYPE_CHECKING:
    from mlx_kiln.codegen.emit.expressions import Expressions

_LONGEST_RUN = 32


class Runs:
    """The runs of neighbouring elements behind one vector.

    The vector at `at` is one of many that its tensor divides into. A tensor of any size divides
    into as many runs, and this gives the same one of those.
    """

    def __init__(self, work: Expressions, at: Position) -> None:
        self._work, self._runs = work, math.prod(at.shape) // at.lanes
        self._at = work.first_runs.get((at.offset, at.lanes, self._runs), at)

    def of(self, node: Node) -> list[str]:
        """Return an expression for each element of a node's run."""
        work, count = self._work, node.size // self._runs
        if node.scalar is not None:
            return [work.value(node, self._at)] * count
        is_vector = count & (count - 1) == 0
        is_computed = not work.is_known(node)
        if is_vector and (node.shape or (1,))[-1] % count == 0:
            if not is_computed or keeps_lanes(node, count):
                at = work.code.reshaped(self._position(node.size), node.shape)
                return _lanes_of(work.value(node, at), count)
        elif is_vector and work.is_stored(node):
            return _lanes_of(work.load(node, self._position(node.size)), count)
        if is_computed and (found := self._from_operands(node, count)):
            return found
        start = self._position(node.size).offset
        each = (self._flat(node.size, f"{start} + {index}", 1) for index in range(count))
        return [work.value(node, work.code.reshaped(at, node.shape)) for at in each]

    def _from_operands(self, node: Node, count: int) -> list[str] | None:
        """Return a run from its operands' runs, if each of its elements comes from those."""
        if node.op == "reshape":
            return self.of(node.inputs[0])
        if kind_of(node) is Kind.ELEMENTWISE:
            operands = [self._broadcast(x, node, count) for x in node.inputs]
            if not all(operands):
                return None
            return [self._work.scalar(node, lanes) for lanes in zip(*operands, strict=True)]
        if node.op == "slice" and node.attrs["axis"] == node.rank - 1:
            (x,), step = node.inputs, node.attrs["step"]
            if x.shape[-1] == step * node.shape[-1] and step * count <= _LONGEST_RUN:
                return self.of(x)[node.attrs["start"] :: step]
        if node.op not in ("slice", "concat") or count % math.prod(
            node.shape[node.attrs["axis"] :]
        ):
            return None
        if any(x.size // self._runs > _LONGEST_RUN for x in node.inputs):
            return None
        axis = node.attrs["axis"]
        parts = [np.array(self.of(x)).reshape(-1, *x.shape[axis:]) for x in node.inputs]
        if node.op == "slice":
            rows = node.attrs["start"] + node.attrs["step"] * np.arange(node.shape[axis])
            parts = [parts[0][:, rows]]
        return list(map(str, np.concatenate(parts, 1).flat))

    def _broadcast(self, x: Node, node: Node, count: int) -> list[str]:
        """Return an operand's element for each of a node's run; none if they are no run of its."""
        if x.size == node.size:
            return self.of(x)
        code, shape = self._work.code, (1,) * (node.rank - x.rank) + x.shape
        # The run is `rows` indices of one axis, and all of each axis after that.
        axis = next(axis for axis in range(node.rank) if math.prod(node.shape[axis + 1 :]) <= count)
        rows, rest = divmod(count, math.prod(node.shape[axis + 1 :]))
        if rest or node.shape[axis] % rows:
            return []
        own = (min(rows, shape[axis]), *shape[axis + 1 :])
        first = code.reshaped(
            self._flat(node.size, self._position(node.size).offset, 1), node.shape
        )
        at = self._flat(x.size, code.broadcast_from(first, x.shape).offset, math.prod(own))
        lanes = np.array(Runs(self._work, at).of(x)).reshape(own)
        return list(map(str, np.broadcast_to(lanes, (rows, *node.shape[axis + 1 :])).flat))

    def _position(self, size: int) -> Position:
        """Return where the run lies in a tensor of this many elements."""
        at, count = self._at, size // self._runs
        if count == at.lanes:
            return at
        found = self._flat(size, f"({at.offset}) / {at.lanes} * {count}", count)
        self._work.first_runs[found.offset, count, self._runs] = at
        return found

    def _flat(self, size: int, offset: str, lanes: int) -> Position:
        return Position((size,), (self._work.code.let("kiln_index", offset),), "0", lanes, "0")


def _lanes_of(vector: str, count: int) -> list[str]:
    return [vector.replace("[e]", f"[{index}]") for index in range(count)]
