"""A small linear layer on a few rows, as in a squeeze-and-excite block.

It would be one or two matrix tiles, each in a long loop, with the rest of the device idle.
"""

from __future__ import annotations

import math
from typing import Literal

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import THREADS, Draft
from mlx_kiln.codegen.emit.expressions import instructions
from mlx_kiln.codegen.emit.snippet import in_row
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.codegen.work import Work
from mlx_kiln.ir import Node
from mlx_kiln.ir.table import multiplies
from mlx_kiln.ir.types import ceil_div, ceil_power_of_two
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[5,1,1,328], %w : FLOAT[10,1,1,328], %bias : FLOAT[10]) {
  %sums = conv(%x, %w)
    {strides=[1, 1], dilations=[1, 1], low=[0, 0], high=[0, 0], groups=1, dtype=FLOAT}
  %biased = add(%sums, %bias)
  %y = sigmoid(%biased)
  return %y as "y"
}"""
_OWN_ROWS = 4
"""The rows that share each load of the weights."""
_LARGEST_TEAM = 32
_MOST_WEIGHTS = 2**20
"""They are read again for every few rows, and so must stay in cache."""


def is_small_layer(conv: Node) -> bool:
    """Whether it is a linear layer of few weights, on images of one position.

    A sparse layer has no spatial axis, and is left out: one kernel serves scenes of every size.
    """
    x, weight = conv.inputs
    positions = math.prod((*x.shape[1:-1], *conv.shape[1:-1], *weight.shape[1:-1]))
    is_plain = positions == conv.attrs["groups"] == 1 and not any(conv.attrs["low"])
    return is_plain and conv.rank > 2 and weight.size <= _MOST_WEIGHTS


def row_count(conv: Node, relation: Literal["<=", ">"]) -> Bound:
    return Bound(conv.shape[0], "rows", relation, "conv.few_rows")


@variant
class FewRows(Variant):
    name, ops, summary = "few_rows", ("conv",), "a team of threads sums each output"
    fuses = Fusions.GATHER | Fusions.EPILOGUE
    examples = (Example("linear layer on a few rows", _EXAMPLE),)

    def declines(self, node: Node, device: Device) -> str | None:
        if not is_small_layer(node) or node.size >= 2**31 - THREADS:
            return "it is for small linear layers"
        return super().declines(node, device)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return [row_count(node, "<=")]

    def calls(self, step: BoundStep) -> list[Node]:
        conv, draft = step.anchor, Draft(step)
        (x, weight), rows, outputs = conv.inputs, conv.shape[0], conv.shape[-1]
        lanes, depth = draft.lanes(conv.inputs), x.shape[-1]
        team = min(_LARGEST_TEAM, ceil_power_of_two(ceil_div(depth // lanes, 2)))
        products = ceil_div(rows, _OWN_ROWS) * _OWN_ROWS * weight.size
        held = draft.launch(
            "few_rows",
            ceil_div(ceil_div(rows, _OWN_ROWS) * outputs, THREADS // team),
            {"rows": rows},
            arithmetic=Work(0, multiplies(conv), instructions=products * instructions(x) / 2),
            team=team,
            own_rows=_OWN_ROWS,
            outputs=outputs,
            depth=depth,
            lanes=lanes,
            weights=draft.read(weight, lanes, in_row("column", "c"), "weight"),
            gather=draft.read(x, lanes, in_row("row", "c")),
            epilogue=draft.epilogue(conv, step.body.outputs, 1),
        )
        return step.results(held)
