"""Traces a whole call of an MLX function on arrays with no contents, to be saved in a file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.mlx.holdings import Holdings, arrays_within
from mlx_kiln.frontends.mlx.importer import imported, obstacle_in
from mlx_kiln.frontends.mlx.module_calls import ModuleListener
from mlx_kiln.frontends.mlx.outline import Outline, outline_of
from mlx_kiln.frontends.mlx.stand_ins import Cause, listening
from mlx_kiln.frontends.mlx.tape import Tape, frozen
from mlx_kiln.frontends.tracing.calls import RESULT, Call, Trace
from mlx_kiln.frontends.tracing.forms import Form, fixed_in, taken_apart
from mlx_kiln.ir import Constant, DType, Graph, Node, TensorType
from mlx_kiln.ir.constant import VECTOR
from mlx_kiln.ir.graph import ancestors, constant_node, input_node
from mlx_kiln.ir.tracing import reading_values

RANDOM_STATE = "random state"
_READS_VALUES = (
    "a function that reads an array's values cannot be saved. If they come from an argument, name "
    'it in `static`, as in kiln.compile(function, static=["grid"])'
)


class _Tracing(ModuleListener):
    is_dry = keeps_stop_gradient = True

    def end_segment(self, arrays: Sequence[mx.array], cause: Cause = "eval") -> None:
        """A file holds a call as one graph."""


def is_input(value: Any) -> bool:
    """Whether a file takes an argument as an input. A few NumPy integers are likely sizes."""
    is_data = isinstance(value, np.ndarray) and (value.dtype.kind == "f" or value.size > VECTOR)
    return is_data or isinstance(value, mx.array)


def random_key() -> mx.array:
    """This thread's. Assigning to it sets the state."""
    state: Any = mx.random.state
    key: mx.array = state[0]
    return key


@contextmanager
def keeping_the_random_state() -> Iterator[None]:
    before = frozen(random_key())
    try:
        yield
    finally:
        random_key()[()] = before


def results_of(result: Any, arrays: dict[str, mx.array]) -> Form:
    """Take the arrays out of a result, also from plain objects."""

    def opens(value: Any) -> bool:
        is_plain = hasattr(value, "__dict__") and not (callable(value) or isinstance(value, dict))
        return is_plain and bool(arrays_within([value]))

    return taken_apart(result, RESULT, arrays, lambda x: isinstance(x, mx.array), opens)


def traced(function: Any, call: Call, holdings: Holdings, weights: dict[str, Constant]) -> Trace:
    """`weights` holds the constants of earlier traces, by name, and gains this one's."""
    listener, results = _Tracing(), dict[str, mx.array]()
    mx.eval([place.array for place in holdings.places.values()])
    seen: list[Any] = []

    def run(*placeholders: mx.array) -> mx.array:
        *given, key = map(frozen, placeholders)
        arguments = call.arguments(given)
        before = list(map(id, arrays_within([arguments])))
        with listening(listener), keeping_the_random_state(), reading_values(_READS_VALUES):
            listener.follow(holdings.modules)
            random_key()[()] = key
            form = results_of(function(*arguments[0], **arguments[1]), results)
            seen.extend((form, placeholders, [*given, frozen(random_key())]))
        if list(map(id, arrays_within([arguments]))) != before:
            raise UnsupportedError("a model that keeps state in an argument cannot be saved")
        return placeholders[-1]

    mx.export_function(lambda _: None, run, *call.arrays.values(), frozen(random_key()))
    form, placeholders, finals = seen
    _check_results(form, {**call.arrays, **results})
    arrays = [*results.values(), *finals]
    places = {path: x.array for path, x in holdings.places.items() if x.array.ndim}
    tape = Tape([*arrays, *placeholders, *places.values()])
    if obstacle := obstacle_in(tape, arrays):
        raise UnsupportedError(f"a function with the primitive {obstacle} cannot be saved")
    names = iter(tape.outputs)
    ends, lasts, firsts = ([next(names) for _ in x] for x in (results, finals, placeholders))
    inputs = [
        input_node(name, TensorType(DType.of(x), x.shape))
        for name, x in zip([*call.arrays, RANDOM_STATE], placeholders, strict=True)
    ]
    known = dict(zip(firsts, inputs, strict=True))
    for name, (path, array) in zip(names, places.items(), strict=True):
        if name not in known and array.dtype != mx.complex64:
            known[name] = constant_node(weights.setdefault(path, Constant.borrowed(array, path)))
    assigned = tuple(i for i, name in enumerate(lasts) if name != firsts[i])
    tape.outputs = [*ends, *(lasts[i] for i in assigned)]
    outline = outline_of(tape)
    owners = listener.owners([*results.values(), *(finals[i] for i in assigned)], (), outline)
    outputs = _outputs(tape, outline, known, owners)
    draws = len(inputs) - 1 in assigned or inputs[-1] in set(ancestors(outputs))
    output_names = (*results, *(f"{inputs[i].attrs['name']} afterwards" for i in assigned))
    graph = Graph(tuple(inputs if draws else inputs[:-1]), outputs, output_names)
    return Trace(graph, call.spelling, form, assigned, draws)


def graph_of(function: Callable[..., list[mx.array]], types: Sequence[TensorType]) -> Graph:
    """Return the graph that a function of MLX's ops builds for arguments of these types."""
    inputs = [input_node(f"input{index}", type_) for index, type_ in enumerate(types)]
    seen: list[list[mx.array]] = []

    def run(*placeholders: mx.array) -> mx.array:
        seen.extend((list(placeholders), function(*map(frozen, placeholders))))
        return placeholders[0]

    with mx.stream(mx.cpu):  # where MLX takes every fused op apart, and float64 is allowed
        mx.export_function(lambda _: None, run, *(mx.zeros(x.shape, x.dtype.mlx) for x in types))
    placeholders, results = seen
    tape = Tape([*results, *placeholders], age=0)
    if obstacle := obstacle_in(tape, results):
        raise UnsupportedError(f"the primitive {obstacle} cannot be imported")
    known = dict(zip(tape.outputs[len(results) :], inputs, strict=True))
    del tape.outputs[len(results) :]
    return Graph(tuple(inputs), _outputs(tape, outline_of(tape), known, {}))


def _outputs(
    tape: Tape, outline: Outline, known: Mapping[str, Node], owners: Mapping[int, str]
) -> tuple[Node, ...]:
    """Import the tape's outputs. `known` has the nodes of some of its leaves."""
    by_index = {i: known[name] for i, name in enumerate(outline.names) if name in known}
    made = iter(imported(outline, tape, by_index, owners))
    return tuple(
        next(made)
        if i in outline.outputs
        else known.get(name) or constant_node(Constant.borrowed(tape.leaves[name]))
        for i, name in enumerate(tape.outputs)
    )


def _check_results(form: Form, arrays: Mapping[str, mx.array]) -> None:
    for name, fixed in fixed_in(form, RESULT):
        if isinstance(fixed.value, Iterator) or arrays_within([fixed.value]):
            raise UnsupportedError(f"its {name}, a {type(fixed.value).__name__}, cannot be saved")
    for name in (name for name, x in arrays.items() if x.dtype == mx.complex64):
        raise UnsupportedError(f"its {name} is complex, and so cannot be saved")
