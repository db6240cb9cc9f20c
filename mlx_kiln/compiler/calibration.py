"""Finds, from sample inputs, the nodes that overflow or lose accuracy in half."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import mlx.core as mx

from mlx_kiln.codegen.devices import Device
from mlx_kiln.compiler.checks.reference import reference_function
from mlx_kiln.ir import DType, Graph, Kind, Node, kind_of, traits
from mlx_kiln.ir.graph import ancestors
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.ops.elementwise import widened
from mlx_kiln.ir.table import is_local
from mlx_kiln.passes.normalising.precision import half_type
from mlx_kiln.passes.normalising.wide_values import ADJUSTABLE, wide_values
from mlx_kiln.passes.pipeline import NORMALISING, run_passes
from mlx_kiln.passes.specialise import Stage
from mlx_kiln.runtime import targets
from mlx_kiln.settings import Settings

_MARGIN = 2
"""Other inputs will make somewhat larger values than the samples."""
_ROUNDINGS = 20
"""An op loses accuracy if it makes its operands' rounding this many times larger."""


def needing_float32(
    stage: Stage, inputs: list[mx.array], device: Device, disable: Collection[str]
) -> dict[str, str]:
    """Return the nodes that fail in half, each with the reason, from this stage to the end."""
    found: dict[str, str] = {}
    settings = device.settings
    while True:
        graph = run_passes(NORMALISING, stage.graph, settings, (*disable, "precision"))
        trial = _Trial(graph, settings)
        with targets.running_on(device.name):
            outputs = evaluate(graph, inputs, function_of=trial.watching)
        found = {name: why for node, why in trial.failing.items() for name in node.sources} | found
        if not stage.rest:
            return found
        pairs = zip(outputs, graph.outputs, strict=True)
        stage, inputs = stage.rest.resume([x.astype(node.dtype.mlx) for x, node in pairs])


class _Trial:
    """Runs the graph in float32, and looks at each op as half precision would have it."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._is_mixed = settings.precision == "mixed"
        self._half = half_type(graph, settings.precision)
        self._already = wide_values(graph, self._half, settings.wide_names)
        self._users = graph.users
        self._sizes: dict[Node, float] = {}
        self.failing: dict[Node, str] = {}

    def watching(self, node: Node) -> Callable[..., Any]:
        function = reference_function(node)

        def run(*operands: mx.array) -> Any:
            result = function(*operands)
            mx.eval(result)
            half = self._half or next(
                (x.dtype for x in (node, *node.inputs) if x.dtype.is_half), None
            )
            if half and node.size and len(node.types) == 1 and not isinstance(result, list):
                self._examine(node, half, function, operands, result)
            return result

        return run

    def _examine(
        self,
        node: Node,
        half: DType,
        function: Callable[..., mx.array],
        operands: Sequence[mx.array],
        result: mx.array,
    ) -> None:
        limits, is_product = mx.finfo(half.mlx), bool(traits(node).multiplies)
        most = limits.max / _MARGIN
        count = 3 if node.op == "attention" else 1 if node.op.endswith("_norm") else len(operands)
        self._sizes[node] = _largest(result)
        if self._is_mixed and not is_product:
            return
        if any(_largest(x) > most for x in operands[:count] if _is_adjustable(x)):
            self._keep(node, f"it reads {max(map(_largest, operands[:count])):.3g}")
        elif node.dtype not in ADJUSTABLE:
            return
        elif not self._is_mixed and (size := _largest_made(node, operands, result)) > most:
            self._keep(node, f"it reaches {size:.3g}")
        elif kind_of(node) is not Kind.INDEX_MAP and node not in self._already:
            rounded = [x.astype(half.mlx) if _is_adjustable(x) else x for x in operands[:count]]
            own = function(*rounded, *operands[count:])
            own = own if self._is_mixed else own.astype(half.mlx)
            singular = [user for user in self._users[node] if _is_singular_at_zero(user, node)]
            vanishes = bool(singular) and bool(((own == 0) & (result != 0)).any())
            for user in singular * vanishes:
                self._keep(user, "its operand would round to zero")
            error = 1.0 if vanishes else _relative_rms(own, result)
            if error > _ROUNDINGS * limits.eps:
                self._keep(node, f"rounding puts it off by {error:.0%}")
                for x in self._makers(node) if not self._is_mixed else ():
                    self._keep(x, "an op that reads it needs its digits")

    def _makers(self, node: Node) -> Iterator[Node]:
        """Return a node's operands, and theirs while they only pass on values of such a size."""

        def passed_on(x: Node) -> list[Node]:
            if x is node:
                return list(x.inputs)
            least = self._sizes.get(x, 0) / _MARGIN
            return [y for y in x.inputs if is_local(x) and self._sizes.get(y, -1) >= least]

        return (x for x in ancestors([node], operands_of=passed_on) if x in self._sizes)

    def _keep(self, node: Node, reason: str) -> None:
        if node not in self._already:
            self.failing.setdefault(node, reason)


def _is_singular_at_zero(user: Node, operand: Node) -> bool:
    return user.op in ("log", "div") and user.inputs[-1] is operand


def _is_adjustable(x: mx.array) -> bool:
    return bool(x.size) and DType.of(x) in ADJUSTABLE


def _largest(x: mx.array) -> float:
    return float(mx.where(mx.isfinite(x), mx.abs(x), 0).max()) if _is_adjustable(x) else 0.0


def _largest_made(node: Node, operands: Sequence[mx.array], result: mx.array) -> float:
    """Return the largest value that a node makes. For an attention, that includes its scores."""
    if node.op != "attention":
        return _largest(result)
    q, k = (_largest(mx.linalg.norm(widened(x), axis=-1)) for x in operands[:2])
    return max(_largest(result), q * k * abs(float(node.attrs["scale"])))


def _relative_rms(result: mx.array, expected: mx.array) -> float:
    counted = mx.isfinite(expected)
    gap, expected = (mx.where(counted, x, 0) for x in (widened(result) - expected, expected))
    size = float(mx.linalg.norm(expected.flatten()))
    return float(mx.linalg.norm(mx.nan_to_num(gap, size).flatten())) / size if size else 0.0
