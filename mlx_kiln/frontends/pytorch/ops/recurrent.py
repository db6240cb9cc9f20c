"""`nn.RNN`, `nn.GRU` and `nn.LSTM`."""

from __future__ import annotations

from mlx_kiln.frontends.building.basics import chunks, concat, part, stack
from mlx_kiln.frontends.building.recurrence import Layer, recur
from mlx_kiln.frontends.pytorch.dialect import Result, converter
from mlx_kiln.ir import Builder, Node
from mlx_kiln.ir.ops.recurrence import Cell
from mlx_kiln.ir.types import require

_GATE_ORDERS = {"rnn": (0,), "gru": (1, 0, 2), "lstm": (0, 3, 1, 2)}
"""For each of the IR's gates, which of PyTorch's it is."""


@converter("rnn_tanh.input", cell="rnn", activations=("Tanh",))
@converter("rnn_relu.input", cell="rnn", activations=("Relu",))
@converter("gru.input", cell="gru", activations=("Sigmoid", "Tanh"))
@converter("lstm.input", cell="lstm", activations=("Sigmoid", "Tanh", "Tanh"))
def recurrent(
    b: Builder,
    out: Result,
    x: Node,
    initial: Node | tuple[Node, ...],
    weights: tuple[Node, ...],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    is_bidirectional: bool,
    batch_first: bool,
    *,
    cell: Cell,
    activations: tuple[str, ...],
) -> list[Node]:
    """`weights` holds two matrices, and then any two biases, for each layer and direction."""
    backwards = (False, True) if is_bidirectional else (False,)
    ways, count, order = len(backwards), 4 if has_biases else 2, _GATE_ORDERS[cell]
    require(len(weights) == layers * ways * count, "it has projections")
    require(not (training and dropout), "it has dropout")

    def gathered(layer: int, role: int) -> Node:
        own = weights[layer * ways * count + role :: count][:ways]
        gates = (chunks(b, each, 0, [each.shape[0] // len(order)] * len(order)) for each in own)
        return stack(b, [concat(b, [each[i] for i in order], 0) for each in gates], 0)

    states = (initial,) if isinstance(initial, Node) else initial
    x, finals, unused = (
        b.move_axis(x, 0, 1) if batch_first else x,
        [],
        (0.0,) * len(activations) * ways,
    )
    for layer in range(layers):
        bias = concat(b, [gathered(layer, 2), gathered(layer, 3)], 1) if has_biases else None
        y, *last = recur(
            b,
            x,
            Layer(gathered(layer, 0), gathered(layer, 1), bias, resets_last=cell == "gru"),
            [part(b, state, 0, layer * ways, ways) for state in states],
            None,
            cell=cell,
            backwards=backwards,
            activations=activations * ways,
            alphas=unused,
            betas=unused,
            clip=None,
        )
        x = b.reshape(b.move_axis(y, 1, 2), (*x.shape[:2], ways * y.shape[-1]))
        finals.append(last)
    joined = (concat(b, each, 0) for each in zip(*finals, strict=True))
    return [b.move_axis(x, 0, 1) if batch_first else x, *joined]
