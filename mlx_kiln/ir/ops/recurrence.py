"""The `recur` op: the part of an RNN, a GRU or an LSTM that must run one step after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import mlx.core as mx

from mlx_kiln.ir.graph import Node
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.table import op
from mlx_kiln.ir.types import DType, TensorType, require

Cell = Literal["rnn", "gru", "lstm", "coupled_lstm"]
"""A coupled LSTM forgets as much as it admits."""

GATES = {"rnn": 1, "gru": 3, "lstm": 4, "coupled_lstm": 4}
OPS_A_STEP = 16
"""About how many of MLX's ops the meaning takes for one step of one direction."""


class Activation(NamedTuple):
    """A function of a value `x`, an alpha `a` and a beta `b`, in MLX's ops and in Metal."""

    meaning: Callable[[mx.array, float, float], mx.array]
    formula: str


ACTIVATIONS = {
    "Relu": Activation(lambda x, a, b: mx.maximum(x, 0), "kiln_maximum({x}, 0.0f)"),
    "Tanh": Activation(lambda x, a, b: mx.tanh(x), "metal::precise::tanh({x})"),
    "Sigmoid": Activation(lambda x, a, b: mx.sigmoid(x), "kiln_sigmoid({x})"),
    "Softplus": Activation(lambda x, a, b: mx.logaddexp(x, 0), "kiln_softplus({x})"),
    "Softsign": Activation(
        lambda x, a, b: x / (1 + mx.abs(x)), "metal::precise::divide({x}, 1.0f + metal::fabs({x}))"
    ),
    "LeakyRelu": Activation(
        lambda x, a, b: mx.where(x < 0, a * x, x), "{x} < 0.0f ? {a} * {x} : {x}"
    ),
    "ThresholdedRelu": Activation(lambda x, a, b: mx.where(x > a, x, 0), "{x} > {a} ? {x} : 0.0f"),
    "Elu": Activation(
        lambda x, a, b: mx.where(x < 0, a * mx.expm1(mx.minimum(x, 0)), x),
        "{x} < 0.0f ? {a} * kiln_expm1({x}) : {x}",
    ),
    "HardSigmoid": Activation(
        lambda x, a, b: mx.clip(a * x + b, 0, 1),
        "kiln_minimum(kiln_maximum({a} * {x} + {b}, 0.0f), 1.0f)",
    ),
    "Affine": Activation(lambda x, a, b: a * x + b, "{a} * {x} + {b}"),
    "ScaledTanh": Activation(
        lambda x, a, b: a * mx.tanh(b * x), "{a} * metal::precise::tanh({b} * {x})"
    ),
}

_Operand = TypeVar("_Operand", Node, TensorType, mx.array)


def optional_operands(rest: Sequence[_Operand]) -> tuple[_Operand | None, _Operand | None]:
    """The `vectors` and the `running` among the operands after the third. Their ranks differ."""
    by_rank = {len(x.shape): x for x in rest}
    return by_rank.get(3), by_rank.get(2)


def _recur_type(
    x: TensorType,
    weight: TensorType,
    state: TensorType,
    *rest: TensorType,
    cell: Cell,
    backwards: tuple[bool, ...],
    activations: tuple[str, ...],
    **_: object,
) -> TensorType:
    (steps, batch, width), ways, gates = x.shape, len(backwards), GATES[cell]
    size, states = weight.shape[1], 2 if gates == 4 else 1
    fits = weight.shape == (ways, size, gates * size) and width == ways * gates * size
    require(fits, f"the weight {weight} does not fit {x}")
    require(state.shape == (states, ways, batch, size), f"the state {state} does not fit {x}")
    vectors, running = optional_operands(rest)
    fits = vectors is None or vectors.shape == (ways, 3 if gates == 4 else 1, size)
    require(fits, f"{vectors} does not fit a hidden size of {size}")
    require(running is None or running.shape == (steps, batch), f"{running} is no mask for {x}")
    require(set(activations) <= set(ACTIVATIONS), f"an activation of {activations} is unknown")
    dtype = DType.f64 if x.dtype is DType.f64 else DType.f32
    return TensorType(dtype, (steps + states, ways, batch, size))


def _recur_scratch(node: Node) -> int:
    """Each step makes a few tensors as wide as all its gates, and more as wide as one."""
    x, weight = node.inputs[:2]
    return 4 * x.type.wide_bytes + 2 * OPS_A_STEP * node.type.nbytes + 2 * weight.type.wide_bytes


