"""RNN, GRU and LSTM, unrolled over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from mlx_kiln.frontends.onnx.ops import elementwise
from mlx_kiln.frontends.onnx.ops.common import (
    apply,
    chunks,
    clamp,
    flip,
    plus,
    scaled,
    select,
    stack,
    unsqueeze,
    where,
)
from mlx_kiln.frontends.onnx.ops.control import MAX_ITERATIONS
from mlx_kiln.frontends.onnx.ops.indexing import reverse_sequence
from mlx_kiln.frontends.onnx.registry import Floats, converter
from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.types import require

Activation = Literal[
    "Relu",
    "Tanh",
    "Sigmoid",
    "Affine",
    "LeakyRelu",
    "ThresholdedRelu",
    "ScaledTanh",
    "HardSigmoid",
    "Elu",
    "Softsign",
    "Softplus",
]


def _affine(b: Builder, x: Node, *, alpha: float = 1.0, beta: float = 0.0) -> Node:
    return apply(b, "add", scaled(b, x, alpha), beta)


def _scaled_tanh(b: Builder, x: Node, *, alpha: float = 1.0, beta: float = 1.0) -> Node:
    return scaled(b, b.emit("tanh", scaled(b, x, beta)), alpha)


_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[str, ...]]] = {
    "Relu": (elementwise.relu, ()),
    "Tanh": (partial(elementwise.unary, op="tanh"), ()),
    "Sigmoid": (partial(elementwise.unary, op="sigmoid"), ()),
    "Softplus": (partial(elementwise.unary, op="softplus"), ()),
    "Softsign": (elementwise.softsign, ()),
    "LeakyRelu": (elementwise.leaky_relu, ("alpha",)),
    "ThresholdedRelu": (elementwise.thresholded_relu, ("alpha",)),
    "Elu": (elementwise.elu, ("alpha",)),
    "HardSigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "Affine": (_affine, ("alpha", "beta")),
    "ScaledTanh": (_scaled_tanh, ("alpha", "beta")),
}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Each step takes its projected input and the state."""

    b: Builder
    weight: Node
    """The recurrent one, as [hidden, gates * hidden]."""
    bias: Node | None
    peepholes: Node | None
    activations: Sequence[Callable[[Node], Node]]
    clip: float | None
    linear_before_reset: bool
    input_forget: bool

    def rnn(self, x: Node, state: list[Node]) -> list[Node]:
        return [self._gate(0, x, self._recurrent(state[0], 0, 1))]

    def gru(self, x: Node, state: list[Node]) -> list[Node]:
        b, (hidden,) = self.b, state
        size = hidden.shape[1]
        x_gates, x_new = chunks(b, x, 1, [2 * size, size])
        gates = self._gate(0, x_gates, self._recurrent(hidden, 0, 2))
        update, reset = chunks(b, gates, 1, [size, size])
        if self.linear_before_reset:
            recalled = b.emit("mul", reset, self._recurrent(hidden, 2, 1))
        else:
            recalled = self._recurrent(b.emit("mul", reset, hidden), 2, 1)
        new = b.emit("mul", apply(b, "sub", 1, update), self._gate(1, x_new, recalled))
        return [b.emit("add", new, b.emit("mul", update, hidden))]

    def lstm(self, x: Node, state: list[Node]) -> list[Node]:
        b, (hidden, cell) = self.b, state
        size = hidden.shape[1]
        i, o, f, c = chunks(b, b.emit("add", x, self._recurrent(hidden, 0, 4)), 1, [size] * 4)

        def peep(index: int, seen: Node) -> Node | None:
            return self.peepholes and b.emit(
                "mul", b.slice(self.peepholes, 0, index * size, size), seen
            )

        admit = self._gate(0, i, peep(0, cell))
        keep = apply(b, "sub", 1, admit) if self.input_forget else self._gate(0, f, peep(2, cell))
        cell = b.emit(
            "add", b.emit("mul", keep, cell), b.emit("mul", admit, self._gate(1, c, None))
        )
        return [b.emit("mul", self._gate(0, o, peep(1, cell)), self.activations[2](cell)), cell]

    def _recurrent(self, hidden: Node, first: int, gates: int) -> Node:
        b, size = self.b, hidden.shape[1]
        product = b.emit("matmul", hidden, b.slice(self.weight, 1, first * size, gates * size))
        return plus(b, product, self.bias and b.slice(self.bias, 0, first * size, gates * size))

    def _gate(self, activation: int, x: Node, other: Node | None) -> Node:
        x = plus(self.b, x, other)
        return self.activations[activation](
            x if self.clip is None else clamp(self.b, x, -self.clip, self.clip)
        )


