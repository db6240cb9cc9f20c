"""Runs a lowered program from a flat list of instructions, with no graph left to walk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.codegen.program import Program, buffer_of
from mlx_kiln.ir import Node
from mlx_kiln.ir.constant import Constant, copied
from mlx_kiln.ir.graph import last_uses
from mlx_kiln.ir.interpret import stock_function
from mlx_kiln.ir.ops.streams import TURNING
from mlx_kiln.ir.table import is_view
from mlx_kiln.ir.tracing import submit
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.batches import Batch, Instruction, Waits, batches, repeated
from mlx_kiln.runtime.pacing import Clearance, Pacer
from mlx_kiln.runtime.targets.metal import Launcher

Function = Callable[[Sequence[mx.array]], list[mx.array]]


class Executor:
    """A program with its kernels built and its weights on the device.

    `built` holds launchers that an earlier one made, and gains those that this one makes.
    """

    def __init__(
        self,
        program: Program,
        target: str,
        waits: Waits | None = None,
        group: mx.distributed.Group | None = None,
        built: dict[Launch, Launcher] | None = None,
    ) -> None:
        self._target, self._waits = target, waits or Waits()
        self._clearance = Clearance()
        work = program.calls
        launches = [node for node in work if node.op == "launch"]
        built = {} if built is None else built
        missing = [x for x in dict.fromkeys(x.attrs["launch"] for x in launches) if x not in built]
        built.update(zip(missing, targets.launchers(target, missing), strict=True))
        functions = {node: built[node.attrs["launch"]] for node in launches}

        read = (*(x for node in work for x in node.inputs), *program.outputs)
        values = [*map(buffer_of, program.inputs)]
        values += [(node, i) for node in work for i in range(len(node.types))]
        constants = [*{x for x in read if x.is_constant}.difference(program.inputs)]
        slots = {value: i for i, value in enumerate((*values, *map(buffer_of, constants)))}
        with targets.running_on(target):
            loaded = _loaded(program)
        weights = {slots[x, 0]: loaded[x.constant] for x in constants}
        self._has_stock_work = any(node.op != "launch" for node in work)
        self._is_lazy = target != "host" or not launches  # the simulator runs a launch at once
        self._outputs = [slots[buffer_of(output)] for output in program.outputs]
        self._output_weights = {slot: weights[slot] for slot in self._outputs if slot in weights}
        self._are_weights = [_lies_in_a_weight(output) for output in program.outputs]

        reads = [tuple(slots[buffer_of(x)] for x in node.inputs) for node in work]
        writes = [tuple(slots[node, i] for i in range(len(node.types))) for node in work]
        # A loop reads the inputs again at each turn.
        kept = [*self._outputs, *(range(len(program.inputs)) if program.loops else ())]
        dying = last_uses([a + b for a, b in zip(reads, writes, strict=True)], kept)
        self._turn = turn = len(slots)
        instructions = []
        for node, operands, results, dead in zip(work, reads, writes, dying, strict=True):
            function = functions.get(node) or stock_function(node)
            if node.op == "all_gather":
                function = partial(function, group=group)
            if node.op in TURNING:
                function, operands = partial(_at_turn, function), (turn, *operands)
            instructions.append((node, Instruction(function, operands, results, tuple(dead))))
        checkpoints = {work[number]: each for number, each in self._waits.checkpoints.items()}

        def batched(start: int, stop: int) -> list[Batch]:
            some, replay = dict(instructions[start:stop]), targets.replays(target)
            return list(batches(some, weights, checkpoints, replay, program.tf32))

        self._batches: list[Batch] = []
        done = 0
        for loop in program.loops:
            old, new = ([slots[buffer_of(x)] for x in xs] for xs in (loop.variables, loop.latest))
            body = batched(loop.calls.start, loop.calls.stop)
            self._batches += batched(done, loop.calls.start)
            self._batches += repeated(
                body, loop.turns, turn, dict(zip(old, new, strict=True)), weights
            )
            done = loop.calls.stop
        self._batches += batched(done, len(work))
        self._checkpoints = sum(batch.checkpoint is not None for batch in self._batches)
        self._is_all_tf32 = {*program.tf32.values()} == {True}

    def __call__(
        self, inputs: Sequence[mx.array], submitting: bool = True, turn: int = 0
    ) -> list[mx.array]:
        """The work is submitted, unless a transform is tracing it, but not waited for.

        Without `submitting`, kernels stay as lazy as MLX's own ops. `turn` is for a step of a
        loop that is run alone.
        """
        values: dict[int, Any] = {
            **dict(enumerate(inputs)),
            **self._output_weights,
            self._turn: turn,
        }
        is_tf32_on = targets.is_tf32_on()
        with targets.running_on(self._target):
            if self._waits.at_start:
                self._clearance.wait()
            pacer = Pacer(self._checkpoints, is_lazy=self._is_lazy)
            for batch in self._batches:
                work, checkpoint, allows_tf32, submitted, watched, fills = batch
                with pacer.building():
                    work.apply(values)
                if submitting and fills:
                    pacer.release(fills)
                if submitting and (checkpoint or batch is not self._batches[-1]):
                    latest = [values[slot] for slot in submitted]
                    with targets.with_tf32(is_tf32_on and allows_tf32):
                        submitting = submit(latest)
                    if submitting and checkpoint:
                        pacer.reach(checkpoint, [values[slot] for slot in watched])
                    del latest  # or it would keep values alive past their last read
            outputs = [
                copied(values[slot]) if is_weight else values[slot]
                for slot, is_weight in zip(self._outputs, self._are_weights, strict=True)
            ]
            # Kernels read no settings, so a transform may leave them lazy, and never run them.
            if self._has_stock_work:
                allows_tf32 = self._batches[-1].allows_tf32 if submitting else self._is_all_tf32
                with targets.with_tf32(is_tf32_on and allows_tf32):
                    dispatch(outputs)
            elif submitting:
                submit(outputs)
        return outputs


def _at_turn(function: Callable[..., Any], turn: int, *operands: mx.array) -> Any:
    return function(*operands, turn=turn)


def _lies_in_a_weight(node: Node) -> bool:
    while is_view(node):
        node = node.inputs[0]
    return node.is_constant


def _loaded(program: Program) -> dict[Constant, mx.array]:
    """MLX's product reads a transposed view as it is, so a module's linear weights need no copy."""
    views = {weight: _seen(weight) for weight in program.views if weight.is_transposed}
    return views | {weight: weight.resident for weight in program.weights if weight not in views}


def _seen(weight: Constant) -> mx.array:
    mx.eval(view := weight.make())
    return view


def dispatch(arrays: list[mx.array]) -> None:
    """Hand work to the device while `running_on` holds, since MLX reads its settings only then.

    Under `mx.grad` that means waiting for it, and under `mx.compile` it cannot be done.
    """
    if not submit(arrays):
        submit(arrays, mx.eval)