@dataclass(frozen=True)
class _Direction:
    cell: Cell
    weight: mx.array
    vectors: mx.array | None
    activations: Sequence[tuple[str, float, float]]
    clip: float | None

    def step(self, x: mx.array, state: list[mx.array]) -> list[mx.array]:
        if self.cell == "rnn":
            return [self._gate(0, x + state[0] @ self.weight)]
        return self._gru(x, *state) if self.cell == "gru" else self._lstm(x, *state)

    def _gru(self, x: mx.array, hidden: mx.array) -> list[mx.array]:
        edge = 2 * hidden.shape[1]
        gates = self._gate(0, x[:, :edge] + hidden @ self.weight[:, :edge])
        update, reset = mx.split(gates, 2, axis=1)
        if self.vectors is None:
            recalled = (reset * hidden) @ self.weight[:, edge:]
        else:
            recalled = reset * (hidden @ self.weight[:, edge:] + self.vectors)
        return [(1 - update) * self._gate(1, x[:, edge:] + recalled) + update * hidden]

    def _lstm(self, x: mx.array, hidden: mx.array, memory: mx.array) -> list[mx.array]:
        def peeping(index: int, total: mx.array, seen: mx.array) -> mx.array:
            vectors = self.vectors
            return self._gate(0, total if vectors is None else total + vectors[index] * seen)

        i, o, f, c = mx.split(x + hidden @ self.weight, 4, axis=1)
        admit = peeping(0, i, memory)
        keep = 1 - admit if self.cell == "coupled_lstm" else peeping(2, f, memory)
        memory = keep * memory + admit * self._gate(1, c)
        return [peeping(1, o, memory) * self._activated(2, memory), memory]

    def _gate(self, index: int, x: mx.array) -> mx.array:
        return self._activated(index, x if self.clip is None else mx.clip(x, -self.clip, self.clip))

    def _activated(self, index: int, x: mx.array) -> mx.array:
        name, alpha, beta = self.activations[index]
        return ACTIVATIONS[name].meaning(x, alpha, beta)


def _in_runs(x: mx.array) -> Iterator[list[mx.array]]:
    """The rows, in runs. A slice for each, or one split into all, would take quadratic time."""
    length = math.isqrt(x.shape[0]) + 1
    for run in mx.split(x, list(range(length, x.shape[0], length))):
        yield [row.squeeze(0) for row in mx.split(run, run.shape[0])]


def _scanned(
    direction: _Direction, x: mx.array, state: list[mx.array], running: mx.array | None
) -> mx.array:
    runs, time = [], 0
    for run in _in_runs(x):
        outputs = []
        for row in run:
            after = direction.step(row, state)
            output = after[0]
            if running is not None:
                goes = running[time, :, None]
                output = mx.where(goes, output, 0)
                after = [mx.where(goes, *pair) for pair in zip(after, state, strict=True)]
            outputs.append(output)
            state, time = after, time + 1
        runs.append(mx.stack(outputs))
    return mx.concatenate([*runs, mx.stack(state)])


@op("recur", _recur_type, side_operands=True, scratch=_recur_scratch)
def recur(
    x: mx.array,
    weight: mx.array,
    state: mx.array,
    *rest: mx.array,
    cell: Cell,
    backwards: tuple[bool, ...],
    activations: tuple[str, ...],
    alphas: tuple[float, ...],
    betas: tuple[float, ...],
    clip: float | None,
) -> mx.array:
    """Each step's hidden state, in the order in which the steps run, and then the final state.

    `x` is [steps, batch, directions * gates * hidden]: the inputs' product, with the biases.
    `weight` is [directions, hidden, gates * hidden], and `state` [1 or 2, directions, batch,
    hidden]. Gates are in ONNX's order. Two more operands are optional:

    - `vectors`, [directions, 3 or 1, hidden], are an LSTM's peepholes. For a GRU they are the
      bias of the new state's product, which then comes before the reset.
    - `running` is [steps, batch]. Where it is not positive, a step keeps its state and gives 0.

    Operands may have any float types. The state and the result are never half.
    """
    vectors, running = optional_operands([widened(operand) for operand in rest])
    functions = list(zip(activations, alphas, betas, strict=True))
    each, results = len(functions) // len(backwards), []
    for way, own in enumerate(mx.split(widened(x), len(backwards), axis=2)):
        direction = _Direction(
            cell,
            widened(weight[way]),
            None if vectors is None else vectors[way],
            functions[way * each :],
            clip,
        )
        order = slice(None, None, -1 if backwards[way] else 1)
        mask = None if running is None else running[order] > 0
        results.append(_scanned(direction, own[order], list(widened(state[:, way])), mask))
    return mx.stack(results, axis=1)
