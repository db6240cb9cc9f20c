"""A linear layer on a convolution's kernel, which has the epilogue that MLX's product lacks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mlx_kiln.codegen.bounds import Bound
from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.kernels.conv.few_rows import FewRows
from mlx_kiln.codegen.kernels.conv.implicit_gemm import ImplicitGemm
from mlx_kiln.codegen.step import BoundStep
from mlx_kiln.codegen.variant import Example, Variant, variant
from mlx_kiln.ir import Builder, Node, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.table import LEAVES
from mlx_kiln.settings import Fusions

_EXAMPLE = """graph(%x : FLOAT[3,ROWS,40], %w : FLOAT[40,72], %bias : FLOAT[72]) {
  %sums = matmul(%x, %w)
  %biased = add(%sums, %bias)
  %y = gelu(%biased)
  return %y as "y"
}"""
_GATED = """graph(%x : FLOAT[3,45,40], %w : FLOAT[40,80], %bias : FLOAT[80]) {
  %sums = matmul(%x, %w, %bias)
  %value = slice(%sums) {axis=2, start=0, count=40, step=1}
  %gate = slice(%sums) {axis=2, start=40, count=40, step=1}
  %open = gelu(%gate)
  %y = mul(%value, %open)
  return %y as "y"
}"""


def _as_convolution(build: Builder, x: Node, weight: Node) -> Node:
    """Build the product with a weight that is [outputs, ..., inputs], on a list of rows."""
    one, none = weight.shape[1:-1], (0,) * (weight.rank - 2)
    rows = build.reshape(x, (x.size // x.shape[-1], *one, x.shape[-1]))
    window = {"strides": one, "dilations": one, "low": none, "high": none}
    return build.emit("conv", rows, weight, **window, groups=1, dtype=x.dtype)


def _stand_in(product: Node) -> Node:
    """Return a dense convolution of the same sizes."""
    x, weight = product.inputs[:2]
    inputs, outputs = weight.shape
    swapped = input_node("", TensorType(weight.dtype, (outputs, 1, inputs)))
    return _as_convolution(Builder(), input_node("", x.type), swapped)


class _Linear(Variant):
    ops = ("matmul",)
    fuses = Fusions.GATHER | Fusions.EPILOGUE
    margin = 1.1
    kernel: Variant

    def declines(self, node: Node, device: Device) -> str | None:
        x, weight = node.inputs[:2]
        is_matrix = weight.op in LEAVES and weight.rank == 2 and weight.size > 1
        if not is_matrix or x is weight or not node.dtype.is_float:
            return "it is for linear layers with stored weights"
        if device.settings.is_exact:
            return "the bit-exact mode keeps MLX's order of sums"
        return super().declines(node, device) or self.kernel.declines(_stand_in(node), device)

    def bounds(self, node: Node, device: Device) -> list[Bound]:
        return list(self.kernel.bounds(_stand_in(node), device))

    def calls(self, step: BoundStep) -> Sequence[Node]:
        build, product = Builder(), step.anchor
        stored = build.transpose(step.stored[product.inputs[1]], (1, 0))
        # As images of one position, its tile may suit its rows: see `has_any_rows`.
        (outputs, inputs), window = stored.shape, (1, 1) if product.rank > 2 else ()
        swapped = input_node("swapped", TensorType(stored.dtype, (outputs, *window, inputs)))

        def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
            if node is not product:
                return replace(node, inputs=operands)
            y = build.reshape(_as_convolution(build, operands[0], swapped), node.shape)
            return build.emit("add", y, operands[2]) if operands[2:] else y

        return self.kernel.calls(step.rewritten(rebuild, {swapped: stored}))


@variant
class TiledLinear(_Linear):
    kernel = ImplicitGemm()
    fuses = _Linear.fuses | Fusions.GATE
    name, summary = kernel.name, "a matrix tile that applies the epilogue"
    examples = (
        Example("linear layer, with its epilogue", _EXAMPLE.replace("ROWS", "45")),
        Example("linear layer, with a gate", _GATED),
    )


@variant
class SmallLinear(_Linear):
    kernel = FewRows()
    name, summary = kernel.name, kernel.summary
    examples = (Example("small linear layer, with its epilogue", _EXAMPLE.replace("ROWS", "2")),)
