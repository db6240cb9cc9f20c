"""A recurrent layer: one product for the inputs of every step, and then one scan over time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mlx_kiln.frontends.building.basics import chunks, concat, flip, part, plus, select, stack
from mlx_kiln.ir import Builder, Node


class Layer(NamedTuple):
    """Each weight has a first axis for the directions, and its gates in ONNX's order."""

    weight: Node
    recurrence: Node
    bias: Node | None
    """The inputs' bias, and then the hidden state's."""
    peepholes: Node | None = None
    resets_last: bool = False
    """Whether a GRU's reset gate multiplies the hidden state's product, and not the state."""


def recur(
    b: Builder,
    x: Node,
    layer: Layer,
    initial: Sequence[Node | None],
    running: Node | None,
    **attributes: Any,
) -> list[Node]:
    """From [steps, batch, features] to [steps, directions, batch, size], and the final states.

    An initial state of None is zeros. `running` and the attributes are those of the op `recur`.
    """
    (steps, batch, features), (ways, width, size) = x.shape, layer.recurrence.shape
    outer = vectors = None
    if layer.bias:
        outer, vectors = _biases(b, layer.bias, size, resets_last=layer.resets_last)
    if layer.resets_last and vectors is None:
        vectors = b.full((ways, size), 0, x.dtype)
    vectors = vectors or layer.peepholes
    matrix = b.transpose(b.reshape(layer.weight, (ways * width, features)), (1, 0))
    optional = (vectors and b.reshape(vectors, (ways, vectors.shape[1] // size, size)), running)
    states = b.emit(
        "recur",
        plus(b, b.emit("matmul", x, matrix), outer),
        b.transpose(layer.recurrence, (0, 2, 1)),
        stack(b, [state or b.full((ways, batch, size), 0, x.dtype) for state in initial], 0),
        *filter(None, optional),
        **attributes,
    )
    passes = chunks(b, part(b, states, 0, 0, steps), 1, [1] * ways)
    pairs = zip(passes, attributes["backwards"], strict=True)
    y = concat(b, [flip(b, each, 0) if backward else each for each, backward in pairs], 1)
    finals = (select(b, states, 0, steps + index) for index in range(len(initial)))
    return [b.cast(z, x.dtype) for z in (y, *finals)]


def _biases(b: Builder, bias: Node, size: int, *, resets_last: bool) -> tuple[Node, Node | None]:
    """What is added to the inputs' product, and the part that a GRU's reset gate multiplies."""
    width = bias.shape[1] // 2
    outer, inner = chunks(b, bias, 1, [width, width])
    late = None
    if resets_last:
        early, late = chunks(b, inner, 1, [width - size, size])
        inner = b.pad(early, (0, 0), (0, size))
    return b.reshape(b.emit("add", outer, inner), (outer.size,)), late
