"""Runs a lowered program from a flat list of instructions, with no graph left to walk."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_kiln.codegen.lower import Program
from mlx_kiln.ir import Node
from mlx_kiln.ir.interpret import stock_function
from mlx_kiln.runtime import targets

_Slot = tuple[Node, int]


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]
    results: tuple[int, ...]
    last_reads: tuple[int, ...]
    live: tuple[int, ...] | None
    """At a checkpoint, the values to submit."""


def _slot(node: Node) -> _Slot:
    return (node.inputs[0], node.attrs["index"]) if node.op == "result" else (node, 0)


class Executor:
    def __init__(
        self, program: Program, target: str, checkpoints: Collection[Node] = (), lag: bool = True
    ) -> None:
        """With `lag`, a checkpoint waits for the window before, and not for its own."""
        self._target, self._lag = target, lag
        nodes = [node for step in program.steps for node in step.work if node.op != "result"]
        work = [node for node in nodes if not node.is_constant]
        launches = [node for node in work if node.op == "launch"]
        built = targets.launchers(target, [node.attrs["launch"] for node in launches])
        functions = dict(zip(launches, built, strict=True))

        values = [_slot(node) for node in program.inputs]
        values += [(node, i) for node in nodes for i in range(len(node.types))]
        slots = {value: index for index, value in enumerate(values)}
        with targets.running_on(target):
            self._initial = [
                node.constant.resident if node.is_constant else None for node, _ in values
            ]
        self._outputs = [slots[_slot(output)] for output in program.outputs]

        needed = set(self._outputs)
        made = {slots[node, i] for node in work for i in range(len(node.types))}
        self._instructions: list[_Instruction] = []
        for node in reversed(work):
            operands = tuple(slots[_slot(operand)] for operand in node.inputs)
            results = tuple(slots[node, i] for i in range(len(node.types)))
            live = tuple(needed & made) if node in checkpoints else None
            dying = tuple({*operands, *results} - needed)
            function = functions.get(node) or stock_function(node)
            self._instructions.append(_Instruction(function, operands, results, dying, live))
            needed = needed.union(operands).difference(results)
        self._instructions.reverse()

    def __call__(self, inputs: Sequence[mx.array]) -> list[mx.array]:
        """The work is submitted, unless a transform is tracing it, but not waited for."""
        values: list[Any] = [*inputs, *self._initial[len(inputs) :]]
        awaited: Any = None
        with targets.running_on(self._target):
            for function, operands, results, last_reads, live in self._instructions:
                result = function(*[values[slot] for slot in operands])
                if isinstance(result, list):
                    for slot, array in zip(results, result, strict=True):
                        values[slot] = array
                else:
                    values[results[0]] = result
                for slot in last_reads:
                    values[slot] = None
                if live is not None and _submit([values[slot] for slot in live]):
                    mx.eval(awaited if self._lag else result)
                    awaited = result if self._lag else None
            outputs = [values[slot] for slot in self._outputs]
            _submit(outputs)
        return outputs


def _submit(arrays: list[mx.array]) -> bool:
    try:
        mx.async_eval(arrays)
    except ValueError as error:
        if "transformation" not in str(error):  # MLX has no other way to say that it is tracing
            raise
        return False
    return True
