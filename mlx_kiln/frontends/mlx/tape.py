"""Reads the lazy graph behind some MLX arrays, and leaves it as it is."""

from __future__ import annotations

import io
import math
import operator
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from functools import cache
from itertools import chain, repeat
from typing import Any

import mlx.core as mx

Record = dict[str, Any]
"""What MLX's exporter says of one primitive: its name, arguments, inputs and outputs."""

REPLACE = 4
"""MLX's number for an update that overwrites, as against one that adds or multiplies."""
PRODUCTS = ("Matmul", "AddMM", "QuantizedMatmul", "GatherMM", "GatherQMM")
MOVES = {"Broadcast", "Concatenate", "Depends", "ExpandDims", "Flatten", "Full", "Pad", "Reshape"}
MOVES |= {"Slice", "SliceUpdate", "Split", "Squeeze", "Transpose", "Unflatten"}
_WITH_OFFSETS = {"Slice", "SliceUpdate", "Arange"}
_MULTIPLIES_PER_ELEMENT = 20
"""Reading and writing an element takes a GPU about as long as this many multiplies."""
_STACK_BYTES = 2**29
"""The exporter recurses, and a usual stack overflows on a chain of 50,000 primitives."""
_SHALLOW_SECONDS = 0.005
"""A graph that was built so quickly is far shorter, and is read without waking another thread."""
_PREAMBLE = 4
"""The exporter's records before the first primitive's."""
_ROOT, _UNUSED = mx.array([0]), mx.array(0)


class Tape:
    """The primitives that MLX has still to run for some arrays, operands first.

    Values have the exporter's names, which are equal for graphs of equal structure. The exporter
    merges equal scalars and equal primitives, and drops `Copy` and `StopGradient`.
    """

    def __init__(
        self,
        arrays: Sequence[mx.array],
        cuts: Sequence[mx.array] = (),
        age: float = math.inf,
        likely: Sequence[Record] = (),
    ) -> None:
        """`cuts` are taken as leaves, although MLX has not evaluated them.

        `age` is at least the number of seconds that it took to build the graph. A record that
        equals its `likely` one is dropped for it at once, while comparing and freeing are cheap.
        """
        records: list[Record] = []
        new: list[Record] = []
        expected = chain(repeat({}, _PREAMBLE), likely, repeat({}))

        def keep(record: Record) -> None:
            if (known := next(expected)) != record:
                new.append(known := record)
            records.append(known)

        self.has_gradient = False
        """Whether the code that built it is known to have taken one."""
        self.obstacle = ""
        """The primitive that the exporter stopped at, if any. Then only `primitives` is known."""
        try:
            export(keep, [*arrays, *cuts], age)
        except ValueError as error:
            self.obstacle = str(error).rpartition(" primitive ")[2]
        names = [] if self.obstacle else [name for name, *_ in records.pop()["inputs"][1:]]
        self.outputs: list[str] = names[: len(arrays)]
        self.primitives = records[_PREAMBLE:]
        self.leaves: dict[str, mx.array] = dict(records[3]["constants"][1:])
        cut = dict(zip(names[len(arrays) :], cuts, strict=False))
        self.cuts = set(cut)
        self.unknown = cut.keys() - self.leaves.keys()
        """The leaves whose values cannot be read."""
        self.leaves |= cut
        self.offsets: dict[str, Any] = {}
        """Where each slice or range starts, by its result. Its record says only how long it is."""
        for record in new[_PREAMBLE:]:
            if record["name"] in _WITH_OFFSETS and (offset := _offset(record)) is not None:
                self.offsets[record["outputs"][0][0]], record["arguments"] = offset, None

    def without_arrays(self) -> Tape:
        bare = copy(self)
        bare.leaves = {}
        return bare

    def has_structure_of(self, other: Tape) -> bool:
        has_ends = self.outputs == other.outputs and self.unknown == other.unknown
        return has_ends and self.primitives == other.primitives


def _offset(record: Record) -> tuple[Any, ...] | None:
    arguments = record["arguments"]
    if record["name"] == "Arange":
        return tuple(arguments) if record["outputs"][0][1] != (0,) else None
    *how, starts, _, steps = arguments
    return tuple(starts) if set(steps) == {1} and how in ([], [REPLACE]) else None


