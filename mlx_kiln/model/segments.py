"""The plans of an MLX function: one for each distinct graph that its calls have built."""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import mlx.core as mx

from mlx_kiln.codegen.program import Program
from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.frontends.mlx.holdings import Place
from mlx_kiln.frontends.mlx.importer import imported
from mlx_kiln.frontends.mlx.outline import LEAF, Outline
from mlx_kiln.frontends.mlx.tape import Record, Tape, frozen, identities, recogniser
from mlx_kiln.ir import Constant, DType, Graph, TensorType
from mlx_kiln.ir.graph import constant_node, input_node
from mlx_kiln.ir.ops.primitives import held_type
from mlx_kiln.ir.substitution import Substitution
from mlx_kiln.model.plans import Plans
from mlx_kiln.model.recent import Recent
from mlx_kiln.model.segment_ports import SegmentPort
from mlx_kiln.model.setup import Setup
from mlx_kiln.runtime.digests import digester

_KEPT_PRIMITIVES = 2**17
"""The total length of the tapes that are kept, to be recognised quickly."""
_LARGE_BYTES = 2**18
_LARGE_FILTER = 2**16
"""From this many elements, a convolution gains from a plan that is made for its own weights."""
_MOST_REBINDINGS = 3
"""Weights that change before more runs in a row than this, as in training, become inputs."""

Runnable = Plans | SegmentPort
BoundPlans = tuple[Runnable, list[int]]
"""A segment's plans, and the ops that are their inputs."""
Owners = Callable[[], Mapping[int, str]]
"""Finds the path of the module that each op belongs to."""


class Weight:
    """An array of the source's, as a constant. A large one is let go when the source drops it."""

    def __init__(self, name: str, place: Place, digest: int) -> None:
        self.name, self.array, self.digest = name, frozen(place.array), digest
        self.is_in_module = place.module is not None
        self.constant = Constant.borrowed(self.array, name)
        self.readers = readers = weakref.WeakSet[Binding]()
        self._release = (
            weakref.ref(place.array, lambda _: _drop(name, readers))
            if self.array.nbytes >= _LARGE_BYTES
            else None
        )


class Watch:
    """Tells which weights' memory has been written to, as it can be through a NumPy view."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights, self._digests = weights, digester([x.array for x in weights])

    def overwritten(self) -> list[Weight]:
        pairs = zip(self._weights, self._digests(), strict=True)
        return [weight for weight, digest in pairs if digest != weight.digest]


@dataclass(eq=False)
class Binding:
    """A segment's plans, with what they take as fixed. All is by the index of an op."""

    weights: dict[int, Weight]
    numbers: dict[int, Any]
    inputs: list[int]
    owners: Mapping[int, str]
    plans: Runnable | None = None
    names: dict[int, str] = field(init=False)
    _watched: tuple[list[Program], Watch] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.names = {index: weight.name for index, weight in self.weights.items()}
        for weight in self.weights.values():
            weight.readers.add(self)

    @property
    def stages(self) -> list[Compiled]:
        return self.plans.first_stages if isinstance(self.plans, Plans) else []

    def let_go_of(self, name: str) -> None:
        self.plans = self._watched = None
        vars(self).pop("_are_its_weights", None)
        self.weights = {index: x for index, x in self.weights.items() if x.name != name}

    def changed_numbers(self, outline: Outline, tape: Tape) -> set[int]:
        names = outline.names
        fixed = {names[index]: index for index in self.numbers}
        now = {x: outline.number(tape, i) for x, i in fixed.items() if x not in tape.unknown}
        return {i for i, number in self.numbers.items() if now.get(names[i]) != number}

    def fits(self, plans: Runnable, outline: Outline, tape: Tape) -> bool:
        leaves = map(tape.leaves.__getitem__, map(outline.names.__getitem__, self.weights))
        if not self._are_its_weights(leaves) or self.changed_numbers(outline, tape):
            return False
        return not self._watch(plans).overwritten()

    @cached_property
    def _are_its_weights(self) -> Callable[[Iterable[mx.array]], bool]:
        return recogniser([weight.array for weight in self.weights.values()])

    def _watch(self, plans: Runnable) -> Watch:
        """Over the weights of which the plans keep anything. A race may replace their programs."""
        programs = [stage.program for stage in self.stages]
        if not (self._watched and all(map(operator.is_, programs, self._watched[0]))):
            live = plans.live_weights()
            kept = [x for x in self.weights.values() if x.constant not in live]
            self._watched = programs, Watch(kept)
        return self._watched[1]


