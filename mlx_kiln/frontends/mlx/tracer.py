"""Traces an MLX module, method or function, and follows the arrays that it holds."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import Context
from functools import cache
from types import FrameType
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module

from mlx_kiln.frontends.mlx.dialect import PREFIX
from mlx_kiln.frontends.mlx.importer import Tape
from mlx_kiln.frontends.mlx.recording import (
    evaluate_unless_traced,
    exported,
    frozen,
    noting_modules,
    recorded,
)
from mlx_kiln.frontends.mlx.user_kernels import user_kernel
from mlx_kiln.frontends.tracing.calls import Call, Trace, UntraceableError
from mlx_kiln.frontends.tracing.forms import Form, taken_apart
from mlx_kiln.frontends.tracing.tracer import Check, Tracer
from mlx_kiln.frontends.tracing.watch import Watch
from mlx_kiln.ir import Constant, DType, Graph, Node, TensorType
from mlx_kiln.ir.constant import SMALL
from mlx_kiln.ir.graph import ancestors, constant_node, constants_of, input_node
from mlx_kiln.ir.table import DIALECT_OPS
from mlx_kiln.ir.tracing import is_from_tracing
from mlx_kiln.ir.types import Value, to_mlx

RANDOM_STATE = "random state"


class TracedWeightsError(UntraceableError):
    """A transform of MLX's is tracing the weights themselves, as `nn.value_and_grad` does."""


class KeepsStateError(UntraceableError):
    """A call changes what the model, or one of its arguments, holds."""


class MlxTracer(Tracer):
    tensor, module, is_mlx = mx.array, Module, True

    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._constants: dict[str, tuple[mx.array, Constant]] = {}

    @staticmethod
    def is_array(value: Any) -> bool:
        """NumPy's integers are more likely sizes, which the function reads, than data."""
        return _is_mlx(value) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")

    def weight_types(self) -> dict[str, TensorType]:
        arrays = {name: place.tensor for name, place in self.watch().places.items()}
        return {name: _type(x, name) for name, x in arrays.items() if x.dtype != mx.complex64}

    def assign(self, values: Mapping[str, Value]) -> None:
        places, arrays = self.watch().places, {name: to_mlx(x) for name, x in values.items()}
        evaluate_unless_traced(arrays)  # work that is still to do belongs to this thread
        for name, array in arrays.items():
            container, key, old = places[name]
            if isinstance(container, tuple | set):
                old[()] = array
                evaluate_unless_traced(old)
            else:
                container[key] = frozen(array)

    def _flat(self, call: Call, arrays: Sequence[mx.array], key: mx.array) -> _Outcome:
        """Run the original as a pure function of the call's arrays and of the random state."""
        inputs = list(map(frozen, arrays))
        positional, named = call.arguments(inputs)
        before = _contents(positional, named)
        with _random_state(key):
            result = self.original(*positional, **named)
            inputs.append(frozen(random_key()))
        if _contents(positional, named) != before:
            raise KeepsStateError("it changes a list or a dict that it is given")
        results: dict[str, mx.array] = {}
        return self.results(result, results), results, inputs

    def trace(self, call: Call, earlier: Trace | None) -> tuple[Trace, Check]:
        watch = self.watch(call)
        held: dict[str, mx.array] = {}
        _hold(watch, held)
        try:
            trace, ran = self._traced(call, watch, held)
        finally:
            live = [watch.places[name].tensor for name in held]
            is_assigned = not _Untouched(live, list(held.values()))()
            for array, old in zip(live, held.values(), strict=True) if is_assigned else ():
                array[()] = old
            has_changed = watch.undo_changes() or is_assigned
        if has_changed:
            raise KeepsStateError("it changes the model's own state")
        # Each array costs a warm call time, so those of an idle part, such as an encoder, are left.
        idle = set(watch.modules.values()) - ran if ran else set()
        used = {constant.name for constant in constants_of(trace.graph)}
        names = [
            name
            for name, array in held.items()
            if name in used or array.size <= SMALL or name.rpartition(".")[0] not in idle
        ]
        is_untouched = _Untouched([watch.places[x].tensor for x in names], [held[x] for x in names])
        return trace, lambda: watch.is_current and is_untouched()

    def _traced(
        self, call: Call, watch: Watch, held: dict[str, mx.array]
    ) -> tuple[Trace, set[str]]:
        """The trace, and the paths of the modules that ran."""
        types = {name: _type(x, name) for name, x in call.arrays.items()}
        types[RANDOM_STATE] = TensorType(DType.u32, (2,))
        placeholders = [mx.zeros(type_.shape, type_.dtype.mlx) for type_ in types.values()]
        seen: list[Any] = []

        def meet(frame: FrameType, first: Any) -> None:
            watch.meet(frame, first)
            if len(watch.places) > len(held):
                Context().run(_hold, watch, held)  # where `mx.eval` is MLX's own

        def function(*arrays: mx.array) -> list[mx.array]:
            with noting_modules(watch.modules, meet) as passed:
                form, results, inputs = self._flat(call, arrays[:-1], arrays[-1])
            for name, array in results.items():
                _type(array, name)
            seen[:] = form, list(results), [path for path, _ in passed]
            # The exporter names no constant, but gives one the same name when it is returned.
            return [*results.values(), *inputs, *held.values(), *(x for _, x in passed)]

        tape = Tape(recorded(function, placeholders))
        (form, names, paths), outputs = seen, iter(tape.outputs)
        results, finals, weights, passed = (
            [value for _, value in zip(part, outputs, strict=False)]
            for part in (names, types, held, paths)
        )
        inputs = list(map(input_node, types, types.values()))
        known = self._weight_nodes(held, weights) | dict(zip(tape.inputs, inputs, strict=True))
        with ExitStack() as stack:
            file = cache(lambda: stack.enter_context(exported(function, placeholders)))
            owners = zip(paths, passed, strict=True)
            nodes = tape.nodes(known, owners, lambda record: user_kernel(record, file()))
        assigned = tuple(i for i, value in enumerate(finals) if value != tape.inputs[i])
        names += [f"{inputs[i].attrs['name']} afterwards" for i in assigned]
        ends = tuple(nodes[value] for value in (*results, *(finals[i] for i in assigned)))
        draws = len(inputs) - 1 in assigned or inputs[-1] in set(ancestors(ends))
        graph = Graph(tuple(inputs if draws else inputs[:-1]), ends, tuple(names))
        _check_primitives(graph)
        return Trace(graph, call.spelling, form, assigned, draws), set(paths)

    def _weight_nodes(self, held: Mapping[str, mx.array], values: Sequence[str]) -> dict[str, Node]:
        """By the exporter's names. It merges equal scalars, so those cannot be told apart."""
        earlier, self._constants = self._constants, {}
        nodes: dict[str, Node] = {}
        for (name, array), value in zip(held.items(), values, strict=True):
            if array.ndim and array.dtype != mx.complex64 and value not in nodes:
                is_same = name in earlier and _count([earlier[name][0], array]) == 1
                pair = earlier[name] if is_same else (array, Constant.borrowed(array, name))
                self._constants[name] = pair
                nodes[value] = constant_node(pair[1])
        return nodes


