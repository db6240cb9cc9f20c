"""The yardstick of every check, and how far a result is from it.

It is the ops' meanings in float32, but with convolutions summed tap by tap from matrix products.
So it depends on none of the routes that MLX's convolution takes on a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.ir import Builder, DType, Graph, Node
from mlx_kiln.ir.interpret import evaluate, stock_function
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.ops.fusion import unfused
from mlx_kiln.ir.ops.gradients import GRADIENT_OPS
from mlx_kiln.ir.ops.moments import merge_moments
from mlx_kiln.ir.table import is_view, traits
from mlx_kiln.passes.splitting.split import Splitter
from mlx_kiln.passes.splitting.streams import one_by_one
from mlx_kiln.passes.splitting.sweeps import Sweep, Sweeps

_TOLERANCES = {DType.bf16: 5e-2, DType.f16: 1e-2}
_STRIP_ELEMENTS = 2**15
_MOST_STRIPS = 64
_SPARED_AT_STEPS = 0.03
"""The share of results that may differ after an op such as `floor`, as rounding can flip them."""


def reference(
    graph: Graph,
    inputs: Sequence[mx.array],
    observe: Callable[[Node, mx.array], None] = lambda node, value: None,
    *,
    rounds: bool = False,
) -> list[mx.array]:
    """The graph's outputs. If it `rounds`, each value has its own type, and not float32."""

    def finish(node: Node, value: mx.array) -> None:
        mx.eval(value)  # so that one op's temporaries exist at a time
        observe(node, value)

    return evaluate(graph, inputs, finish, partial(reference_function, rounds=rounds))


def reference_function(node: Node, *, rounds: bool = False) -> Callable[..., Any]:
    if node.op == "conv" and node.dtype is not DType.f64 and node.size and node.inputs[0].size:
        dtype = node.dtype.mlx if rounds else mx.float32
        return lambda x, weight: _by_taps(node, x, weight).astype(dtype)
    if rounds or is_view(node) or node.op == "bitcast":
        return stock_function(node)
    halves = (name for name, x in node.attrs.items() if isinstance(x, DType) and x.is_half)
    wide = stock_function(replace(node, attrs={**node.attrs, **dict.fromkeys(halves, DType.f32)}))
    return lambda *operands: wide(*map(widened, operands))


def _by_taps(conv: Node, x: mx.array, weight: mx.array) -> mx.array:
    attrs, groups = conv.attrs, conv.attrs["groups"]
    x = mx.pad(x, [(0, 0), *zip(attrs["low"], attrs["high"], strict=True), (0, 0)])
    total = mx.array(0.0)
    for tap in np.ndindex(weight.shape[1:-1]):
        axes = zip(tap, attrs["dilations"], attrs["strides"], conv.shape[1:-1], strict=True)
        under = [slice(i * gap, i * gap + (n - 1) * step + 1, step) for i, gap, step, n in axes]
        rows = widened(x[:, *under]).reshape(-1, groups, weight.shape[-1]).swapaxes(0, 1)
        columns = widened(weight[:, *tap]).reshape(groups, -1, weight.shape[-1]).swapaxes(1, 2)
        total += rows @ columns
        mx.eval(total)
    return total.swapaxes(0, 1).reshape(conv.shape)


def deviation(
    graph: Graph, inputs: Sequence[mx.array], run: Callable[[], list[mx.array]], allowed: float
) -> float:
    """How far the results of `run` are from the yardstick for a few steps.

    A kernel may round less often than the graph does, and a GPU's own ops may be what is wrong.
    So an error above `allowed` stands only if rounding, and then the CPU, bear it out.
    """
    plain = unfused(graph)
    outputs = (plain.with_outputs([output]) for output in plain.outputs)
    samples = list(map(_sample, outputs, run()))  # which alone are kept
    spared = 0 if all(traits(node).smooth for node in plain.nodes) else _SPARED_AT_STEPS

    def error(rounds: bool) -> float:
        return max(
            relative_error(own, expected, spared)
            for strips, results in samples
            for own, expected in zip(results, reference(strips, inputs, rounds=rounds), strict=True)
        )

    least = math.inf
    for device, rounds in product((mx.default_device(), mx.Device(mx.cpu)), (False, True)):
        if least > allowed:
            with mx.stream(device):
                least = min(least, error(rounds))
    return least


