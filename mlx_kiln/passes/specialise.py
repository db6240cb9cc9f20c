"""Gives every value a static type, and expands frontends' ops into the IR's own.

This is partial evaluation. Where an op needs a value that depends on the data, the stage ends:
what is left of the model stays untyped, and is specialised once that value has been computed.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from weakref import WeakValueDictionary

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import InputError, KilnError, ModelError, UnsupportedError
from mlx_kiln.ir import Builder, Constant, Graph, Node, TensorType
from mlx_kiln.ir.bulk import building_in_bulk
from mlx_kiln.ir.dialect import MAX_NODES, ValuesNeededError
from mlx_kiln.ir.graph import ancestors, constant_node, input_node, result_node
from mlx_kiln.ir.ops.codes import is_packed_weight
from mlx_kiln.ir.sequences import STORED_OPERAND, is_sequence
from mlx_kiln.ir.table import DIALECT_OPS
from mlx_kiln.ir.types import require, to_numpy

_CACHED_STAGES = 256
_MAX_AXIS = 2**31 - 1  # MLX's limit
_MAX_ELEMENTS = 2**40

_FIXED_SIZE = (
    ". If the original model takes these inputs, its exporter may have fixed a size: export it at "
    "this size, or give kiln.compile the PyTorch module, which it traces for each size"
)

_Resume = Callable[["Rest", tuple[bytes, ...]], "Stage"]


@dataclass(frozen=True)
class Stage:
    """A static graph. Without a `rest`, its outputs are the model's.

    Stages with the same graph are equal, as one program serves them all.
    """

    graph: Graph
    seconds: float = field(compare=False)
    """How long it took to specialise."""
    rest: Rest | None = field(default=None, compare=False)


@dataclass(frozen=True, eq=False)
class Rest:
    """The part of a model that waits for values which the stage before it computes."""

    graph: Graph
    """Its inputs are that stage's outputs."""
    needed: int
    """How many of them, from the first, decide what the next stage is."""
    waiting: tuple[str, ...]
    """The names of the model's nodes that need them."""
    _stage_for: _Resume
    _assumed: tuple[int | None, ...]

    def assumed_stage(self) -> Stage | None:
        """The next stage as a plan shows it, if every needed value may be assumed."""
        if None in self._assumed:
            return None
        pairs = zip(self.graph.inputs, self._assumed, strict=False)
        contents = (np.full(node.shape, value, node.dtype.numpy).tobytes() for node, value in pairs)
        return self._stage_for(self, tuple(contents))

    def resume(self, outputs: Sequence[mx.array]) -> tuple[Stage, list[mx.array]]:
        """The next stage and its inputs. Values seen lately give the very same stage."""
        contents = tuple(to_numpy(array).tobytes() for array in outputs[: self.needed])
        return self._stage_for(self, contents), list(outputs[self.needed :])


@building_in_bulk()
def specialise(graph: Graph, types: Mapping[str, TensorType]) -> Stage:
    """The first stage of the model for inputs of these types."""
    graphs: WeakValueDictionary[str, Graph] = WeakValueDictionary()

    @lru_cache(_CACHED_STAGES)
    def stage_for(rest: Rest, contents: tuple[bytes, ...]) -> Stage:
        known = [
            constant_node(Constant.of(np.frombuffer(data, node.dtype.numpy).reshape(node.shape)))
            for node, data in zip(rest.graph.inputs, contents, strict=False)
        ]
        live = rest.graph.inputs[rest.needed :]
        inputs = [input_node(f"live{index}", node.type) for index, node in enumerate(live)]
        stage = _Specialiser(InputError).stage(rest.graph, [*known, *inputs], stage_for)
        # The trips of a loop often do the same work, which is then compiled once.
        return replace(stage, graph=graphs.setdefault(stage.graph.spelling(id), stage.graph))

    static = all(type_.is_static for type_ in graph.input_types.values())
    inputs = [input_node(name, types[name]) for name in graph.input_types]
    return _Specialiser(ModelError if static else InputError).stage(graph, inputs, stage_for)


def _is_waiting(node: Node) -> bool:
    return not node.types and node.op != "absent" and not is_sequence(node)


def _are_integers(values: Sequence[Node]) -> bool:
    return not [x for x in values if not x.is_constant or x.dtype.is_float]


