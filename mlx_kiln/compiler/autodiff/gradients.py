"""The gradient of a graph for its inputs. It is one more graph, for the same compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx

from mlx_kiln.compiler.autodiff.halves import Halves
from mlx_kiln.compiler.autodiff.pullbacks import with_open_pullbacks
from mlx_kiln.compiler.autodiff.transforms import Recording
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import Builder, Graph, Node, Shape
from mlx_kiln.ir.graph import input_node, result_node
from mlx_kiln.ir.ops.gradients import COTANGENT, GRADIENT
from mlx_kiln.ir.tracing import is_traced
from mlx_kiln.ir.transforms import Cotangents, with_gradient
from mlx_kiln.passes.pipeline import RAISING, run_passes
from mlx_kiln.runtime.executor import Function

_Key = tuple[Shape, Shape]
"""The positions of the inputs whose gradients are wanted, and of the results that are read."""


def joint_graph(graph: Graph, wanted: Shape, read: Shape) -> Graph:
    """Return a graph that also takes the cotangents of some results, and gives some gradients."""
    inputs = [input_node(f"input{i}", x.type) for i, x in enumerate(graph.inputs)]
    graph = graph.mapped(Node.reading, inputs)  # so that none is taken for a cotangent
    cotangents = [input_node(f"{COTANGENT}{i}", graph.outputs[i].type) for i in read]
    body = Graph(graph.inputs, tuple(graph.outputs[i] for i in read))
    pulled = Builder().emit("pullback", *graph.inputs, *cotangents, body=body, wanted=wanted)
    outputs = (*graph.outputs, *(result_node(pulled, i) for i in range(len(wanted))))
    names = (
        *(f"output{i}" for i in range(len(graph.outputs))),
        *(f"{GRADIENT}{i}" for i in wanted),
    )
    return Graph((*graph.inputs, *cotangents), outputs, names)


class Gradient:
    """Runs a static graph inside MLX's transforms.

    `joint_for` is like `joint_graph` for that graph, and `halve` compiles what it gives.
    """

    def __init__(
        self,
        joint_for: Callable[[Shape, Shape], Graph],
        options: Options,
        halve: Callable[[Graph], Halves],
    ) -> None:
        self._joint_for, self._options, self._halve = joint_for, options, halve
        self._halves: dict[_Key, tuple[Halves, Gradient]] = {}
        self._last_read: dict[Shape, Shape] = {}
        self.last_halves: Halves | None = None

    @staticmethod
    def of(graph: Graph, options: Options, halve: Callable[[Graph], Halves]) -> Gradient:
        """Return the gradient of the ops' meanings. Norms and attention are raised for it first."""

        def joint_for(wanted: Shape, read: Shape) -> Graph:
            opened = with_open_pullbacks(graph)
            raised = run_passes(RAISING, opened, options.settings, options.disable)
            return joint_graph(raised, wanted, read)

        return Gradient(joint_for, options, halve)

    def run(self, plain: Function, inputs: Sequence[mx.array]) -> list[mx.array]:
        """Run the forward pass, keeping what the last gradient read, if one has been taken."""
        recording, wanted = Recording(inputs), _wanted(inputs)
        read = self._last_read.get(wanted)
        if read and (halves := self._halves[wanted, read][0]).has_same_results:
            outputs = recording.forward(halves)
        else:
            outputs = plain(recording.inputs)
        return self.attached(inputs, wanted, outputs, recording, again=partial(self.run, plain))

    def run_expecting(
        self, wanted: Shape, read: Shape, inputs: Sequence[mx.array]
    ) -> list[mx.array]:
        """Run the forward half. Until a gradient shows otherwise, these results count as read."""
        recording = Recording(inputs)
        self.last_halves, _ = self._for(wanted, self._last_read.get(wanted, read))
        _ = self.last_halves.stages  # so that what cannot be compiled is found now
        return self.attached(inputs, wanted, recording.forward(self.last_halves), recording)

    def attached(
        self,
        inputs: Sequence[mx.array],
        wanted: Shape,
        outputs: list[mx.array],
        recording: Recording | None = None,
        **rules: Function,
    ) -> list[mx.array]:
        """Return the graph's outputs for these inputs, in a form that MLX can differentiate."""

        def pullback(primals: Sequence[mx.array], cotangents: Cotangents) -> list[mx.array]:
            read = tuple(i for i, x in cotangents.items() if _has_floats(x))
            found: dict[int, mx.array] = {}
            if wanted and read:
                halves, second = self._for(wanted, read)
                self._last_read[wanted], self.last_halves = read, halves
                given = [cotangents[i] for i in read]
                operands = [*primals, *given]
                gradients = (recording or Recording(primals)).backward(halves, given)
                found.update(
                    zip(
                        wanted, second.attached(operands, _wanted(operands), gradients), strict=True
                    )
                )
            return [found[i] if i in found else mx.zeros_like(x) for i, x in enumerate(primals)]

        def pushforward(
            primals: Sequence[mx.array], tangents: Sequence[mx.array]
        ) -> list[mx.array]:
            """Return the JVP, as the gradient of the pullback with respect to its cotangents."""
            zeros = [mx.zeros(shape, dtype) for shape, dtype in types]
            return mx.vjp(lambda *x: pullback(primals, dict(enumerate(x))), zeros, [*tangents])[1]

        types = [(x.shape, x.dtype) for x in outputs]
        return with_gradient(inputs, outputs, pullback, pushforward, **rules)

    def _for(self, wanted: Shape, read: Shape) -> tuple[Halves, Gradient]:
        """Return the halves of a gradient, and what differentiates that in its turn."""
        if (key := (wanted, read)) not in self._halves:
            joint = self._joint_for(wanted, read)
            backward = Graph(joint.inputs, joint.outputs[len(joint.outputs) - len(wanted) :])
            second = Gradient.of(backward, self._options, self._halve)
            self._halves[key] = self._halve(joint), second
        return self._halves[key]


def _has_floats(array: mx.array) -> bool:
    return bool(array.size) and mx.issubdtype(array.dtype, mx.floating)


def _wanted(inputs: Sequence[mx.array]) -> Shape:
    return tuple(i for i, x in enumerate(inputs) if _has_floats(x) and is_traced(x))
