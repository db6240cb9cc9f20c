"""Recurrent layers: one kernel that loops over time, or MLX's own ops for each step."""

from __future__ import annotations

from typing import Any

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.expressions import literal
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Stock, Variant, variant
from mlx_kiln.codegen.work import Unit, Work, traffic
from mlx_kiln.ir import Builder, Node, TensorType, traits
from mlx_kiln.ir.ops.recurrence import ACTIVATIONS, GATES, OPS_A_STEP, optional_operands
from mlx_kiln.ir.types import ceil_div, with_size

_MOST_UNITS = 2048
"""Three floats for each must fit in 32 KB of threadgroup memory."""

# Modelled on a base M1, as `launch.flops` is.
_CORES = 8
_CORE_SLOWNESS = 128
"""The whole GPU's rate over that of one core which loads a weight for each multiply."""
_LATENCY_FLOPS = 4 * 10**6
"""What the GPU could do during the two microseconds of a step's barrier and activations."""


def _example(name: str, cell: str, states: int, optional: str, activations: str) -> Example:
    """Both directions of two sequences. `optional` declares `%vectors`, `%running` or both."""
    width, names = GATES[cell] * 40, activations.split() * 2
    operands = "".join(f", {word}" for word in optional.split() if word.startswith("%"))
    quoted = ", ".join(f'"{each}"' for each in names)
    text = f"""graph(%x : FLOAT[5,2,{2 * width}], %weight : FLOAT[2,40,{width}],
    %state : FLOAT[{states},2,2,40], {optional}) {{
  %y = recur(%x, %weight, %state{operands}) {{cell="{cell}", backwards=[0, 1], clip=3.0,
    activations=[{quoted}], alphas={[0.25] * len(names)}, betas={[0.5] * len(names)}}}
  return %y as "y"
}}"""
    return Example(name, text)


def _step_size(node: Node) -> Bound:
    """Return the bound above which a few launches on the whole GPU beat a step on one core."""
    _, rows, columns = node.inputs[1].shape
    return Bound(rows * columns, "recurrent weights", "<=", "scan.weights")


def _multiplies(node: Node, steps: int) -> int:
    return steps * node.shape[2] * node.inputs[1].size


@variant
class Scan(Variant):
    name, ops, summary = "scan", ("recur",), "a threadgroup loops over each sequence's steps"
    examples = (
        _example(
            "scan, LSTM",
            "lstm",
            2,
            "%vectors : FLOAT[2,3,40], %running : FLOAT[5,2]",
            "Sigmoid Tanh Tanh",
        ),
        _example("scan, GRU", "gru", 1, "%running : FLOAT[5,2]", "HardSigmoid Softsign"),
    )

    def declines(self, node: Node, device: Device) -> str | None:
        if node.shape[-1] > _MOST_UNITS:
            return f"a state of over {_MOST_UNITS} units does not fit in threadgroup memory"
        return super().declines(node, device)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [_step_size(node)]

    def calls(self, step: BoundStep) -> list[Node]:
        """Launch the loop. A long one runs in parts, each from the state of the one before."""
        build, steps = Builder(), step.node.inputs[0].shape[0]
        most = max(1, step.device.threshold("launch.flops") // _step_flops(step.node))
        state, state_row, parts = step.node.inputs[2], 0, []
        for first in range(0, steps, most):
            turns = min(most, steps - first)
            state, state_row = _launch(step, state, state_row, first, turns), turns
            parts.append(state if first + turns == steps else build.slice(state, 0, 0, turns))
        return parts if len(parts) == 1 else [build.emit("concat", *parts, axis=0)]


@variant
class StockSteps(Stock):
    ops, summary = ("recur",), "MLX's own ops for each step"

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [_step_size(node)._replace(relation=">")]

    def call_work(self, call: Node, device: Device) -> list[Work]:
        x, weight = call.inputs[:2]
        steps, scratch = x.shape[0], traits(call).scratch(call)
        return [
            Work(
                traffic(call) + 2 * scratch + steps * weight.type.wide_bytes,
                _multiplies(call, steps),
                Unit.STOCK_MATMUL,
                launches=OPS_A_STEP * steps * weight.shape[0],
                scratch_bytes=scratch + device.threshold("memory.workspace_bytes"),
            )
        ]


def _step_flops(node: Node) -> int:
    """Return what the whole GPU could do in the time of one step, which leaves most of it idle."""
    _, ways, batch, size = node.shape
    padded = node.inputs[1].shape[2] * ceil_div(size, THREADS) * THREADS
    return (2 * padded * _CORE_SLOWNESS + _LATENCY_FLOPS) * ceil_div(ways * batch, _CORES)


def _launch(step: BoundStep, state: Node, state_row: int, first: int, turns: int) -> Node:
    node, draft = step.node, Draft(step)
    (x, weight, initial, *rest), cell = node.inputs, node.attrs["cell"]
    vectors, running = optional_operands(rest)
    _, ways, batch, size = node.shape
    threads = min(THREADS, 32 * ceil_div(size, 32))
    result = TensorType(node.dtype, with_size(node.shape, 0, turns + initial.shape[0]))
    operands = {"x": x, "weight": weight, "state": state, "vectors": vectors, "running": running}
    sizes = {"steps": x.shape[0], "batch": batch, "first_turn": first, "turns": turns}
    context: dict[str, Any] = {key: y and draft.input(y) for key, y in operands.items()}
    busy = 2 * _multiplies(node, 1) / _step_flops(node)
    return draft.launch(
        "scan",
        ways * batch,
        {**sizes, "state_row": state_row},
        threads=threads,
        arithmetic=Work(0, _multiplies(node, turns), utilisation=busy),
        y=draft.output("y", result),
        size=size,
        ways=ways,
        gates=GATES[cell],
        own=ceil_div(size, threads),
        clip=node.attrs["clip"],
        is_coupled=cell == "coupled_lstm",
        resets_first=cell == "gru" and vectors is None,
        is_backward=_by_direction(["true" if b else "false" for b in node.attrs["backwards"]]),
        activations=_activations(node),
        **context,
    )["y"]


def _activations(node: Node) -> list[str]:
    """Spell each of a cell's activations, with `{0}` for its operand."""
    functions = zip(*(node.attrs[key] for key in ("activations", "alphas", "betas")), strict=True)
    texts = [
        ACTIVATIONS[name].formula.format(x="{0}", a=literal(alpha), b=literal(beta))
        for name, alpha, beta in functions
    ]
    count = len(texts) // node.shape[1]
    return [_by_direction(texts[index::count]) for index in range(count)]


def _by_direction(texts: list[str]) -> str:
    return texts[0] if len(set(texts)) == 1 else f"(way == 0 ? ({texts[0]}) : ({texts[1]}))"
