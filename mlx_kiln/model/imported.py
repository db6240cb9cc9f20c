"""A model that is one graph, from a file."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_kiln.ir import Graph, Node, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.types import Value
from mlx_kiln.model.pickling import packed_setup, packed_source, unpacked_setup, unpacked_source
from mlx_kiln.model.plans import Plans, Shapes
from mlx_kiln.model.runner import Adapters, FileRunner, Runner
from mlx_kiln.model.setup import Setup
from mlx_kiln.runtime.inputs import by_name
from mlx_kiln.weights.adapters import adapted
from mlx_kiln.weights.names import own_weights, weights_by_any_name
from mlx_kiln.weights.values import updated


class ImportedRunner(FileRunner):
    def __init__(self, source: Graph, setup: Setup, adapters: Adapters) -> None:
        super().__init__(setup, adapters)
        self._source = source
        self._plans = {frozenset[str](): Plans(adapted(source, adapters.values()), setup)}
        """By the weights that a call overrides."""

    def call(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
        outputs = self._outputs(self.by_name(positional, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, mx.array]:
        return dict(zip(self._source.output_names, self._outputs(inputs), strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (packed_source(self._source), packed_setup(self.setup), self.adapters)

    def _outputs(self, given: Mapping[str, Any]) -> list[mx.array]:
        plans, inputs = self.bound(given)
        return plans.run(inputs)

    @property
    def graph(self) -> Graph:
        return self._plans[frozenset()].graph

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._source.output_names

    def input_types(self) -> Mapping[str, TensorType]:
        return self._plans[frozenset()].types

    def output_types(self) -> Mapping[str, TensorType | None]:
        return self._plans[frozenset()].output_types()

    def weight_types(self) -> dict[str, TensorType]:
        return {name: weight.type for name, weight in own_weights([self._source]).items()}

    def assignable_types(self) -> dict[str, TensorType]:
        return {name: weight.type for name, weight in weights_by_any_name(self._source).items()}

    def by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        return by_name(positional, named, self.input_types())

    def bound(self, given: Mapping[str, Any]) -> tuple[Plans, Mapping[str, Any]]:
        names = given if isinstance(given, Mapping) else ()  # anything else is refused later
        overridden = frozenset(x for x in names if x in self._source.notes.overridable)
        if plans := self._plans.get(overridden):
            return plans, given
        with self.lock:
            plans = Plans(_overriding(self.graph, overridden), self.setup)
            return self._plans.setdefault(overridden, plans), given

    def shaped(self, given: Mapping[str, Any]) -> tuple[Plans, Shapes]:
        shapes = {name: getattr(value, "shape", value) for name, value in given.items()}
        return self.bound(shapes)[0], shapes

    def source_graphs(self) -> list[Graph]:
        return [self._source]

    def assign(self, values: Mapping[str, Value]) -> None:
        (source,) = updated([self._source], values)
        self._change(source, self.adapters)

    def adapt(self, adapters: Adapters) -> None:
        self._change(self._source, adapters)

    def _change(self, source: Graph, adapters: Adapters) -> None:
        graph = adapted(source, adapters.values())
        self._plans = {key: x.for_graph(_overriding(graph, key)) for key, x in self._plans.items()}
        self._source, self.adapters = source, adapters

    def saved(self) -> Graph:
        return self.graph

    def with_setup(self, setup: Setup) -> Runner:
        return ImportedRunner(self._source, setup, self.adapters)


def _overriding(graph: Graph, names: Collection[str]) -> Graph:
    """The graph with these weights as further inputs."""
    if not names:
        return graph
    inputs = {name: input_node(name, graph.notes.overridable[name]) for name in sorted(names)}

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        own = node.is_constant and inputs.get(node.constant.name)
        return own or replace(node, inputs=operands)

    outputs = graph.mapped(rebuild).outputs
    return replace(graph, inputs=(*graph.inputs, *inputs.values()), outputs=outputs)


def _unpickled(source: bytes, setup: tuple[Any, Any], adapters: Adapters) -> Runner:
    return ImportedRunner(unpacked_source(source), unpacked_setup(*setup), adapters)
