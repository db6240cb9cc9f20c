"""What models that are made of traces share, live or saved."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_kiln.errors import InputError
from mlx_kiln.frontends.mlx.tracer import RANDOM_STATE, random_key
from mlx_kiln.frontends.tracing.calls import Parameters, Trace, Traces, UntraceableError
from mlx_kiln.frontends.tracing.forms import put_together
from mlx_kiln.ir import Graph, TensorType
from mlx_kiln.ir.types import merged_types
from mlx_kiln.model.plans import Plans
from mlx_kiln.model.runner import Adapters, FileRunner
from mlx_kiln.model.setup import Setup
from mlx_kiln.weights.adapters import adapted


@dataclass(frozen=True)
class Planned:
    """A trace, and the plans of its graph with the adapters in use."""

    trace: Trace
    plans: Plans

    @staticmethod
    def of(trace: Trace, setup: Setup, adapters: Adapters, earlier: Planned | None) -> Planned:
        graph = adapted(trace.graph, adapters.values())
        return Planned(trace, earlier.plans.for_graph(graph) if earlier else Plans(graph, setup))

    def inputs(self, arrays: Iterable[Any]) -> dict[str, Any]:
        inputs = dict(zip(self.trace.input_types, arrays, strict=True))
        return inputs | {RANDOM_STATE: random_key()} if self.trace.draws else inputs

    def outputs(self, arrays: Iterable[Any]) -> list[mx.array]:
        """Runs it, with the effects of the original on its arguments and on the random state."""
        inputs = self.inputs(arrays)
        given = list(inputs.values())
        if any(sum(x is given[index] for x in given) > 1 for index in self.trace.assigned):
            raise UntraceableError("it assigns to an array that it is given twice")
        outputs = self.plans.run(inputs)
        for index in reversed(self.trace.assigned):
            if isinstance(given[index], mx.array):
                given[index][()] = outputs[-1]
            outputs = outputs[:-1]
        return outputs

    def result(self, arrays: Iterable[Any]) -> Any:
        return put_together(self.trace.results, iter(self.outputs(arrays)))


class TracedRunner(FileRunner):
    def __init__(self, parameters: Parameters, setup: Setup, adapters: Adapters) -> None:
        super().__init__(setup, adapters)
        self._parameters = parameters

    @abstractmethod
    def _traced(self) -> Sequence[Planned]:
        """With the one that was used last at the end."""

    @property
    def graph(self) -> Graph:
        return self._traced()[-1].plans.graph

    def input_types(self) -> Mapping[str, TensorType]:
        return merged_types([each.trace.input_types for each in self._traced()])

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._traced()[-1].trace.output_names

    def output_types(self) -> Mapping[str, TensorType | None]:
        def types(each: Planned) -> dict[str, TensorType]:
            found = each.plans.output_types()
            return {name: x for name in each.trace.output_names if (x := found[name])}

        return merged_types(list(map(types, self._traced())))

    def by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        return self._parameters.by_name(positional, named)

    def are_arguments(self, given: Mapping[Any, Any]) -> bool:
        first = self._parameters.name_at(0)
        return not given or first in given or given.keys() <= self.input_types().keys()

    def source_graphs(self) -> list[Graph]:
        return [each.trace.graph for each in self._traced()]

    def saved(self) -> Traces:
        traces = tuple(x.trace.with_graph(x.plans.graph) for x in self._traced())
        if not traces:
            raise InputError("nothing has been traced yet: call the model, or `plan` it, first")
        return Traces(self._parameters, traces)