Step = Callable[[_Cell, Node, list[Node]], list[Node]]


def _activations(
    b: Builder, names: Sequence[str], alphas: Floats, betas: Floats
) -> list[Callable[[Node], Node]]:
    """Each takes the next alpha and beta, if it has a use for them."""
    left = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Callable[[Node], Node]] = []
    for name in names:
        function, wanted = _ACTIVATIONS[name]
        keywords: dict[str, Any] = {key: left[key].pop(0) for key in wanted if left[key]}
        functions.append(partial(function, b, **keywords))
    return functions


def _unrolled(
    cell: _Cell, step: Step, inputs: Node, state: list[Node], lengths: Node | None
) -> list[Node]:
    b, outputs = cell.b, []
    for time in range(inputs.shape[0]):
        after = step(cell, select(b, inputs, 0, time), state)
        output = after[0]
        if lengths is not None:
            running = unsqueeze(b, apply(b, "less", time, lengths), 1)
            output = where(b, running, output, 0)
            after = [where(b, running, new, old) for new, old in zip(after, state, strict=True)]
        outputs.append(output)
        state = after
    return [stack(b, outputs, 0), *state]


@converter("RNN", step=_Cell.rnn, gates=1, defaults=("Tanh",))
@converter("GRU", step=_Cell.gru, gates=3, defaults=("Sigmoid", "Tanh"))
@converter("LSTM", step=_Cell.lstm, gates=4, defaults=("Sigmoid", "Tanh", "Tanh"))
def recurrent(
    b: Builder,
    x: Node,
    weight: Node,
    recurrence: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    hidden: Node | None = None,
    memory: Node | None = None,
    peepholes: Node | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: tuple[Activation, ...] = (),
    clip: float | None = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    input_forget: bool = False,
    layout: bool = False,
    linear_before_reset: bool = False,
    step: Step,
    gates: int,
    defaults: tuple[str, ...],
) -> list[Node]:
    def time_major(z: Node) -> Node:
        return b.move_axis(z, 0, 1) if layout else z

    def reversed_(z: Node) -> Node:
        return flip(b, z, 0) if lengths is None else reverse_sequence(b, z, lengths)

    x, size = time_major(x), hidden_size or recurrence.shape[-1]
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    fits = x.rank == 3 and recurrence.shape == (len(backwards), gates * size, size)
    require(fits, f"the weight {recurrence.type} does not fit a hidden size of {size}")
    require(0 < x.shape[0] <= MAX_ITERATIONS, f"it needs from 1 to {MAX_ITERATIONS:,} time steps")
    zeros = b.full((len(backwards), x.shape[1], size), 0, x.dtype)
    given = (hidden, memory) if step is _Cell.lstm else (hidden,)
    initial = [time_major(state) if state else zeros for state in given]
    names = activations or defaults * len(backwards)
    functions = _activations(b, names, activation_alpha, activation_beta)
    passes = []
    for index, backward in enumerate(backwards):
        biases = chunks(b, select(b, bias, 0, index), 0, [gates * size] * 2) if bias else None
        cell = _Cell(
            b,
            b.transpose(select(b, recurrence, 0, index), (1, 0)),
            biases[1] if biases else None,
            peepholes and select(b, peepholes, 0, index),
            functions[index * len(defaults) :],
            clip,
            linear_before_reset,
            input_forget,
        )
        matrix = b.transpose(select(b, weight, 0, index), (1, 0))
        projected = b.emit("matmul", reversed_(x) if backward else x, matrix)
        projected = plus(b, projected, biases[0] if biases else None)
        start = [select(b, state, 0, index) for state in initial]
        y, *final = _unrolled(cell, step, projected, start, lengths)
        passes.append([reversed_(y) if backward else y, *final])
    ys, *finals = zip(*passes, strict=True)
    y = stack(b, ys, 1)
    return [b.move_axis(y, 2, 0) if layout else y, *(time_major(stack(b, s, 0)) for s in finals)]