def export(destination: Any, arrays: Sequence[mx.array], age: float = math.inf) -> None:
    """Send the graph behind the arrays to a callback or a file."""
    # The exporter rewires what it is given, so it gets only a root of our own.
    with mx.stream(mx.cpu):  # where float64 is allowed
        root = mx.depends(_ROOT, list(arrays))
    run = operator.call if age < _SHALLOW_SECONDS else _on_a_deep_stack
    run(mx.export_function, destination, lambda _: root, _UNUSED)


def primitive_counts(arrays: Sequence[mx.array]) -> Counter[str]:
    """Count the primitives behind some arrays by name, those that a tape drops or refuses too."""
    _on_a_deep_stack(mx.export_to_dot, drawing := io.StringIO(), *arrays)
    return Counter(re.findall(r'label ="([^"]*)"', drawing.getvalue()))


def is_differentiated(arrays: Sequence[mx.array]) -> bool:
    """Whether the arrays may depend on what `mx.grad` or `mx.jvp` is tracing.

    Those mark a lazy array by a `Copy`, and an evaluated one by a flag that `async_eval` refuses.
    """
    if primitive_counts(arrays)["Copy"]:
        return True
    return has_a_traced_leaf(Tape(arrays).leaves.values())


def has_a_traced_leaf(leaves: Iterable[mx.array]) -> bool:
    known = [leaf for leaf in leaves if evaluated([leaf])]
    with mx.stream(mx.cpu):
        return not evaluated([mx.depends(_ROOT, known)], mx.async_eval)


def evaluated(arrays: list[Any], evaluate: Callable[[Any], None] = mx.eval) -> bool:
    """Try to evaluate. MLX refuses a transform's placeholders, and another thread's work."""
    with suppress(ValueError, RuntimeError):
        evaluate(arrays)
        return True
    return False


def those_evaluated(arrays: list[mx.array]) -> list[mx.array]:
    """Evaluate those that can be, and return them."""
    return arrays if not arrays or evaluated(arrays) else [x for x in arrays if evaluated([x])]


def scalars_in(arrays: Iterable[mx.array]) -> list[mx.array]:
    """Return those with no axis, as they are now.

    Evaluate them before a tape is read: the exporter may crash if one gets ready meanwhile.
    """
    return [frozen(x) for x in arrays if not x.ndim]


@cache
def _reader(process: int) -> ThreadPoolExecutor:
    """A thread with a deep stack. A forked process needs its own."""
    reader, usual = ThreadPoolExecutor(1, "kiln"), threading.stack_size(_STACK_BYTES)
    reader.submit(int)
    threading.stack_size(usual)
    return reader


def _on_a_deep_stack(function: Callable[..., None], *arguments: Any) -> None:
    _reader(os.getpid()).submit(function, *arguments).result()


def identities(arrays: Sequence[mx.array]) -> list[str]:
    """A name for each evaluated array. Two have one name if they are the same value to MLX."""
    records: list[Record] = []
    mx.export_function(records.append, lambda _: [_ROOT, *arrays], _UNUSED)
    return [name for name, *_ in records[2]["outputs"][1:]]


def recogniser(arrays: Sequence[mx.array]) -> Callable[[Iterable[mx.array]], bool]:
    """Return a test for these distinct values in this order, which is faster than `identities`."""
    named = {f"_{position}": x for position, x in enumerate(arrays)}

    def drawn(some: Iterable[mx.array]) -> str:
        mx.export_to_dot(drawing := io.StringIO(), *some, _ROOT, **named)
        return drawing.getvalue()

    expected = drawn(arrays)
    return lambda others: drawn(others) == expected


def frozen(array: mx.array) -> mx.array:
    """Another object for the same value, which a later assignment to `array` leaves as it is."""
    return array.astype(array.dtype)


def multiplies_of(name: str, operands: Sequence[Sequence[int]], result: Sequence[int]) -> int:
    """Those of a primitive's products, from its shapes."""
    if name == "Convolution":
        return math.prod(result) * math.prod(operands[1][1:])
    if name == "ScaledDotProductAttention":
        return 2 * math.prod(result) * operands[1][-2]
    return math.prod(result) * operands[0][-1] if name in PRODUCTS else 0


def work_of(primitives: Iterable[Record], per_element: int = _MULTIPLIES_PER_ELEMENT) -> int:
    """A rough cost, in multiplies, for comparing one part of a call with another."""
    total = 0
    for record in primitives:
        name, shapes = record["name"], [shape for _, shape, _ in record["inputs"]]
        size = math.prod(result := record["outputs"][0][1])
        total += multiplies_of(name, shapes, result)
        if name not in MOVES:
            total += per_element * max([size, *map(math.prod, shapes[:1])])
    return total
