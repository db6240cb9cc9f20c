"""The one interface between a `Model` and the kind of source that it was compiled from."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.frontends.tracing.calls import Traces
from mlx_kiln.ir import Graph, TensorType
from mlx_kiln.ir.types import Value
from mlx_kiln.model.plans import Plans, Shapes
from mlx_kiln.model.results import described
from mlx_kiln.model.rivals import COMPILED, OURS, PLAIN, Rivals, file_port
from mlx_kiln.model.setup import Setup
from mlx_kiln.passes.specialise import Stage
from mlx_kiln.report.plan import Plan, Verdict
from mlx_kiln.runtime.inputs import as_arrays
from mlx_kiln.weights.adapters import Adapter

Adapters = Mapping[str, Adapter]
Arguments = Mapping[str, Any]
"""A call's arguments, by their parameters' names."""


class Runner(ABC):
    """Runs, plans, changes and saves one source. `Model` checks the user's input, and asks this."""

    keeps_floats = False
    """Whether a weight takes the float type of an MLX array that it is updated with."""

    def __init__(self, setup: Setup, adapters: Adapters) -> None:
        self.setup, self.adapters = setup, adapters
        self.lock = threading.RLock()
        """Held while weights or adapters change."""

    @abstractmethod
    def call(self, positional: Sequence[Any], named: Arguments) -> Any: ...

    @abstractmethod
    def run(self, inputs: Arguments) -> dict[str, mx.array]: ...

    @abstractmethod
    def by_name(self, positional: Sequence[Any], named: Arguments) -> dict[str, Any]: ...

    def are_arguments(self, given: Mapping[Any, Any]) -> bool:
        """Whether a dict holds arguments by name, as against being the first argument."""
        return True

    @property
    def name(self) -> str:
        return "model"

    @abstractmethod
    def segments(self, given: Arguments) -> list[tuple[Plans, Shapes]]:
        """The plans that such a call would run, in order. A shape may stand for an array."""

    def planned(self, given: Arguments) -> tuple[list[Compiled], tuple[str, ...]]:
        """The stages that would run, and the nodes whose values the later ones wait for."""
        parts = [plans.planned(shapes) for plans, shapes in self.segments(given)]
        return [stage for stages, _ in parts for stage in stages], parts[-1][1]

    def annotated(self, plan: Plan) -> Plan:
        """The plan that was last asked for, with what else runs in such a call."""
        verdict = self.verdict()
        return replace(plan, left=self.left(), runs=verdict.is_for_the_plan, why=verdict.reason)

    def left(self) -> tuple[str, ...]:
        """A sentence for each part of the last call that no plan runs."""
        return ()

    def verdict(self) -> Verdict:
        """Whether the plans that were last asked for are what such a call runs."""
        return Verdict()

    @property
    def is_racing(self) -> bool:
        """Whether calls like the last are still being timed against MLX."""
        return False

    @abstractmethod
    def rivals(self, positional: Sequence[Any], named: Arguments) -> Rivals:
        """This call by the model, and as it would be made without it. It has been planned."""

    @abstractmethod
    def needing_float32(self, sample: Arguments) -> dict[str, str]:
        """The nodes that fail in half precision on these arguments, each with the reason."""

    @abstractmethod
    def input_types(self) -> Mapping[str, TensorType]: ...

    @abstractmethod
    def output_types(self) -> Mapping[str, TensorType | None]: ...

    @abstractmethod
    def weight_types(self) -> dict[str, TensorType]: ...

    def assignable_types(self) -> dict[str, TensorType]:
        """The weights, and any further names by which `assign` knows them."""
        return self.weight_types()

    def source_graphs(self) -> list[Graph]:
        """The graphs in which adapters find their layers, without the adapters."""
        return []

    @abstractmethod
    def assign(self, values: Mapping[str, Value]) -> None:
        """Replace weights with values that have been checked."""

    @abstractmethod
    def adapt(self, adapters: Adapters) -> None:
        """Use these adapters from now on, or raise and change nothing."""

    @abstractmethod
    def saved(self) -> Graph | Traces:
        """What a .kiln file holds of the source, with the weights and adapters in use."""

    @abstractmethod
    def with_setup(self, setup: Setup) -> Runner:
        """The same source under other options."""

    @property
    def is_static(self) -> bool:
        return all(type_.is_static for type_ in self.input_types().values())

    def description(self) -> str:
        inputs, outputs = (
            ", ".join(map(str, described(types).values()))
            for types in (self.input_types(), self.output_types())
        )
        return f"({inputs}) -> ({outputs}); {len(self.weight_types())} weights"


class FileRunner(Runner):
    """A runner for a file, where one graph serves a whole call. The command line uses these."""

    @property
    @abstractmethod
    def output_names(self) -> tuple[str, ...]: ...

    @abstractmethod
    def bound(self, given: Arguments) -> tuple[Plans, Arguments]:
        """The plans that serve these arguments, and the inputs of their graph."""

    @abstractmethod
    def shaped(self, given: Arguments) -> tuple[Plans, Shapes]:
        """Like `bound`, where a shape may stand for an array."""

    def segments(self, given: Arguments) -> list[tuple[Plans, Shapes]]:
        return [self.shaped(given)]

    def needing_float32(self, sample: Arguments) -> dict[str, str]:
        plans, inputs = self.bound(sample)
        return plans.needing_float32(inputs)

    def on_stock(self) -> FileRunner:
        """The same model in MLX's own ops, with which this one is compared."""
        stock = self.with_setup(Setup(self.setup.options.on_stock()))
        assert isinstance(stock, FileRunner)
        return stock

    def rivals(self, positional: Sequence[Any], named: Arguments) -> Rivals:
        """A file has no code of its own, so it is compared with a port."""
        given, stock = self.by_name(positional, named), self.on_stock()
        plans, inputs = self.bound(given)
        arrays = dict(zip(plans.types, as_arrays(inputs, plans.types), strict=True))
        port = partial(file_port, stock.bound(given)[0], arrays, stock.setup.options)
        return {
            OURS: partial(plans.run, arrays),
            PLAIN: port(is_compiled=False),
            COMPILED: port(is_compiled=True),
        }

    def stages(self, given: Arguments) -> Iterator[tuple[Stage, Compiled, list[mx.array]]]:
        """Each stage of a run, with its inputs."""
        plans, inputs = self.bound(given)
        return plans.stages(inputs)
