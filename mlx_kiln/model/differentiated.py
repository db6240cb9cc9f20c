"""A call of an MLX function inside `mx.grad`. Plans run both it and MLX's own gradient of it.

The code runs once, inside a gradient of ours. That gives the lazy graphs of both passes, with
stand-ins for the cotangents, which arrive only later.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from mlx_kiln.errors import InputError, KilnError, UnsupportedError
from mlx_kiln.frontends.mlx.holdings import Original, arrays_within
from mlx_kiln.frontends.mlx.importer import obstacle_in
from mlx_kiln.frontends.mlx.module_calls import ModuleListener
from mlx_kiln.frontends.mlx.outline import outline_of
from mlx_kiln.frontends.mlx.stand_ins import Cause, listening
from mlx_kiln.frontends.mlx.tape import (
    Tape,
    evaluated,
    frozen,
    has_a_traced_leaf,
    identities,
    primitive_counts,
    scalars_in,
    those_evaluated,
)
from mlx_kiln.ir.bulk import building_in_bulk
from mlx_kiln.ir.tracing import is_traced
from mlx_kiln.ir.transforms import Arrays, Cotangents, detached, with_gradient
from mlx_kiln.ir.types import to_numpy
from mlx_kiln.model.gradient_plans import GivenGradientPlans
from mlx_kiln.model.plans import Plans
from mlx_kiln.model.segments import Segments
from mlx_kiln.model.setup import Setup

_LEFT_TO_MLX = ("Copy", "StopGradient", "ScaledDotProductAttention")
"""A traced array that we did not find, and the primitives whose gradients a tape does not show."""


class _Building(ModuleListener):
    """Notes the arrays that the code assigns to, and lets it evaluate only what it reads."""

    skips_eval = True

    def __init__(self) -> None:
        super().__init__()
        self.has_read = False
        """Whether MLX has had to compute a part of the forward pass."""
        self.assigned: list[weakref.ref[mx.array]] = []

    def end_segment(self, arrays: Sequence[mx.array], cause: Cause = "eval") -> None:
        self.has_read |= cause == "read" and any(map(is_traced, arrays))

    def note_assignment(self, array: mx.array) -> None:
        self.assigned.append(weakref.ref(array))


class _LeftToMlxError(Exception):
    """Ends our gradient before it has touched the graph, which is then the code's own."""


@dataclass
class _Call:
    code: Callable[[], Any]
    modules: Mapping[str, Module]
    traced: list[mx.array]
    """The arrays that the caller's transform is tracing."""
    listener: _Building = field(default_factory=_Building)
    result: Any = None
    outputs: list[mx.array] = field(default_factory=list)
    """The arrays in the result that depend on those."""
    primals: list[mx.array] = field(default_factory=list)
    seeds: list[mx.array] = field(default_factory=list)
    """What stands in for each output's cotangent; for an integer one, a number."""

    def loss(self, primals: list[mx.array]) -> mx.array:
        """Run the code on the primals. Like seeds, they have a first axis, so none is a scalar."""
        self.primals = list(map(frozen, primals))
        touched = self._run([x.squeeze(0) for x in primals])
        self.outputs = list(
            {id(x): x for x in arrays_within([self.result]) if id(x) in touched}.values()
        )
        keeps_state = touched.keys() - set(map(id, self.outputs))
        if keeps_state or not self.outputs or not _is_all_in_view(self.outputs, primals):
            raise _LeftToMlxError
        self.seeds = [mx.contiguous(mx.zeros((1, *x.shape), x.dtype)) for x in self.outputs]
        mx.eval(self.seeds)
        pairs = zip(self.outputs, self.seeds, strict=True)
        terms = ((x * seed.squeeze(0)).sum() for x, seed in pairs if _is_float(x))
        return sum((x.astype(mx.float32) for x in terms), mx.array(0.0))

    def _run(self, values: Arrays) -> dict[int, mx.array]:
        """Return every traced array that the code has made or changed and that is still alive."""
        before = list(map(frozen, self.traced))
        with building_in_bulk():
            gc.collect(0)  # so that the youngest generation has only what the code makes
            collections = gc.get_stats()
            for array, value in zip(self.traced, values, strict=True):
                array[()] = value
            try:
                with listening(self.listener):
                    self.listener.follow(self.modules)
                    self.result = self.code()
            finally:
                assigned = {id(x): x for ref in self.listener.assigned if (x := ref()) is not None}
                for array, value in zip(self.traced, before, strict=True):
                    if id(array) not in assigned:
                        array[()] = value
            young = {id(x): x for x in gc.get_objects(0) if type(x) is mx.array}
        is_lost = gc.get_stats() != collections or self.listener.has_read
        if is_lost or not assigned.keys().isdisjoint(map(id, self.traced)):
            raise _LeftToMlxError
        for _, handed in self.listener.handed:
            young.pop(id(handed), None)
        alive = (young | assigned).items()
        return {key: x for key, x in alive if not evaluated([mx.stop_gradient(x)], mx.async_eval)}


