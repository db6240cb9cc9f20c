"""The kernel that expands a packed weight, for the one step that reads it."""

from __future__ import annotations

import math
import re

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.draft import Draft
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Stock, Variant, variant
from mlx_kiln.ir import Node
from mlx_kiln.ir.ops.packed import WORD_BITS

_WORDS = ", ".join(str(0x9E3779B9 * n % 2**WORD_BITS) for n in range(1, 16))
_EXAMPLE = f"""graph(%scales : FLOAT[3,3], %zeros : FLOAT[3,3]) {{
  %y = unpack(u32[3,5]({_WORDS}), %scales, %zeros)
    {{bits=4, shape=[3, 40], blocks=[1, 16], dtype=FLOAT}}
  return %y as "y"
}}"""
_SUMMARY = "the weight stays packed, and is expanded just before it is read"


@variant
class Unpack(Variant):
    name, ops, summary = "one_pass", ("unpack",), _SUMMARY
    examples = (Example("a packed weight", _EXAMPLE),)

    def declines(self, node: Node, device: Device) -> str | None:
        return None if node.size else "no kernel is generated for empty tensors"

    def calls(self, step: BoundStep) -> list[Node]:
        weight, draft = step.anchor, Draft(step)
        words, scales, zeros = (draft.input(x) for x in weight.inputs)
        bits = weight.attrs["bits"]
        lanes = draft.lanes([weight], widest=WORD_BITS // bits)
        held = draft.launch_each(
            "unpack",
            weight.size // lanes,
            {},
            columns=weight.shape[-1] // lanes,
            lanes=lanes,
            bits=bits,
            words=words,
            scales=scales,
            zeros=zeros,
            has_zeros=weight.inputs[2].rank > 0,
            block=_block_offset(weight),
            epilogue=draft.epilogue(weight, step.body.outputs, lanes),
        )
        return step.results(held)


@variant
class StockUnpack(Stock):
    ops, summary = ("unpack",), f"{_SUMMARY}, by MLX's own ops"


def _block_offset(weight: Node) -> str:
    """Spell where lane `e`'s scale lies, without the first axis' size, which may vary."""
    shape, counts, terms = weight.shape, weight.inputs[1].shape, []
    for axis, block in enumerate(weight.attrs["blocks"]):
        if counts[axis] > 1:
            row = f"row / {math.prod(shape[axis + 1 : -1])}" + f" % {shape[axis]}" * (axis > 0)
            index = "(column + e)" if axis == len(shape) - 1 else row
            terms.append(f"{index} / {block} * {math.prod(counts[axis + 1 :])}")
    return re.sub(r" [*/] 1\b", "", " + ".join(terms)) or "0"
