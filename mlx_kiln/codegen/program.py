"""Schedules, which say how each step runs, and the program that they make up."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Constant, DType, Node, Shape
from mlx_kiln.ir.constant import roots_of
from mlx_kiln.ir.ops.fusion import inner_nodes
from mlx_kiln.ir.ops.movement import inverse
from mlx_kiln.ir.table import is_view, multiplies

Buffer = tuple[Node, int]
"""A call, and which of its results."""

Renaming = Callable[[Iterable[Node]], tuple[Node, ...]]


def buffer_of(node: Node) -> Buffer:
    return (node.inputs[0], node.attrs["index"]) if node.op == "result" else (node, 0)


@dataclass(frozen=True, eq=False, slots=True)
class Schedule:
    """How a variant runs one step: its calls, their buffers and their work.

    That is all that choice, memory fitting and tuning look at. A launch among the calls holds a
    `Dispatch`, which has no text, until `emit` gives it a `Launch`.
    """

    node: Node
    """The step. Its `choice` names the variant."""
    operands: tuple[Node, ...]
    """What holds each of the step's operands."""
    calls: tuple[Node, ...]
    """Launches and stock ops, in order."""
    results: tuple[Node, ...]
    """What holds each of the step's results, and then any moments that it gathers."""
    work: tuple[Work, ...]
    scratch: tuple[int, ...]
    """For each call, the bytes that MLX allocates inside it."""

    @property
    def absorbs(self) -> list[Node]:
        """The anchor, with the gather, prologue and epilogue that the variant takes in."""
        return inner_nodes(self.node)

    @property
    def buffers(self) -> list[Buffer]:
        """The results and the scratch that its calls write."""
        return [(x, i) for x in self.calls if not is_view(x) for i in range(len(x.types))]

    @property
    def launches(self) -> list[Launch]:
        """Its launches, once it has been emitted."""
        return [call.attrs["launch"] for call in self.calls if call.op == "launch"]


class Loop(NamedTuple):
    """Steps that are run several times. `ir/ops/streams.py` says how a graph marks them."""

    steps: range
    calls: range
    turns: int
    variables: tuple[Node, ...]
    latest: tuple[Node, ...]
    """What each variable holds at the next turn."""


@dataclass(frozen=True)
class Program:
    """The schedules of a graph's steps, in the order in which they run."""

    inputs: tuple[Node, ...]
    steps: tuple[Schedule, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def calls(self) -> list[Node]:
        return [call for step in self.steps for call in step.calls]

    @property
    def launches(self) -> list[Launch]:
        return [launch for step in self.steps for launch in step.launches]

    @cached_property
    def loops(self) -> list[Loop]:
        loops, variables, start = [], list[Node](), 0
        calls = [0, *accumulate(len(step.calls) for step in self.steps)]
        for number, step in enumerate(self.steps):
            if step.node.op == "loop_variable":
                variables, start = [*variables, *step.results], number + 1
            elif step.node.op == "loop_result" and variables:
                latest = tuple(x.operands[0] for x in self.steps[number : number + len(variables)])
                body = range(start, number), range(calls[start], calls[number])
                loops.append(Loop(*body, step.node.attrs["turns"], tuple(variables), latest))
                variables = []
        return loops

    @cached_property
    def turns(self) -> list[int]:
        """How often each step is run."""
        looped = {number: loop.turns for loop in self.loops for number in loop.steps}
        return [looped.get(number, 1) for number in range(len(self.steps))]

    @cached_property
    def tf32(self) -> dict[Node, bool]:
        """For each of MLX's float32 products, whether it may be shortened."""
        return {
            call: any(work.is_tf32 for work in step.work)
            for step in self.steps
            for call in step.calls
            if multiplies(call) and DType.f32 in (call.dtype, call.attrs.get("scores"))
        }

    @cached_property
    def weights(self) -> list[Constant]:
        """The constants that it reads. The costliest to repack load first, into empty memory."""
        read = (*(x for call in self.calls for x in call.inputs), *self.outputs)
        given = set(self.inputs)
        weights = dict.fromkeys(x.constant for x in read if x.op == "constant" and x not in given)
        return sorted(weights, key=lambda weight: -weight.making_bytes)

    @cached_property
    def views(self) -> set[Constant]:
        """The weights that stay in a module's memory. Only a product reads one transposed."""
        others = (x for call in self.calls if call.op != "matmul" for x in call.inputs)
        copied = {x.constant for x in others if x.is_constant and x.constant.is_transposed}
        return {weight for weight in self.weights if weight.is_borrowed} - copied

    @cached_property
    def never_copied(self) -> set[Constant]:
        """A module's weights that it reads only where they lie, so that it sees any write."""
        transposed = (x for x in self.views if x.is_transposed)
        seen = {x for x in transposed if x.lineage and not x.lineage.operands[0].lineage}
        seen |= {x for x in self.weights if x.is_in_place}
        return roots_of(seen) - roots_of(x for x in self.weights if x not in seen)

    @cached_property
    def held(self) -> list[Constant]:
        """The weights that take memory: a module's own, and then those that are loaded."""
        originals = dict.fromkeys(x for weight in self.weights for x in weight.shared)
        return [*originals, *(weight for weight in self.weights if weight not in self.views)]

    @cached_property
    def input_orders(self) -> dict[int, Shape]:
        """For each input that is read only transposed, the order of axes that needs no copy."""
        orders: dict[Node, set[Shape | None]] = {x: set() for x in self.inputs}
        for call in self.calls:
            for x in filter(orders.__contains__, call.inputs):
                orders[x].add(call.attrs["perm"] if call.op == "transpose" else None)
        agreed = (orders[x].pop() if len(orders[x]) == 1 else None for x in self.inputs)
        return {position: order for position, order in enumerate(agreed) if order}

    @cached_property
    def output_orders(self) -> dict[int, Shape]:
        """For each output that is a transposed view, the order in which its axes are stored."""
        views = ((i, x) for i, x in enumerate(self.outputs) if x.op == "transpose")
        return {position: inverse(x.attrs["perm"]) for position, x in views}

    def renamed(self, values: Renaming, steps: Renaming = tuple) -> Program:
        """Return the same program on other nodes: those of its `values`, and of its `steps`."""
        new = (
            Schedule(
                node, values(x.operands), values(x.calls), values(x.results), x.work, x.scratch
            )
            for x, node in zip(self.steps, steps(x.node for x in self.steps), strict=True)
        )
        return Program(self.inputs, tuple(new), values(self.outputs))
