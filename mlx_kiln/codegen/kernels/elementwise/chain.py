"""The kernel for elementwise ops and index maps alone."""

from __future__ import annotations

import math

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.ir import Node
from mlx_kiln.ir.ops.fusion import CHAIN
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[33,40], %row : FLOAT[40]) {
  %gated = gelu(%x)
  %bent = tanh(%row)
  %y = maximum(%gated, %bent)
  return %y as "y"
}"""


@variant
class Chain(Variant):
    name, ops, summary = "fused", (CHAIN,), "one pass over memory for the whole chain"
    fuses = Fusions.GATHER | Fusions.PROLOGUE | Fusions.EPILOGUE
    examples = (Example("elementwise", _EXAMPLE),)

    def declines(self, node: Node, device: Device) -> None:
        """Decline nothing: only what the emitter can write is fused in the first place."""

    def calls(self, step: BoundStep) -> list[Node]:
        draft = Draft(step, shares_widths=True)
        shape = step.body.outputs[0].shape or (1,)
        lanes = draft.lanes(step.body.outputs)
        work = draft.store(step.body.outputs, shape, lanes)
        vectors = math.prod(shape) // lanes
        held = draft.launch_each(
            "elementwise",
            vectors,
            {},
            columns=draft.width(shape[-1] // lanes, "columns"),
            lanes=lanes,
            work=work,
        )
        return step.results(held)