def _sample(graph: Graph, result: mx.array) -> tuple[Graph, list[mx.array]]:
    """A large output's first, middle and last strips, and copies of those rows of `result`."""
    (output,) = graph.outputs
    if output.op in ("moments", "norm_factors"):
        return _statistics_by_strips(graph, result)
    if output.op in GRADIENT_OPS:  # each result sums over every row
        return graph, [result]
    strips, axis = _strips(graph, output)
    if len(strips) == 1:
        return graph, [result]
    parts = mx.split(result, np.cumsum([x.shape[axis] for x in strips[:-1]]).tolist(), axis)
    chosen = sorted({0, len(strips) // 2, len(strips) - 1})
    copies = [mx.pad(parts[index], 0) for index in chosen]
    mx.eval(copies)
    return graph.with_outputs(strips[index] for index in chosen), copies


def _strips(graph: Graph, x: Node) -> tuple[Sequence[Node], int]:
    """The nodes that make a value strip by strip from the graph's inputs, and their axis."""

    def count(sweep: Sweep) -> int:
        largest = max(node.size for node in (*sweep.nodes, *sweep.reads))
        return min(_MOST_STRIPS, sweep.rows // 2, largest // _STRIP_ELEMENTS)

    # The cast changes nothing. It gives even an input a sweep, and makes any concat the strips'.
    sweeps = Sweeps(graph.with_outputs([Builder().emit("cast", x, dtype=x.dtype)]))
    joined = Splitter(sweeps, one_by_one(sweeps.in_order(sweeps.optional), count)).run().outputs[-1]
    return (joined.inputs, joined.attrs["axis"]) if joined.op == "concat" else ([x], 0)


def _statistics_by_strips(graph: Graph, result: mx.array) -> tuple[Graph, list[mx.array]]:
    """A norm's factors, merged from strips. Bare moments are compared as such factors too."""
    build, (output,) = Builder(), graph.outputs
    groups, eps = output.attrs["groups"], output.attrs.get("eps", 1e-5)
    parts = [build.emit("moments", x, groups=groups) for x in _strips(graph, output.inputs[0])[0]]
    if output.op == "moments":
        scale, result = (
            build.full((groups,), 1, DType.f32),
            merge_moments(result, mx.ones(groups), eps=eps),
        )
    else:
        scale = output.inputs[1]
    merged = build.emit("merge_moments", build.emit("concat", *parts, axis=0), scale, eps=eps)
    return graph.with_outputs([merged]), [result]


def tolerance(values: Iterable[Node]) -> float:
    """The error that the narrowest of these types explains."""
    return max((_TOLERANCES.get(value.dtype, 1e-4) for value in values), default=1e-4)


def relative_error(result: mx.array, expected: mx.array, spared: float = 0) -> float:
    """The largest error over the largest value. A NaN or infinity must be matched exactly.

    The share `spared` of the elements, those with the largest errors, does not count.
    """
    if result.shape != expected.shape:
        return math.inf
    with mx.stream(mx.cpu if expected.dtype == mx.float64 else mx.default_device()):
        if not mx.issubdtype(expected.dtype, mx.floating) or not expected.size:
            return 0.0 if (result != expected).sum() <= spared * expected.size else math.inf
        result, expected = result.astype(mx.float32), expected.astype(mx.float32)
        same = (result == expected) | (mx.isnan(result) & mx.isnan(expected))
        gap = mx.nan_to_num(mx.abs(result - expected), math.inf, math.inf)
        gap, count = mx.where(same, 0, gap).flatten(), int(spared * expected.size)
        error = float(mx.sort(gap)[-1 - count] if count else gap.max())
        largest = float(mx.where(mx.isfinite(expected), mx.abs(expected), 0).max())
    return error / largest if largest else math.inf if error else 0.0
