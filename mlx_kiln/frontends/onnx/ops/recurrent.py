"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from mlx_kiln.frontends.building.basics import (
    apply,
    iota,
)
from mlx_kiln.frontends.building.indexing import checked
from mlx_kiln.frontends.building.recurrence import Layer, recur
from mlx_kiln.frontends.onnx.registry import Floats, converter
from mlx_kiln.ir import Builder, DType, Node, Shape
from mlx_kiln.ir.ops.recurrence import GATES, Cell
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

_ALPHAS = {
    "LeakyRelu": 0.01,
    "ThresholdedRelu": 1.0,
    "Elu": 1.0,
    "HardSigmoid": 0.2,
    "Affine": 1.0,
    "ScaledTanh": 1.0,
}
"""The activations that take an alpha, each with its default."""
_BETAS = {"HardSigmoid": 0.5, "Affine": 0.0, "ScaledTanh": 1.0}


def _handed_out(names: Sequence[str], values: Floats, defaults: dict[str, float]) -> Floats:
    """Each activation takes the next value, if it has a use for one."""
    left = iter(values)
    return tuple(next(left, defaults[name]) if name in defaults else 0.0 for name in names)


def _require_shapes(operands: dict[str, tuple[Node | None, Shape]]) -> None:
    for name, (x, shape) in operands.items():
        if x is not None:
            require(x.shape == shape, f"its {name} is {x.type}, and should be {list(shape)}")


def _running(b: Builder, lengths: Node, steps: int, *, is_reversed: bool) -> Node:
    """[steps, batch]: 1 until a sequence has ended, and then 0."""
    if is_reversed:  # which cannot start beyond the end
        lengths = checked(b, apply(b, "maximum", lengths, 0), steps + 1)
    return b.cast(b.emit("less", iota(b, steps, lengths.dtype, 0, 2), lengths), DType.f32)


@converter("RNN", cell="rnn", defaults=("Tanh",))
@converter("GRU", cell="gru", defaults=("Sigmoid", "Tanh"))
@converter("LSTM", cell="lstm", defaults=("Sigmoid", "Tanh", "Tanh"))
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
    cell: Cell,
    defaults: tuple[str, ...],
) -> list[Node]:
    def time_major(z: Node) -> Node:
        return b.move_axis(z, 0, 1) if layout else z

    require(x.rank == 3, f"its input is {x.type}, and should have three axes")
    x, size = time_major(x), hidden_size or recurrence.shape[-1]
    backwards = (False, True) if direction == "bidirectional" else (direction == "reverse",)
    (steps, batch, features), ways, width = x.shape, len(backwards), GATES[cell] * size
    require(steps > 0, "it needs at least one time step")
    state_shape = (batch, ways, size) if layout else (ways, batch, size)
    _require_shapes(
        {
            "recurrent weight": (recurrence, (ways, width, size)),
            "weight": (weight, (ways, width, features)),
            "bias": (bias, (ways, 2 * width)),
            "sequence_lens": (lengths, (batch,)),
            "initial_h": (hidden, state_shape),
            "initial_c": (memory, state_shape),
            "peephole weight": (peepholes, (ways, 3 * size)),
        }
    )
    count = ways * len(defaults)
    names = (activations or defaults * ways)[:count]
    require(len(names) == count, f"it needs {count} activations, and has {len(names)}")

    given = (hidden, memory) if cell == "lstm" else (hidden,)
    y, *finals = recur(
        b,
        x,
        Layer(
            weight, recurrence, bias, peepholes, resets_last=cell == "gru" and linear_before_reset
        ),
        [state and time_major(state) for state in given],
        lengths and _running(b, lengths, steps, is_reversed=any(backwards)),
        cell="coupled_lstm" if input_forget and cell == "lstm" else cell,
        backwards=backwards,
        activations=names,
        alphas=_handed_out(names, activation_alpha, _ALPHAS),
        betas=_handed_out(names, activation_beta, _BETAS),
        clip=clip,
    )
    return [b.move_axis(y, 2, 0) if layout else y, *map(time_major, finals)]
