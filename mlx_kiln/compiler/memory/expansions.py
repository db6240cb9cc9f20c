"""Keeps the weights that are expanded for one step from taking back what packing them saves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from mlx_kiln.codegen.program import Schedule
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.ops.packed import weight_size
from mlx_kiln.settings import Settings

_SHARE = 8
"""One part in this many of a model's packed weights may be expanded between two waits."""


def sparing(graph: Graph, settings: Settings) -> Settings:
    """Return settings under which no product expands over a quarter of the weights for speed."""
    name = "packed.expanded_bytes"
    products = {x.inputs[1]: x for x in graph.nodes if x.op == "quantised_matmul"}.values()
    if not products:
        return settings
    room = 2 * sum(weight_size(x) * x.dtype.itemsize for x in products) // _SHARE
    return settings.with_default(name, min(room, settings.threshold(name)))


def window_ends(steps: Iterable[Schedule], scratch: Mapping[Node, int]) -> dict[int, bool]:
    """Return the numbers of the calls before which to wait, so that MLX frees expanded weights.

    Each comes with whether to wait for all work, as where a few weights make up most of the model.
    """
    taken: dict[int, int] = {}
    as_floats = 0
    calls = ((step, call) for step in steps for call in step.calls)
    for number, (step, call) in enumerate(calls):
        if call.op == "quantised_matmul":
            taken[number] = scratch[call]
            as_floats += weight_size(call) * call.dtype.itemsize
        elif _expands_a_weight(step, call):
            taken[number] = scratch[call] + call.type.nbytes
            as_floats += call.type.nbytes
    held, ends = 0, {}
    for number, size in taken.items():
        if held and _SHARE * (held + size) > as_floats:
            ends[number] = 2 * (held + size) > as_floats
            held = 0
        held += size
    return ends


def _expands_a_weight(step: Schedule, call: Node) -> bool:
    """Whether a call expands a whole weight, and not the rows of a gather."""
    expands = call.op == "dequantise" or (step.node.op == "unpack" and call in step.results)
    return expands and call.inputs[0].is_constant