_Outcome = tuple[Form, dict[str, mx.array], list[mx.array]]
"""The results' form, their arrays, and the inputs and the random state as the call left them."""


def _is_mlx(value: Any) -> bool:
    return isinstance(value, mx.array)


def _type(array: mx.array, name: str) -> TensorType:
    if array.dtype == mx.complex64:
        raise UntraceableError(f"its {name} is complex")
    return TensorType(DType.of(array), array.shape)


def _contents(*values: Any) -> tuple[Form, list[int]]:
    arrays: dict[str, mx.array] = {}
    return taken_apart(values, "", arrays, _is_mlx), list(map(id, arrays.values()))


def random_key() -> mx.array:
    """MLX's global one. Assigning to it sets the state."""
    state: Any = mx.random.state
    key: mx.array = state[0]
    return key


@contextmanager
def _random_state(key: mx.array) -> Iterator[None]:
    before = frozen(random_key())
    random_key()[()] = key  # MLX 0.32.1 cannot assign to `[...]`
    try:
        yield
    finally:
        random_key()[()] = before


def _hold(watch: Watch, held: dict[str, mx.array]) -> None:
    """Adds the present values of the arrays that it lacks."""
    new = {name: place.tensor for name, place in watch.places.items() if name not in held}
    _evaluate(list(new.values()))  # or their random initialisers would be traced
    held.update(zip(new, map(frozen, new.values()), strict=True))


def _evaluate(arrays: list[mx.array]) -> None:
    try:
        # Unlike `eval`, it refuses what mx.grad is tracing, but only in work that is still to do.
        mx.async_eval(mx.depends(mx.array(0), arrays))
    except ValueError as error:
        if is_from_tracing(error):
            raise TracedWeightsError("a transform is tracing its weights") from error
        raise
    mx.eval(arrays)


def _check_primitives(graph: Graph) -> None:
    dialect = (x.op for x in graph.nodes if x.op.startswith(PREFIX))
    if unknown := sorted({op.removeprefix(PREFIX) for op in dialect if op not in DIALECT_OPS}):
        raise UntraceableError(f"its primitive {', '.join(unknown)} cannot be replayed")
    if not graph.outputs:
        raise UntraceableError("it returns no array")


def _count(arrays: Sequence[mx.array]) -> int:
    """Of distinct evaluated values. A drawing of their graph is all that shows their identity."""
    drawing = io.StringIO()
    mx.export_to_dot(drawing, *arrays)
    return drawing.getvalue().count("\n") - 1


class _Untouched:
    """Whether nothing has assigned to some arrays, as `weight += step` does to the same object."""

    def __init__(self, live: list[mx.array], held: list[mx.array]) -> None:
        self._both, self._distinct = [*live, *held], _count(held)

    def __call__(self) -> bool:
        return _count(self._both) == self._distinct
