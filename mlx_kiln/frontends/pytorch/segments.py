"""Runs one imported graph on tensors, with the plans for the weights that it is given."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import mlx.core as mx
import torch

from mlx_kiln.frontends.pytorch.snapshots import Snapshot, snapshots_of
from mlx_kiln.frontends.pytorch.tensors import Layout, Orders, to_arrays, to_tensors
from mlx_kiln.ir import Graph
from mlx_kiln.ir.graph import constant_node

_RESTLESS = 2
"""A weight that changes before this many calls in a row, as in training, becomes an input."""
_SETTLED = 8
"""It is a constant again once it has stayed the same for this many calls."""

_Key = tuple[tuple[int, Snapshot], ...]
"""The operands that are constants, by position."""


class Planner(Protocol):
    """What this frontend needs from the rest of the compiler."""

    left: dict[str, str]
    """Gains the ops that PyTorch runs, each with the reason."""

    def plans_for(self, graph: Graph, earlier: Any) -> Any:
        """A graph's plans. `earlier` is None, or the plans of one that had other weights."""

    def run(self, plans: Any, inputs: Mapping[str, mx.array]) -> list[mx.array]: ...

    def orders(self, plans: Any) -> tuple[Orders, Orders]:
        """How the plans store their inputs, and their outputs."""

    def halves(self, plans: Any) -> Any:
        """The forward and backward plans of a joint graph, which are about to run."""

    def scope_of(self, weights: Mapping[str, torch.Tensor]) -> str:
        """The path of the module that has these weights under these names."""


class Segment:
    """A graph whose inputs include its weights. `weights` has their names, by position.

    Dynamo shares a graph among the modules of one class, so each set of weights has its plans.
    """

    def __init__(
        self, graph: Graph, weights: Mapping[int, str], layouts: Sequence[Layout], planner: Planner
    ) -> None:
        self._graph, self._weights, self._layouts, self._planner = graph, weights, layouts, planner
        self._names = list(graph.input_types)
        self._others = [i for i in range(len(graph.inputs)) if i not in weights]
        self._plans: dict[_Key, Any] = {}
        self._changes = Counter[int]()
        """By position: how often it has changed since a plan was last used twice."""
        self._restless: set[int] = set()
        self._stamps: Hashable = None
        self._calm_calls = 0

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        plans, inputs = self.bound(tensors)
        given, (reads, writes) = list(inputs.values()), self._planner.orders(plans)
        arrays = dict(zip(inputs, to_arrays(given, reads), strict=True))
        return to_tensors(self._planner.run(plans, arrays), self._layouts, given, writes)

    def bound(self, tensors: Sequence[Any]) -> tuple[Any, dict[str, torch.Tensor]]:
        """The plans for the weights as they are now, and their inputs in order."""
        earlier = next(reversed(self._plans.copy().values()), None)
        if self._restless and self._has_settled(tensors):
            self._restless.clear()
        steady = [i for i in self._weights if i not in self._restless]
        key = tuple(zip(steady, snapshots_of([tensors[i] for i in steady]), strict=True))
        if (plans := self._plans.get(key)) is not None:
            self._changes.clear()
        else:
            self._restless |= {i for i, count in self._changes.items() if count >= _RESTLESS}
            key = tuple(pair for pair in key if pair[0] not in self._restless)
            plans = self._plans.get(key) or self._planned(key, earlier)
        inputs = sorted((*self._others, *self._restless))
        return plans, {self._names[i]: tensors[i] for i in inputs}

    def _planned(self, key: _Key, earlier: Any) -> Any:
        values = list(self._graph.inputs)
        for position, snapshot in key:
            values[position] = constant_node(snapshot.constant(self._weights[position]))
            snapshot.on_retiring[id(self), position] = partial(_retire, weakref.ref(self), position)
        graph = self._graph.mapped(lambda node, new: replace(node, inputs=new), values)
        graph = replace(graph, inputs=tuple(x for x in values if not x.is_constant))
        plans = self._plans[key] = self._planner.plans_for(graph, earlier)
        return plans

    def drop(self, position: int, snapshot: Snapshot) -> None:
        """Forget the plans that hold a weight's old values."""
        self._changes[position] += 1
        for key in list(self._plans):
            if (position, snapshot) in key:
                self._plans.pop(key, None)

    def _has_settled(self, tensors: Sequence[torch.Tensor]) -> bool:
        """This only decides what is fastest, so PyTorch's own count of writes will do."""
        restless = (tensors[i] for i in self._restless)
        stamps = tuple((id(x), x.is_inference() or x._version) for x in restless)
        self._calm_calls = self._calm_calls + 1 if stamps == self._stamps else 0
        self._stamps = stamps
        return self._calm_calls >= _SETTLED


def _retire(segment: weakref.ref[Segment], position: int, snapshot: Snapshot) -> None:
    if alive := segment():
        alive.drop(position, snapshot)
