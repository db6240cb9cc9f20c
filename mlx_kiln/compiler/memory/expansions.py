"""Keeps the weights that are expanded for one step from taking back what packing them saves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mlx_kiln.codegen.program import Lowered, Program
from mlx_kiln.ir import Graph, Node
from mlx_kiln.ir.ops.packed import weight_size
from mlx_kiln.settings import Settings

_SHARE = 8
"""One part in this many of a model's packed weights may be expanded between two waits."""


def sparing(graph: Graph, settings: Settings) -> Settings:
    """Settings under which no product expands, for speed alone, over a quarter of the weights."""
    name, machine = "packed.expanded_bytes", settings.machine
    products = {x.inputs[1]: x for x in graph.nodes if x.op == "quantised_matmul"}.values()
    if not products:
        return settings
    room = 2 * sum(weight_size(x) * x.dtype.itemsize for x in products) // _SHARE
    return replace(settings, machine=machine.adapted(name, min(room, machine.thresholds[name])))


def window_ends(program: Program, scratch: Mapping[Node, int]) -> dict[Node, bool]:
    """The calls before which to wait, so that MLX frees what packed weights have taken so far.

    Each with whether to wait for all work, as where a few weights make up most of the model.
    """
    taken: dict[Node, int] = {}
    as_floats = 0
    for step in program.steps:
        for call in step.calls:
            if call.op == "quantised_matmul":
                taken[call] = scratch[call]
                as_floats += weight_size(call) * call.dtype.itemsize
            elif _expands_a_weight(step, call):
                taken[call] = scratch[call] + call.type.nbytes
                as_floats += call.type.nbytes
    held, ends = 0, {}
    for call, size in taken.items():
        if held and _SHARE * (held + size) > as_floats:
            ends[call] = 2 * (held + size) > as_floats
            held = 0
        held += size
    return ends


def _expands_a_weight(step: Lowered, call: Node) -> bool:
    """A whole one, and not the rows of a gather."""
    expands = call.op == "dequantise" or (step.node.op == "unpack" and call in step.results)
    return expands and call.inputs[0].is_constant