class Differentiated:
    """The plans of one source's calls inside a gradient."""

    def __init__(self, original: Original, setup: Setup) -> None:
        self._original, self.segments = original, Segments(setup, GivenGradientPlans)
        self.refusal = ""
        """Why a gradient could not be compiled. All later ones are left to MLX."""

    def call(self, code: Callable[[], Any], given: Mapping[str, Any]) -> tuple[Any, Plans | None]:
        """Return the code's result, and the plans that have served it, if any."""
        holdings = self._original.holdings(given)
        held = {id(x): x for x in arrays_within([given, *self._original.roots()])}.values()
        call = _Call(code, holdings.modules, [x for x in held if _is_float(x) and is_traced(x)])
        inputs = [x[None] for x in call.traced]
        if self.refusal or not inputs or detached(inputs) is None:
            return code(), None
        those_evaluated(scalars_in(held))
        try:
            gradients = mx.grad(call.loss)(inputs)
        except _LeftToMlxError:
            return call.result, None
        mx.eval(call.primals)  # which parts them from the caller's graph, as ours has ended
        try:
            results, plans = self._planned(call, inputs, gradients, given)
        except InputError:
            raise
        except KilnError as error:
            self.refusal, results, plans = str(error), _on_mlx(call, inputs, gradients), None
        for array, result in zip(call.outputs, results, strict=True):
            array[()] = result
        return call.result, plans

    def _planned(
        self, call: _Call, inputs: Arrays, gradients: Arrays, given: Mapping[str, Any]
    ) -> tuple[list[mx.array], Plans]:
        arrays, segments = [*call.outputs, *gradients], self.segments
        if obstacle := obstacle_in(tape := Tape(arrays), arrays):
            raise UnsupportedError(f"its primitive {obstacle} cannot be compiled")
        with segments.lock:
            if not (outline := segments.outline_of(tape)):
                segments.remember(tape, outline := outline_of(tape))
            if len(outline.outputs) < len(arrays):
                raise UnsupportedError("one of its results has been evaluated")
            if not (bound := segments.segment(outline).bound(outline, tape)):
                places = self._original.holdings(given).places
                fixed = {k: x for k, x in places.items() if x.array.ndim and not is_traced(x.array)}
                mx.eval([x.array for x in fixed.values()])
                bound = segments.bind(
                    outline, tape, fixed, lambda: call.listener.owners(arrays, (), outline)
                )
        plans, indices = bound
        assert isinstance(plans, GivenGradientPlans)
        values = [outline.array(tape, index) for index in indices]
        mx.eval(values)
        names = iter(identities([*values, *call.primals, *call.seeds]))
        positions = {next(names): position for position in range(len(values))}
        primals, seeds = ([positions.get(next(names)) for _ in x] for x in (inputs, call.seeds))
        others = [x for i, x in enumerate(values) if i not in (*primals, *seeds)]
        return plans.run_inside([*inputs, *others], primals, seeds), plans


def _is_all_in_view(outputs: Arrays, primals: Arrays) -> bool:
    """Whether a tape shows all that the gradient depends on, and no other traced array."""
    tape = Tape(outputs, primals)
    own = primitive_counts([*outputs, *primals]) - primitive_counts(primals)
    is_complex = any(x.dtype == mx.complex64 for x in (*primals, *outputs))
    if tape.obstacle or is_complex or any(name in own for name in _LEFT_TO_MLX):
        return False
    outline = outline_of(tape)
    read = {outline.names[index] for index in outline.given} - tape.cuts
    return not has_a_traced_leaf(x for name, x in tape.leaves.items() if name in read)


def _on_mlx(call: _Call, inputs: Arrays, gradients: list[mx.array]) -> list[mx.array]:
    """Return the outputs as MLX makes them. Their gradient's graph waits for its seeds' values."""
    seeds = call.seeds

    def refuse(*_: Any) -> NoReturn:
        raise UnsupportedError("this gradient cannot be taken again: call the model once more")

    def pullback(primals: Arrays, cotangents: Cotangents) -> list[mx.array]:
        if not seeds:
            refuse()
        for index, cotangent in cotangents.items():
            memory = np.array(seeds[index].view(mx.uint8), copy=False)
            memory.reshape(-1)[:] = np.frombuffer(to_numpy(cotangent).tobytes(), np.uint8)
        seeds.clear()
        return with_gradient([*primals, *cotangents.values()], gradients, refuse)

    return with_gradient(inputs, list(map(frozen, call.outputs)), pullback)


def _is_float(array: mx.array) -> bool:
    return mx.issubdtype(array.dtype, mx.inexact)
