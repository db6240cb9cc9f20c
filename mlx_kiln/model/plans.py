"""One graph as a frontend made it, compiled for each set of shapes that it is given."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import mlx.core as mx

from mlx_kiln.compiler.autodiff.gradients import Gradient
from mlx_kiln.compiler.autodiff.transforms import frozen_inputs
from mlx_kiln.compiler.calibration import needing_float32
from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.float32_names import authors_names, users_names
from mlx_kiln.compiler.shared_limit import share_limit
from mlx_kiln.frontends.mlx.stand_ins import apart_from_capture
from mlx_kiln.ir import Constant, Graph, Shape, TensorType
from mlx_kiln.ir.bulk import building_in_bulk
from mlx_kiln.ir.constant import relied_on
from mlx_kiln.ir.facts import Facts, recording
from mlx_kiln.ir.substitution import Substitution, substitution_between
from mlx_kiln.ir.tracing import is_under_a_transform, reading_values
from mlx_kiln.model.recent import Recent
from mlx_kiln.model.setup import Setup
from mlx_kiln.passes.specialise import Stage, specialise
from mlx_kiln.runtime.inputs import as_arrays, static_types
from mlx_kiln.runtime.pacing import reporting_to

Shapes = Mapping[str, Sequence[int]]
_CACHED_STAGES = 256


class _First(NamedTuple):
    """The first stage for some shapes, and what it relies on of the weights' values."""

    stage: Stage
    compiled: Compiled
    facts: Facts

    def substituted(self, substitution: Substitution) -> _First | None:
        facts = None if self.stage.rest else substitution.facts(self.facts)
        if not (facts and (compiled := self.compiled.substituted(substitution))):
            return None
        stage = replace(self.stage, graph=substitution.graph(self.stage.graph))
        return _First(stage, compiled, facts)


