"""Puts weights and adapters into an MLX module itself, so that MLX sees them as our plans do."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear

from mlx_kiln.errors import InputError, UnsupportedError
from mlx_kiln.frontends.mlx.holdings import Holdings, Place
from mlx_kiln.frontends.mlx.importer import imported
from mlx_kiln.frontends.mlx.outline import outline_of
from mlx_kiln.frontends.mlx.tape import Tape, frozen, identities
from mlx_kiln.ir import Constant, Graph, Shape
from mlx_kiln.ir.graph import constant_node, constants_of
from mlx_kiln.ir.ops.packed import WORD_BITS
from mlx_kiln.weights.adapters import (
    SUFFIX,
    Adapter,
    Change,
    changes_by_layer,
    check_fit,
    merged_into,
)
from mlx_kiln.weights.layouts import readings_by_inputs
from mlx_kiln.weights.matching import check_read

_BRANCHES = "_kiln_branches"


class _Merge(NamedTuple):
    base: mx.array
    merged: mx.array
    held: mx.array
    """The module's own object for `merged`, which an assignment would change."""


class ModuleWeights:
    """The adapters that are in a module. It keeps the weights that they were merged with."""

    def __init__(self) -> None:
        self.adapters: Mapping[str, Adapter] = {}
        self._merges: dict[str, _Merge] = {}
        self._branched: list[Module] = []

    def change(
        self,
        holdings: Holdings,
        values: Mapping[str, mx.array],
        adapters: Mapping[str, Adapter],
        graphs: Sequence[Graph],
    ) -> None:
        """Replace these weights and use these adapters, or raise and change nothing."""
        intact, changes = self._intact(holdings.places), changes_by_layer(adapters.values())
        places = holdings.places | intact
        bases = {name: self._merges[name].base for name in intact} | dict(values)
        new, merges, branches = dict(bases), {}, []
        for path in (path for path in changes if path + SUFFIX in places):
            layer = places[name := path + SUFFIX].module
            base = bases.get(name, places[name].array)
            if layer is not None and not mx.issubdtype(base.dtype, mx.floating):
                branches.append((layer, _branches(path, layer, changes[path])))
            elif name in values or adapters is not self.adapters:
                order = _layout(name, layer, base, changes[path], graphs)
                new[name] = merged_into(base, order, changes[path])
                merges[name] = _Merge(frozen(base), frozen(new[name]), new[name])
            elif name in bases:
                merges[name] = self._merges[name]
                del new[name]
        for array in new.values():  # one by one, since a merge needs room in float32
            mx.eval(array)
        for name, array in new.items():
            places[name].put(array)
        for layer in self._branched:
            _branch(layer, ())
        for layer, factors in branches:
            _branch(layer, factors)
        self.adapters, self._merges, self._branched = adapters, merges, [x for x, _ in branches]

    def lost_layers(self, holdings: Holdings) -> list[str]:
        """The adapted layers that the module has since lost, or whose weights it has replaced."""
        intact = self._intact(holdings.places)
        return [
            path
            for path in changes_by_layer(self.adapters.values())
            if path + SUFFIX not in intact and not hasattr(holdings.modules.get(path), _BRANCHES)
        ]

    def check_copies(self, holdings: Holdings, graphs: Iterable[Graph]) -> None:
        """Raise if the module seems to read a copy of its own in place of an adapted weight."""
        read = {x.name: x.type.size for graph in graphs for x in constants_of(graph)}
        layers = {name.removesuffix(SUFFIX) for name in read}
        for name in self._merges.keys() & holdings.places.keys():
            path, size = name.removesuffix(SUFFIX), holdings.places[name].array.size
            holders = path, path.rpartition(".")[0]
            if any(x.rpartition(".")[0] in holders and n % size == 0 for x, n in read.items()):
                check_read([path], layers)

    def _intact(self, places: Mapping[str, Place]) -> dict[str, Place]:
        """Where each merged weight still is, even if its layer has since been wrapped or moved."""
        merged = [x.merged for x in self._merges.values()]
        same = identities([*merged, *(x.array for x in places.values())]) if merged else []
        found = dict(zip(same[len(merged) :], places.values(), strict=False))
        return {name: found[x] for name, x in zip(self._merges, same, strict=False) if x in found}

    def __getstate__(self) -> dict[str, Any]:
        """In a copy, the module's own object is all that shows which values were merged."""
        same = {name: identities([x.merged, x.held]) for name, x in self._merges.items()}
        merges = {k: (x.base, x.held) for k, x in self._merges.items() if len({*same[k]}) == 1}
        return vars(self) | {"_merges": merges}

    def __setstate__(self, state: dict[str, Any]) -> None:
        merges = {k: _Merge(base, frozen(x), x) for k, (base, x) in state["_merges"].items()}
        vars(self).update(state, _merges=merges)


