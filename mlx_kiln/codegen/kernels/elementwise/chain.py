"""The kernel for elementwise ops and index maps alone."""

from __future__ import annotations

import math

from mlx_kiln.codegen.emit.writer import KernelWriter
from mlx_kiln.codegen.variant import BoundStep, Example, Variant, variant
from mlx_kiln.ir import Node
from mlx_kiln.ir.ops.fusion import CHAIN
from mlx_kiln.settings import Fusions, Settings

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

    def declines(self, node: Node, settings: Settings) -> None:
        """Only what the emitter can write is fused in the first place."""

    def lower(self, step: BoundStep) -> list[Node]:
        writer = KernelWriter(step)
        shape = step.body.outputs[0].shape or (1,)
        lanes = writer.lanes(step.body.outputs)
        work = writer.expressions()
        at = work.code.at_row(shape, "row", "column", lanes)
        for output in step.body.outputs:
            work.store(output, at)
        vectors = math.prod(shape) // lanes
        held = writer.launch_each(
            "elementwise", vectors, {}, columns=shape[-1] // lanes, lanes=lanes, work=work.code
        )
        return step.results(held)