class Plans:
    """Its graph never changes, so a run that holds it sees one set of weights throughout."""

    def __init__(self, graph: Graph, setup: Setup) -> None:
        self.graph, self.types, self._setup = graph, graph.input_types, setup
        options = setup.options
        self.wide_names = authors_names(graph) if options.precision != "source" else {}
        if options.keep_float32:
            self.wide_names |= users_names(graph, options.keep_float32, not setup.is_in_parts)
        self._compile = partial(setup.compiled, graph, self.wide_names)
        self._halve = partial(setup.halves, self.wide_names)
        self._gradients = WeakKeyDictionary[Compiled, Gradient]()
        self._is_differentiated = False
        """Whether the last run was inside a transform."""
        self._first: Recent[tuple[Shape, ...], _First] = Recent(lambda first: [first.compiled])
        self._later = lru_cache(_CACHED_STAGES)(self._compile)

    @building_in_bulk()
    def for_graph(self, graph: Graph) -> Plans:
        """If only weights differ, every plan is kept that does not rely on their old values."""
        if graph is self.graph:
            return self
        plans = type(self)(graph, self._setup)
        if self._setup.history is None and (
            substitution := substitution_between(self.graph, graph)
        ):
            for shapes, first in self._first.items():
                if kept := first.substituted(substitution):
                    plans._first.put(shapes, kept)
        return plans

    @property
    def first_stages(self) -> list[Compiled]:
        return [first.compiled for _, first in self._first.items()]

    def live_weights(self) -> set[Constant]:
        """Return the weights of which nothing is kept, so that a run sees any write to them."""
        firsts = [first for _, first in self._first.items()]
        if len(firsts) != 1 or firsts[0].stage.rest:
            return set()
        return firsts[0].compiled.program.never_copied - relied_on(firsts[0].facts)

    def _first_stage(self, shapes: tuple[Shape, ...]) -> _First:
        if found := self._first.get(shapes):
            return found
        types = static_types(dict(zip(self.types, shapes, strict=True)), self.types)
        with recording(facts := Facts()), building_in_bulk():
            stage = specialise(self.graph, types)
            return self._first.put(shapes, _First(stage, self._compile(stage), facts))

    def planned(self, shapes: Shapes) -> tuple[list[Compiled], tuple[str, ...]]:
        """The stages that can be planned without running, and the nodes that the rest waits on."""
        types = static_types(shapes, self.types)
        stage, compiled, _ = self._first_stage(tuple(type_.shape for type_ in types.values()))
        parts = [compiled]
        while stage.rest and (following := stage.rest.assumed_stage()):
            stage = following
            parts.append(self._later(stage))
        gradients = map(self._gradients.get, parts if self._is_differentiated else ())
        for index, gradient in reversed(list(enumerate(gradients))):
            if gradient and gradient.last_halves:
                parts[index : index + 1] = gradient.last_halves.stages
        return parts, stage.rest.waiting if stage.rest else ()

    @cached_property
    def storage_orders(self) -> tuple[dict[int, Shape], dict[int, Shape]]:
        """Of a static graph's inputs and of its outputs, as far as they are known in advance."""
        stage, compiled, _ = self._first_stage(tuple(x.shape for x in self.types.values()))
        return compiled.program.input_orders, {} if stage.rest else compiled.program.output_orders

    def planned_again(
        self, shapes: Shapes, setup: Setup
    ) -> tuple[list[Graph], list[Compiled], tuple[str, ...]]:
        """Like `planned`, with another setup, and after the graphs that the stages start from."""
        if not self._is_differentiated:
            return [self.graph], *type(self)(self.graph, setup).planned(shapes)
        halves = [stage.solution for stage in self.planned(shapes)[0]]
        return [x.whole for x in halves], list(map(setup.half_again, halves)), ()

    def run(self, inputs: Mapping[str, Any]) -> list[mx.array]:
        frozen: list[mx.array] = []
        with apart_from_capture(inputs), reporting_to(self._setup.progress):
            with reading_values(
                "this call cannot run under mx.compile or mx.vmap, since it reads values: "
                "a shape depends on the data, an index has to be checked, or an input is converted"
            ):
                last = deque(self.stages(inputs, frozen.extend), maxlen=1).pop()
            return mx.depends(self._run(*last), frozen) if frozen else self._run(*last)

    def _run(self, stage: Stage, compiled: Compiled, arrays: list[mx.array]) -> list[mx.array]:
        self._is_differentiated = is_under_a_transform()
        if not self._is_differentiated:
            return compiled.run(arrays)
        if compiled not in self._gradients:
            self._gradients[compiled] = Gradient.of(stage.graph, self._setup.options, self._halve)
        return self._gradients[compiled].run(compiled.run, arrays)

    def stages(
        self, inputs: Mapping[str, Any], freeze: Callable[[list[mx.array]], None] = lambda _: None
    ) -> Iterator[tuple[Stage, Compiled, list[mx.array]]]:
        """Each stage with its inputs. To reach one, it runs the one before."""
        arrays = as_arrays(inputs, self.types)
        stage, compiled, _ = self._first_stage(tuple(array.shape for array in arrays))
        yield stage, compiled, arrays
        while stage.rest:
            freeze(frozen_inputs(stage.graph, arrays, stage.rest))
            stage, arrays = stage.rest.resume(self._run(stage, compiled, arrays))
            compiled = self._later(stage)
            yield stage, compiled, arrays

    def output_types(self) -> dict[str, TensorType | None]:
        """Exact if they follow from the inputs' types; else as the source declares them."""
        if all(type_.is_static for type_ in self.types.values()):
            stage = specialise(self.graph, self.types)
            if not stage.rest:
                types = (output.type for output in stage.graph.outputs)
                return dict(zip(self.graph.output_names, types, strict=True))
        return {name: self.graph.notes.output_types.get(name) for name in self.graph.output_names}

    def needing_float32(self, inputs: Mapping[str, Any]) -> dict[str, str]:
        options, arrays = self._setup.options, as_arrays(inputs, self.types)
        shapes = {name: x.shape for name, x in zip(self.types, arrays, strict=True)}
        stage = specialise(self.graph, static_types(shapes, self.types))
        device = options.device.with_settings(wide_names=self.wide_names)
        return needing_float32(stage, arrays, device, options.disable)


def fit_together(segments: Iterable[Plans]) -> None:
    """Keep a call's segments within the memory limit, if there is one."""
    limited = dict.fromkeys(x for x in segments if x._setup.options.memory_limit is not None)
    share_limit(stage for plans in limited for stage in plans.planned({})[0])
