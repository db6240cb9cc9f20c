"""What the bit-exact variants share."""

from __future__ import annotations

from mlx_kiln.codegen.devices import Device
from mlx_kiln.codegen.variant import Example, Variant
from mlx_kiln.ir import DType, Node
from mlx_kiln.settings import Fusions, Numerics

_BLOCK = """graph(%x : FLOAT[1,64,64,4], %w : FLOAT[8,3,3,4], %affine : FLOAT[8]) {
  %sums = conv(%x, %w)
    {strides=[1, 1], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=1, dtype=FLOAT}
  %normal = group_norm(%sums, %affine, %affine) {groups=2, eps=1e-05}
  %y = silu(%normal)
  return %y as "y"
}"""


def in_both_orders(name: str, text: str, arm64: str, x86_64: str) -> list[Example]:
    """Return an example for each order of sums, with the digest of PyTorch's result."""
    digests: dict[Numerics, str] = {"torch-arm64": arm64, "torch-x86_64": x86_64}
    return [
        Example(f"{name}, as {order}", text, {}, order, (DType.f16,), digest)
        for order, digest in digests.items()
    ]


BLOCK_EXAMPLES = in_both_orders("large block", _BLOCK, "5d0bdb68befc", "b91a11af8c66")


class ExactVariant(Variant):
    is_exact = True
    fuses = Fusions.GATHER | Fusions.EPILOGUE

    def declines(self, node: Node, device: Device) -> str | None:
        is_half = node.inputs[0].dtype is DType.f16 and all(x.size for x in node.inputs)
        return None if is_half else "PyTorch's order is only kept in float16"