def _layout(
    name: str, layer: Any, weight: mx.array, changes: Sequence[Change], graphs: Iterable[Graph]
) -> Shape:
    """The order in which a layer stores the axes of PyTorch's weight."""
    path = name.removesuffix(SUFFIX)
    if weight.ndim < 2 or not mx.issubdtype(weight.dtype, mx.floating):
        raise UnsupportedError(f"an adapter cannot be applied to {path!r}: it has no float matrix")
    order = (0, *range(2, weight.ndim), 1)
    if weight.ndim == 2 and not isinstance(layer, Linear | Embedding):
        is_square, outputs = weight.shape[0] == weight.shape[1], changes[0][0].shape[0]
        by_inputs = _is_by_inputs(name, layer, graphs) if is_square else len(weight) != outputs
        order = (1, 0) if by_inputs else order
    check_fit(path, changes, [weight.shape[order.index(axis)] for axis in range(weight.ndim)])
    return order


def _is_by_inputs(name: str, layer: Any, graphs: Iterable[Graph]) -> bool:
    """Whether a square weight is [inputs, outputs], going by the products that read it."""
    for graph in chain(graphs, _graph_of(layer, name)):
        for node in (x for x in graph.nodes if x.is_constant and x.constant.name == name):
            for reading in readings_by_inputs(graph, node):
                return reading
    raise InputError(
        f"no product has shown which way round the square {name!r} is stored: call the model first"
    )


def _graph_of(layer: Any, name: str) -> Iterator[Graph]:
    """What a copy of the layer does to one row, if it can be called so."""
    with suppress(Exception):  # it is the user's code, on an input of our own making
        weight = layer.weight
        mx.eval(weight, row := mx.zeros((1, len(weight)), weight.dtype))
        tape = Tape([copy.copy(layer)(row), weight])
        outline = outline_of(tape)
        known = {
            outline.names.index(tape.outputs[1]): constant_node(Constant.borrowed(weight, name))
        }
        yield Graph((), tuple(imported(outline, tape, known, {})))


def _branches(path: str, layer: Module, changes: Sequence[Change]) -> list[tuple[mx.array, ...]]:
    """A packed weight stays as it is, and its layer adds `x @ down @ up` for each adapter."""
    if not isinstance(layer, QuantizedLinear):
        raise UnsupportedError(
            f"an adapter cannot be applied to {path!r}, a {type(layer).__name__}"
        )
    outputs, words = layer.weight.shape
    check_fit(path, changes, (outputs, words * WORD_BITS // layer.bits))
    pairs = [(x.down.reshape(len(x.down), -1).T, scale * x.up.T) for x, scale in changes]
    return [tuple(map(mx.array, pair)) for pair in pairs]


def _branch(layer: Module, factors: Sequence[tuple[mx.array, ...]]) -> None:
    """Its class changes, so that its place and its parameters' names do not."""
    plain = getattr(type(layer), "plain_class", type(layer))
    object.__setattr__(layer, "__class__", _branching(plain) if factors else plain)
    vars(layer).pop(_BRANCHES, None)
    vars(layer).update({_BRANCHES: factors} if factors else {})


@cache
def _branching(plain: Any) -> type:
    class Branching(plain):  # type: ignore[misc]
        plain_class = plain

        def __call__(self, x: mx.array) -> mx.array:
            y: mx.array = super().__call__(x)
            for down, up in vars(self)[_BRANCHES]:
                y = y + (x @ down.astype(y.dtype)) @ up.astype(y.dtype)
            return y

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _blank_branching, (plain,), *super().__reduce_ex__(2)[2:]

    return Branching


def _blank_branching(plain: type) -> Any:
    return dict.__new__(_branching(plain))