class _Specialiser:
    def __init__(self, blame: type[KilnError]) -> None:
        self._blame = blame
        self._builder = Builder()
        self._results: dict[Node, Sequence[Node]] = {}
        self._folded: dict[Hashable, Sequence[Node]] = {}
        """Arithmetic on shapes, which each layer repeats."""
        self._needed: dict[Node, tuple[str, ...]] = {}
        self._assumed: dict[Node, int | None] = {}

    def stage(self, graph: Graph, arguments: Sequence[Node], stage_for: _Resume) -> Stage:
        start = time.perf_counter()
        for parameter, argument in zip(graph.inputs, arguments, strict=True):
            self._results[parameter] = self._results[argument] = [argument]
        self._resolve(graph.nodes)
        inputs = tuple(node for node in arguments if not node.is_constant)
        outputs = tuple(self._results[output][0] for output in graph.outputs)
        for name, output in zip(graph.output_names, outputs, strict=False):
            if is_sequence(output):
                raise UnsupportedError(f"the output {name!r} is a sequence, and not a tensor")
        if not any(map(_is_waiting, outputs)):
            return Stage(Graph(inputs, outputs, graph.output_names), time.perf_counter() - start)

        left = [node for node in ancestors(outputs, inputs) if not node.types]
        read = dict.fromkeys((*(operand for node in left for operand in node.inputs), *outputs))
        computed = [node for node in read if node.types and not node.is_constant]
        needed = [node for node in computed if node in self._needed]
        # A packed weight is expanded by the stage that reads it.
        live = (x for x in computed if x not in self._needed and not is_packed_weight(x))
        passed = (*needed, *live)
        waiting = tuple(dict.fromkeys(name for node in needed for name in self._needed[node]))
        assumed = tuple(self._assumed[node] for node in needed)
        later = Graph(passed, outputs, graph.output_names)
        rest = Rest(later, len(needed), waiting, stage_for, assumed)
        names = tuple(f"live{index}" for index in range(len(passed)))
        return Stage(Graph(inputs, passed, names), time.perf_counter() - start, rest)

    def _resolve(self, roots: Iterable[Node]) -> None:
        """Find the results of each root. There is no recursion, as a loop unfolds to any depth."""
        unfolding: dict[Node, Sequence[Node]] = {}
        results, stack = self._results, list(roots)[::-1]
        while stack:
            if (node := stack.pop()) in results:
                continue
            awaited = unfolding.get(node, node.inputs)
            if missing := [x for x in awaited if x not in results]:
                stack += [node, *reversed(missing)]
                continue
            values: Sequence[Node] = [results[x][0] for x in awaited]
            if unfolding.pop(node, None) is None:
                values = self._expand_or_blame(node, tuple(values))
                if len(results) + len(stack) > MAX_NODES:
                    raise self._blame(f"{_describe(node)}: it unfolds to over {MAX_NODES:,} nodes")
                if not all(map(results.__contains__, values)):
                    unfolding[node] = values
                    stack.append(node)
                    continue
                values = [results[x][0] for x in values]
            results[node] = values

    def _expand_or_blame(self, node: Node, operands: tuple[Node, ...]) -> Sequence[Node]:
        try:
            return self._expand(node, operands)
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise self._blame(f"{_describe(node)}: {error}{self._hint(node)}") from error
        except KilnError as error:
            raise type(error)(f"{_describe(node)}: {error}") from error

    def _hint(self, node: Node) -> str:
        return _FIXED_SIZE * (self._blame is InputError and node.op.startswith("onnx."))

    def _expand(self, node: Node, operands: tuple[Node, ...]) -> Sequence[Node]:
        if node.is_constant:
            return self._settled([self._builder.add(node)])
        if node.op == "absent":
            return self._settled([node])
        if node.op == "result":
            results = self._results[node.inputs[0]]
            require(node.attrs["index"] < len(results), "its operand has too few results")
            return self._settled([results[node.attrs["index"]]])
        if is_sequence(node):
            return self._settled([replace(node, inputs=operands)])
        for index, x in enumerate(operands):
            if not x.types and _is_waiting(x) and index != STORED_OPERAND.get(node.op):
                return self._postponed(node, operands)
        if node.op not in DIALECT_OPS:
            core = self._builder.rebuild(node, operands)
            return self._settled([result_node(core, index) for index in range(len(core.types))])
        key = (node.op, operands, *node.attrs.items()) if _are_integers(operands) else None
        if key in self._folded:
            return self._folded[key]
        self._builder.sources = node.sources
        try:
            results = list(map(self._admit, DIALECT_OPS[node.op](self._builder, node, operands)))
        except ValuesNeededError as request:
            self._needed.update(dict.fromkeys(request.operands, node.sources))
            self._assumed.update(dict.fromkeys(request.operands, request.assumed))
            return self._postponed(node, operands)
        if key and _are_integers(results):
            self._folded[key] = results
        self._settled([x for x in results if x.types and not x.is_constant])
        return results

    def _admit(self, value: Node) -> Node:
        if not value.types or (0 < value.size <= _MAX_AXIS and min((1, *value.shape)) > 0):
            return value
        possible = value.size <= _MAX_ELEMENTS and all(0 <= n <= _MAX_AXIS for n in value.shape)
        require(possible, f"a result of {value.type} is impossibly large")
        return value if value.size else self._builder.constant(np.empty(value.shape), value.dtype)

    def _postponed(self, node: Node, operands: tuple[Node, ...]) -> Sequence[Node]:
        waiting = replace(node, inputs=operands, types=())
        count = node.attrs.get("outputs", len(node.types) or 1)
        return self._settled([result_node(waiting, index) for index in range(count)])

    def _settled(self, values: Sequence[Node]) -> Sequence[Node]:
        for value in values:
            self._results.setdefault(value, [value])
        return values


def _describe(node: Node) -> str:
    return f"node {', '.join(map(repr, node.sources))} ({node.op.removeprefix('onnx.')})"
