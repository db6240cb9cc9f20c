"""A traced model from a .kiln file. It takes the calls that were traced, and no others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import InputError
from mlx_kiln.frontends.mlx.tracer import RANDOM_STATE, is_input, random_key
from mlx_kiln.frontends.tracing.calls import Call, Trace, Traces
from mlx_kiln.frontends.tracing.forms import put_together
from mlx_kiln.ir import Graph, TensorType
from mlx_kiln.ir.types import Value, merged_types
from mlx_kiln.model.pickling import packed_setup, packed_source, unpacked_setup, unpacked_source
from mlx_kiln.model.plans import Plans, Shapes
from mlx_kiln.model.runner import Adapters, FileRunner, Runner
from mlx_kiln.model.setup import Setup
from mlx_kiln.weights.adapters import adapted
from mlx_kiln.weights.names import own_weights
from mlx_kiln.weights.values import updated


@dataclass(frozen=True)
class _Planned:
    """A trace, and the plans of its graph with the adapters in use."""

    trace: Trace
    plans: Plans

    @staticmethod
    def of(trace: Trace, setup: Setup, adapters: Adapters, earlier: _Planned | None) -> _Planned:
        graph = adapted(trace.graph, adapters.values())
        return _Planned(trace, earlier.plans.for_graph(graph) if earlier else Plans(graph, setup))

    def inputs(self, arrays: Iterable[Any]) -> dict[str, Any]:
        inputs = dict(zip(self.trace.input_types, arrays, strict=True))
        return inputs | {RANDOM_STATE: random_key()} if self.trace.draws else inputs

    def outputs(self, arrays: Iterable[Any]) -> list[mx.array]:
        """Runs it, with the effects of the original on its arguments and on the random state."""
        inputs = self.inputs(arrays)
        given = list(inputs.values())
        if any(sum(x is given[index] for x in given) > 1 for index in self.trace.assigned):
            raise InputError("the model assigns to an array that it is given twice")
        outputs = self.plans.run(inputs)
        for index in reversed(self.trace.assigned):
            if isinstance(given[index], mx.array):
                given[index][()] = outputs[-1]
            outputs = outputs[:-1]
        return outputs

    def result(self, arrays: Iterable[Any]) -> Any:
        return put_together(self.trace.results, iter(self.outputs(arrays)))


class SavedRunner(FileRunner):
    def __init__(self, source: Traces, setup: Setup, adapters: Adapters) -> None:
        super().__init__(setup, adapters)
        self._parameters = source.parameters
        self._all = [_Planned.of(trace, setup, adapters, None) for trace in source.traces]

    def call(self, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
        given = self.by_name(positional, named)
        for is_array in (is_input, _is_array):
            call = self._parameters.call(given, is_array)
            if fitting := self._spelt_as(call):
                break
        planned = self._only(fitting, call.arrays)
        return planned.result(call.arrays[name] for name in planned.trace.input_types)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, mx.array]:
        planned = self._only(self._all, inputs)
        outputs = planned.outputs(inputs[name] for name in planned.trace.input_types)
        return dict(zip(planned.trace.output_names, outputs, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (packed_source(self._source), packed_setup(self.setup), self.adapters)

    @property
    def _source(self) -> Traces:
        return Traces(self._parameters, tuple(each.trace for each in self._all))

    def _spelt_as(self, call: Call) -> list[_Planned]:
        spelling = call.spelling
        return [each for each in self._all if each.trace.arguments == spelling]

    def _only(
        self, among: Sequence[_Planned], given: Mapping[str, Any], whole: bool = True
    ) -> _Planned:
        """The trace for these arrays or shapes. Of several, the one for their element types."""
        shapes = {
            name: tuple(np.shape(x) if whole and not _is_array(x) else _shape(x))
            for name, x in given.items()
        }

        def fits(types: Mapping[str, TensorType]) -> bool:
            has_all = not whole or types.keys() == shapes.keys()
            return has_all and all(x in types and types[x].shape == shapes[x] for x in shapes)

        def has_types(each: _Planned) -> bool:
            types = each.trace.input_types
            return all(types[name].dtype.numpy.name == _type_name(x) for name, x in given.items())

        fitting = [each for each in among if fits(each.trace.input_types)]
        fitting = list(filter(has_types, fitting)) or fitting
        if len(fitting) == 1:
            return fitting[0]
        problem = "several traces fit, so give every argument" if fitting else "it was not traced"
        calls = "".join(f"\n  {_spelt(each.trace)}" for each in self._all)
        raise InputError(f"for inputs of {shapes}, {problem}. The saved model takes:{calls}")

    def by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        return self._parameters.by_name(positional, named)

    def are_arguments(self, given: Mapping[Any, Any]) -> bool:
        return self._parameters.are_in(given, self.input_types())

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._all[-1].trace.output_names

    def input_types(self) -> Mapping[str, TensorType]:
        return merged_types([each.trace.input_types for each in self._all])

    def output_types(self) -> Mapping[str, TensorType | None]:
        def types(each: _Planned) -> dict[str, TensorType]:
            found = each.plans.output_types()
            return {name: x for name in each.trace.output_names if (x := found[name])}

        return merged_types(list(map(types, self._all)))

    def source_graphs(self) -> list[Graph]:
        return [each.trace.graph for each in self._all]

    def saved(self) -> Traces:
        traces = tuple(each.trace.with_graph(each.plans.graph) for each in self._all)
        return Traces(self._parameters, traces)

    def weight_types(self) -> dict[str, TensorType]:
        return {name: weight.type for name, weight in own_weights(self.source_graphs()).items()}

    def bound(self, given: Mapping[str, Any]) -> tuple[Plans, Mapping[str, Any]]:
        planned = self._only(self._all, given)
        return planned.plans, planned.inputs(given[name] for name in planned.trace.input_types)

    def shaped(self, given: Mapping[str, Any]) -> tuple[Plans, Shapes]:
        types = self.input_types()
        others = {name: x for name, x in given.items() if name not in types}
        call = self._parameters.call(others, _is_array)
        spelling = call.spelling.items()
        fitting = [each for each in self._all if spelling <= each.trace.arguments.items()]
        shapes = {name: x for name, x in given.items() if name in types} | dict(call.arrays)
        return (self._only(fitting, shapes, whole=False) if given else self._all[-1]).plans, {}

    def assign(self, values: Mapping[str, Value]) -> None:
        pairs = zip(self._all, updated(self.source_graphs(), values), strict=True)
        self._all = [
            _Planned.of(each.trace.with_graph(graph), self.setup, self.adapters, each)
            for each, graph in pairs
        ]

    def adapt(self, adapters: Adapters) -> None:
        self._all = [_Planned.of(each.trace, self.setup, adapters, each) for each in self._all]
        self.adapters = adapters

    def with_setup(self, setup: Setup) -> Runner:
        return SavedRunner(self._source, setup, self.adapters)


def _is_array(value: Any) -> bool:
    return isinstance(value, mx.array | np.ndarray) or hasattr(value, "detach")


def _shape(value: Any) -> Any:
    return getattr(value, "shape", value)


def _type_name(value: Any) -> str:
    return str(getattr(value, "dtype", "")).rpartition(".")[2]


def _spelt(trace: Trace) -> str:
    types = trace.input_types
    arguments = (f"{name}={types.get(name, text)}" for name, text in trace.arguments.items())
    nested = (f"{name}={type_}" for name, type_ in types.items() if name not in trace.arguments)
    return ", ".join((*arguments, *nested))


def _unpickled(source: bytes, setup: tuple[Any, Any], adapters: Adapters) -> Runner:
    return SavedRunner(unpacked_source(source), unpacked_setup(*setup), adapters)