class Segment:
    """A graph that calls build. Whatever has been seen to change in it is an input of its plans."""

    def __init__(self, varying: set[int]) -> None:
        self.bindings: list[Binding] = []
        self.refusal = ""
        """Why it cannot be compiled."""
        self.drags_history = False
        self.rebindings = 0
        self._varying = varying

    @property
    def stages(self) -> list[Compiled]:
        return [stage for binding in self.bindings for stage in binding.stages]

    def bound(self, outline: Outline, tape: Tape) -> BoundPlans | None:
        """The plans that serve this tape, if there are any, and the ops that are their inputs."""
        for binding in self.bindings:
            if (plans := binding.plans) and binding.fits(plans, outline, tape):
                self.rebindings = 0
                return plans, binding.inputs
        return None

    def bind(
        self,
        outline: Outline,
        tape: Tape,
        weights: dict[int, Weight],
        owners: Owners,
        setup: Setup,
        kind: type[Plans] | None,
    ) -> BoundPlans:
        """Make plans for this tape, from earlier ones if only weights have changed."""
        names = {i: weight.name for i, weight in weights.items() if i not in self._varying}
        old = next((x for x in self.bindings if x.names == names), None)
        if not (old or setup.options.keep_float32 or _has_large_filters(outline, weights)):
            # The same layers, with other weights. A limit would not count a module's as inputs.
            is_limited = setup.options.memory_limit is not None
            counted = {(i, x) for i, x in names.items() if is_limited and weights[i].is_in_module}
            old = next((x for x in self.bindings if counted <= x.names.items()), None)
        if old:
            self.rebindings += 1
            self._varying |= old.changed_numbers(outline, tape)
            for i, name in old.names.items():
                is_settled = self.rebindings <= _MOST_REBINDINGS and name == names.get(i)
                is_kept = is_settled and weights[i].is_in_module
                if not (is_kept or (i in weights and old.weights.get(i) is weights[i])):
                    self._varying.add(i)
        fixed = [
            i
            for i in outline.given
            if i not in self._varying and outline.names[i] not in tape.unknown
        ]
        numbers = {i: outline.number(tape, i) for i in fixed if outline.is_number(i)}
        weights = {i: weights[i] for i in fixed if i in weights}
        inputs = [i for i in outline.given if i not in numbers and i not in weights]
        new = Binding(weights, numbers, inputs, old.owners if old else owners())
        graph = _graph(outline, tape, new)
        if kind is None:
            new.plans = SegmentPort(graph)
        else:
            earlier = old and old.plans
            plans = earlier.for_graph(graph) if isinstance(earlier, Plans) else kind(graph, setup)
            plans.planned({})
            new.plans = plans
        self.bindings = [new, *(x for x in self.bindings if x is not old)]
        return new.plans, inputs


def _drop(name: str, readers: Iterable[Binding]) -> None:
    """Let go of a weight that the source no longer holds, and of the plans that read it."""
    for binding in list(readers):
        binding.let_go_of(name)


def _has_large_filters(outline: Outline, weights: Mapping[int, Weight]) -> bool:
    filters = (outline.type_of(op.operands[1]) for op in outline.ops if op.name == "Convolution")
    return bool(weights) and any(math.prod(shape) >= _LARGE_FILTER for shape, _ in filters)


def _graph(outline: Outline, tape: Tape, binding: Binding) -> Graph:
    def type_of(index: int) -> TensorType:
        shape, dtype = (op := outline.ops[index]).results[0]
        is_offset = op.name not in (LEAF, "Arange")
        return TensorType(DType.i32, (len(shape),)) if is_offset else held_type(dtype, shape)

    inputs = {i: input_node(f"input{n}", type_of(i)) for n, i in enumerate(binding.inputs)}
    known = inputs | {i: constant_node(weight.constant) for i, weight in binding.weights.items()}
    outputs = imported(outline, tape, known, binding.owners)
    names = tuple(f"output{n}" for n in range(len(outputs)))
    return Graph(tuple(inputs.values()), tuple(outputs), names)


