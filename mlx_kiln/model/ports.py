"""A graph run as a port by hand would run it: in MLX's own layers, with no kernel of ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import mlx.core as mx

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.frontends.mlx.dialect import PREFIX
from mlx_kiln.ir import Constant, DType, Graph, Node
from mlx_kiln.ir.constant import relied_on
from mlx_kiln.ir.facts import Facts, recording
from mlx_kiln.ir.graph import constants_of
from mlx_kiln.ir.interpret import evaluate, stock_function
from mlx_kiln.ir.table import infer_types
from mlx_kiln.ir.tracing import submit
from mlx_kiln.model.plans import Plans, Shapes
from mlx_kiln.model.setup import Setup
from mlx_kiln.passes.pipeline import NORMALISING, run_passes
from mlx_kiln.passes.specialise import Stage, specialise
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.executor import dispatch
from mlx_kiln.runtime.inputs import as_arrays, static_types
from mlx_kiln.runtime.stepping import Stepped

_CACHED_STAGES = 256
_Function = Callable[[Sequence[mx.array]], list[mx.array]]


class SegmentPort(Plans):
    """Stands in for a segment's plans, and gives its graph to `mx.compile` instead."""

    def __init__(self, graph: Graph, setup: Setup) -> None:
        super().__init__(graph, setup)
        with recording(facts := Facts()):
            whole = specialise(graph.mapped(_kept_whole), self.types).graph
        self._function = mx.compile(_ported(whole))
        self._live = {x for x in constants_of(graph) if x.is_borrowed} - relied_on(facts)

    def live_weights(self) -> set[Constant]:
        return self._live

    def planned(self, shapes: Shapes) -> tuple[list[Compiled], tuple[str, ...]]:
        return [], ()

    def run(self, inputs: Mapping[str, Any]) -> list[mx.array]:
        results: list[mx.array] = self._function(list(inputs.values()))
        submit(results)
        return results


def file_port(
    plans: Plans, inputs: Mapping[str, Any], setup: Setup, is_compiled: bool
) -> Callable[[], list[mx.array]]:
    """Return a call of a file's graph, op by op or under `mx.compile`, in full float32."""
    options, arrays = setup.options, as_arrays(inputs, plans.types)
    shapes = {name: x.shape for name, x in zip(plans.types, arrays, strict=True)}
    first = specialise(plans.graph, static_types(shapes, plans.types))
    settings = options.device.with_settings(wide_names=plans.wide_names).settings

    @lru_cache(_CACHED_STAGES)
    def function_of(stage: Stage) -> _Function:
        function = _ported(run_passes(NORMALISING, stage.graph, settings, options.disable))
        return mx.compile(function) if is_compiled else function

    def call() -> list[mx.array]:
        stage, given = first, arrays
        with targets.running_on(options.device.name):
            while stage.rest:
                stage, given = stage.rest.resume(function_of(stage)(given))
            dispatch(results := function_of(stage)(given))
        return results

    return call


def step_port(done: Stepped, target: str) -> Callable[[], list[mx.array]]:
    """Return a call that does one step of a plan under `mx.compile`."""
    layer = _layer(done.step.node)
    function = mx.compile(lambda *operands: layer(*operands))

    def call() -> Any:
        with targets.running_on(target):
            submit([results := function(*done.operands)])
        return results

    return call


def _ported(graph: Graph) -> _Function:
    constants = [node for node in graph.nodes if node.is_constant]
    weights = [_held(node.constant) for node in constants]
    opened = Graph((*graph.inputs, *constants), graph.outputs)
    return lambda arrays: evaluate(
        opened, [*arrays, *(weight() for weight in weights)], function_of=_layer
    )


def _held(constant: Constant) -> Callable[[], mx.array]:
    """What follows from a module's weight is made on each call, so that no copy is kept."""
    if constant.shared:
        return constant.make
    array = constant.resident
    return lambda: array


def _kept_whole(node: Node, operands: tuple[Node, ...]) -> Node:
    """MLX has one kernel for each of these, which the importer would take apart."""
    name = node.op.removeprefix(PREFIX)
    if name == "AddMM" or (name == "RoPE" and node.attrs["arguments"][-1]):  # not its gradient
        attrs = {"name": name, **node.attrs}
        return Node("primitive", operands, attrs, infer_types("primitive", (), attrs), node.sources)
    return node.reading(operands)


def _layer(node: Node) -> Callable[..., Any]:
    """The ops' own meanings of norms are exact, and several times as slow as `mlx.nn`'s layers."""
    if node.op == "fusion":
        return lambda *operands: evaluate(node.attrs["body"], operands, function_of=_layer)
    if node.op in _NORMS and node.dtype is not DType.f64:
        return partial(_norm, node)
    return stock_function(node)


def _norm(node: Node, x: mx.array, *affine: mx.array) -> mx.array:
    return _NORMS[node.op](x, *(vector.astype(x.dtype) for vector in affine), **node.attrs)


def _group_norm(
    x: mx.array, scale: mx.array, shift: mx.array, *, groups: int, eps: float
) -> mx.array:
    by_group = x.reshape(x.shape[0], -1, groups, x.shape[-1] // groups).swapaxes(1, 2)
    normal = mx.fast.layer_norm(by_group.flatten(2), None, None, eps)
    return scale * normal.reshape(by_group.shape).swapaxes(1, 2).reshape(x.shape) + shift


_NORMS: dict[str, Callable[..., mx.array]] = {
    "group_norm": _group_norm,
    "layer_norm": mx.fast.layer_norm,
    "rms_norm": mx.fast.rms_norm,
}
