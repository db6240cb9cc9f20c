"""Finds the step at which a compiled graph first goes wrong."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import mlx.core as mx

from mlx_kiln.codegen.step import body_of
from mlx_kiln.compiler.checks.reference import deviation, reference, relative_error, tolerance
from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.ops.fusion import inner_nodes
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.stepping import step_through

_QUANTILES = 1024


def is_finite(array: mx.array) -> bool:
    return bool(mx.isfinite(array, stream=mx.cpu if array.dtype == mx.float64 else None).all())


def _name(number: int, node: Node) -> str:
    ops = " ".join(inner.op for inner in inner_nodes(node))
    origin = f"; from {', '.join(map(repr, node.sources))}" if node.sources else ""
    return f"step {number} ({ops}{origin})"


def _fingerprint(array: mx.array) -> mx.array:
    """Sorted values, which no change of layout alters."""
    with mx.stream(mx.cpu if array.dtype == mx.float64 else mx.default_device()):
        ordered = mx.sort(array.astype(mx.float32).flatten())
        quantiles = mx.concatenate([ordered[:: 1 + array.size // _QUANTILES], ordered[-1:]])
    mx.eval(quantiles)
    return quantiles


def first_overflow(compiled: Compiled, inputs: Sequence[mx.array]) -> str | None:
    for done in step_through(compiled.program, compiled.solution.device.name, inputs):
        for result, type_ in zip(done.results, done.step.node.types, strict=True):
            if not is_finite(result) and all(map(is_finite, done.operands)):
                cause = "overflows" if type_.dtype.is_half else "is not finite in"
                step = _name(done.number, done.step.node)
                return f"The first value that {cause} {type_.dtype} is made by {step}."
    return None


def first_departure(source: Graph, compiled: Compiled, inputs: Sequence[mx.array]) -> str | None:
    """Find the first step that is wrong in itself, or else the first that drifts for good."""
    target = compiled.solution.device.name
    expected: dict[tuple[str, int], list[mx.array]] = defaultdict(list)

    def record(node: Node, value: mx.array) -> None:
        for name in node.sources if node.dtype.is_float and node.size else ():
            expected[name, node.size].append(_fingerprint(value))

    with targets.running_on(target):
        reference(source, inputs, record)
    allowed = tolerance(compiled.solution.graph.nodes)
    drifting: dict[Node, str] = {}
    agreeing: list[Node] = []
    for done in step_through(compiled.program, target, inputs):
        node, number = done.step.node, done.number
        if node.choice:
            with targets.running_on(target):
                alone = body_of(node)
                error = deviation(alone, done.operands, done.results.copy, allowed)
            if error > allowed:
                what = "The kernel" if done.step.launches else "MLX's own op"
                return f"{what} of {_name(number, node)} is off by {error:.1e}."
        own = done.results[-1]
        if twins := [twin for name in node.sources for twin in expected[name, own.size]]:
            error = min(relative_error(_fingerprint(own), twin) for twin in twins)
            if error > allowed:
                drifting[node] = f"{_name(number, node)}, by {error:.1e}"
            else:
                agreeing.append(node)
    # A step may differ by design, as when it has taken in a later scale. Then a later one agrees.
    cleared = set(ancestors(agreeing))
    first = next((text for node, text in drifting.items() if node not in cleared), None)
    return first and f"The first to depart from the unoptimised graph is {first}."