class Segments:
    """The segments of one source, and the weights that their plans share."""

    def __init__(self, setup: Setup, kind: type[Plans] | None = Plans) -> None:
        """With no `kind` of plans, each segment gets a port."""
        self._kind = kind
        self.setup, setup.is_in_parts = setup, True
        self.lock = threading.RLock()
        """Held while plans are made."""
        self._outlines: list[tuple[Tape, Outline]] = []
        self.last_primitives: Sequence[Record] = ()
        """Those of the tape that was last recognised, which the next is likely to repeat."""
        self._segments: Recent[bytes, Segment] = Recent(lambda segment: segment.stages)
        self._weights = weakref.WeakValueDictionary[str, Weight]()
        self.slight: set[tuple[str, ...]] = set()
        """The kinds of ops of the segments that were a slight share of their call's work."""
        self._lengths = deque[int](maxlen=4)
        self._named: tuple[object, Mapping[int, str]] = None, {}
        """The last graph whose ops were given their modules, without its sizes; and those."""

    def outline_of(self, tape: Tape) -> Outline | None:
        """That of an earlier tape with the same structure."""
        for earlier, outline in self._outlines:
            if tape.has_structure_of(earlier):
                self.last_primitives = earlier.primitives
                return outline
        return None

    def remember(self, tape: Tape, outline: Outline) -> None:
        kept, room = [(tape.without_arrays(), outline)], _KEPT_PRIMITIVES
        for pair in self._outlines:
            room -= len(pair[0].primitives) + 2**8
            kept += [pair] * (room > 0)
        self._outlines = kept

    def segment(self, outline: Outline) -> Segment:
        if segment := self._segments.get(outline.key):
            return segment
        segment = Segment(outline.embedded_scalars())
        # State that was not found stays lazy, and adds the same ops to every later graph.
        self._lengths.append(len(outline.ops))
        steps = [b - a for a, b in zip(self._lengths, list(self._lengths)[1:], strict=False)]
        segment.drags_history = len(steps) == 3 and steps[0] > 0 and len(set(steps)) == 1
        return self._segments.put(outline.key, segment)

    def graphs(self) -> list[Graph]:
        bindings = (x for _, segment in self._segments.items() for x in segment.bindings)
        return [x.plans.graph for x in bindings if isinstance(x.plans, Plans)]

    def bind(
        self, outline: Outline, tape: Tape, places: Mapping[str, Place], owners: Owners
    ) -> BoundPlans:
        """Make the outline's plans. Its leaves that lie in these places are weights."""
        segment, paths = self.segment(outline), paths_of_leaves(tape, places)
        found = {i: paths[outline.names[i]] for i in outline.given if outline.names[i] in paths}
        if all(i in found or outline.is_number(i) for i in outline.given):
            # With no input, all would be folded into a constant.
            found = {i: path for i, path in found.items() if places[path].module is not None}
        stale = self._renew(places)
        by_path = self._weights_at({path: places[path] for path in found.values()})
        weights = {i: by_path[path] for i, path in found.items()}
        owners = partial(self._owners_at_any_size, outline, found, owners)
        bound = segment.bind(outline, tape, weights, owners, self._setup_for(tape), self._kind)
        for weight in stale:
            _drop(weight.name, weight.readers)
        self._segments.put(outline.key, segment)
        return bound

    def _owners_at_any_size(
        self, outline: Outline, weights: Mapping[int, str], find: Owners
    ) -> Mapping[int, str]:
        """The same ops on the same weights belong to the same modules."""
        form = [(op.name, op.operands) for op in outline.ops], weights
        if not (weights and any(self._named[1].values()) and self._named[0] == form):
            self._named = form, find()
        return self._named[1]

    def _setup_for(self, tape: Tape) -> Setup:
        """A gradient that the code takes cannot be scaled from outside, so it needs more range."""
        options = self.setup.options
        is_narrow = options.precision in ("float16", "mixed") and self._kind is Plans
        if not (is_narrow and tape.has_gradient):
            return self.setup
        setup = copy(self.setup)
        setup.options = replace(options, precision="bfloat16")
        return setup

    def follow(self, places: Mapping[str, Place]) -> None:
        """Give every plan the present values of these weights, where their types are the same."""
        stale = self._renew(places)
        by_path = self._weights_at({x.name: places[x.name] for x in stale})
        fresh = {x: by_path[x.name] for x in stale}
        fresh = {old: new for old, new in fresh.items() if old.constant.type == new.constant.type}
        substitution = Substitution({old.constant: new.constant for old, new in fresh.items()})
        for _, segment in self._segments.items():
            for position, old in enumerate(segment.bindings):
                if isinstance(plans := old.plans, Plans):
                    weights = {i: fresh.get(x, x) for i, x in old.weights.items()}
                    plans = plans.for_graph(substitution.graph(plans.graph))
                    segment.bindings[position] = replace(old, weights=weights, plans=plans)

    def _weights_at(self, places: Mapping[str, Place]) -> dict[str, Weight]:
        weights = {path: weight for path in places if (weight := self._weights.get(path))}
        new = [path for path in places if path not in weights]
        for path, digest in zip(new, digester([places[x].array for x in new])(), strict=True):
            weights[path] = self._weights[path] = Weight(path, places[path], digest)
        return weights

    def _renew(self, places: Mapping[str, Place]) -> list[Weight]:
        """Forget the weights whose places now hold other values, and return them."""
        held = [x for x in list(self._weights.values()) if x.name in places]
        # An overwritten weight's old values are gone, so no plan can be compared.
        for weight in Watch(held).overwritten():
            held.remove(self._weights.pop(weight.name))
            _drop(weight.name, weight.readers)
        same = identities([*(x.array for x in held), *(places[x.name].array for x in held)])
        pairs = zip(held, same, same[len(held) :], strict=False)
        return [self._weights.pop(weight.name) for weight, old, new in pairs if old != new]


def paths_of_leaves(tape: Tape, places: Mapping[str, Place]) -> dict[str, str]:
    """By the tape's name for a leaf, the first of these places that holds it."""
    leaves = {name: x for name, x in tape.leaves.items() if name not in tape.unknown}
    same = identities([*leaves.values(), *(place.array for place in places.values())])
    paths = dict(reversed(list(zip(same[len(leaves) :], places, strict=True))))
    return {name: paths[x] for name, x in zip(leaves, same, strict=False) if x in paths}
