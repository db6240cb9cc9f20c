"""The plans of graphs that come from their frontend with a gradient already in them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import mlx.core as mx

from mlx_kiln.compiler.autodiff.gradients import Gradient
from mlx_kiln.compiler.autodiff.halves import Halves
from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.ir import Builder, Graph, Node, Shape
from mlx_kiln.ir.bulk import building_in_bulk
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.ops.gradients import COTANGENT, GRADIENT
from mlx_kiln.model.plans import Plans, Shapes
from mlx_kiln.passes.specialise import specialise

Positions = Sequence[int | None]
"""Among a graph's inputs. None stands for a value that the graph does not read."""


class JointPlans(Plans):
    """Of a static joint graph, which its `halves` run."""

    @cached_property
    def halves(self) -> Halves:
        with building_in_bulk():
            return self._halve(specialise(self.graph, self.types).graph)

    def planned(self, shapes: Shapes) -> tuple[list[Compiled], tuple[str, ...]]:
        return self.halves.stages, ()


class GivenGradientPlans(Plans):
    """Of a static graph whose outputs are a function's, and then MLX's gradients of it.

    Some of its inputs are seeds: each is an output's cotangent, with one more axis in front.
    """

    _gradient: Gradient | None = None

    def planned(self, shapes: Shapes) -> tuple[list[Compiled], tuple[str, ...]]:
        halves = self._gradient and self._gradient.last_halves
        return halves.stages if halves else [], ()

    def run_inside(
        self, inputs: Sequence[mx.array], primals: Positions, seeds: Positions
    ) -> list[mx.array]:
        """Run it inside a transform, on a value for each primal and then on the other inputs.

        Each gradient has a primal, and each result a seed.
        """
        self._is_differentiated = True
        if self._gradient is None:
            with building_in_bulk():
                graph = specialise(self.graph, self.types).graph
            joint_for = partial(_joint_graph, graph, primals, seeds)
            self._gradient = Gradient(joint_for, self._setup.options, self._halve)
        read = tuple(index for index, position in enumerate(seeds) if position is not None)
        return self._gradient.run_expecting(tuple(range(len(primals))), read, inputs)


def _joint_graph(
    graph: Graph, primals: Positions, seeds: Positions, wanted: Shape, read: Shape
) -> Graph:
    """Leave out all that is linear in the seeds that are not `read`, so that no NaN comes of it."""
    build, slopes = Builder(), graph.outputs[len(seeds) :]
    given = [
        input_node(f"idle{i}", slopes[i].type) if position is None else graph.inputs[position]
        for i, position in enumerate(primals)
    ]
    given += [x for i, x in enumerate(graph.inputs) if i not in (*primals, *seeds)]
    cotangents = {i: input_node(f"{COTANGENT}{i}", graph.outputs[i].type) for i in read}
    new = {x: x for x in graph.inputs}
    is_read: dict[Node, bool] = {}
    """For each value that depends on a seed, whether one of those seeds is read."""
    for index, position in enumerate(seeds):
        if position is not None:
            is_read[seed := graph.inputs[position]] = index in read
            new[seed] = build.reshape(cotangents[index], seed.shape) if index in read else seed
    for node in graph.nodes:
        if flags := [is_read[x] for x in node.inputs if x in is_read]:
            is_read[node] = any(flags)
        operands = (new[x] if is_read.get(x, True) else _zeros(build, x) for x in node.inputs)
        new[node] = replace(node, inputs=tuple(operands)) if is_read.get(node, True) else node
    results = graph.outputs[: len(seeds)]
    gradients = (slopes[i] for i in wanted)
    outputs = (new[x] if is_read.get(x, True) else _zeros(build, x) for x in (*results, *gradients))
    names = (*graph.output_names[: len(seeds)], *(f"{GRADIENT}{i}" for i in wanted))
    return Graph((*given, *cotangents.values()), tuple(outputs), names)


def _zeros(build: Builder, like: Node) -> Node:
    return build.full(like.shape, 0, like.dtype)
