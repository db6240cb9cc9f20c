"""A small graph for each family of kernels, in the IR's text form."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from mlx_kiln.ir import DType


@dataclass(frozen=True)
class Case:
    name: str
    text: str
    """FLOAT stands for each of `dtypes`."""
    options: dict[str, Any] = field(default_factory=dict)
    dtypes: tuple[DType, ...] = (DType.f32, DType.f16, DType.bf16)


_TWO_PASS = {"thresholds": {"group_norm.fused_elements": 0}}
_GROUP_NORM = """graph(%x : FLOAT[2,19,21,96], %affine : FLOAT[96]) {
  %normal = group_norm(%x, %affine, %affine) {groups=32, eps=1e-05}
  %y = silu(%normal)
  return %y as "y"
}"""
_CONVOLUTION = """graph(%x : FLOAT[2,9,7,24], %w : FLOAT[72,3,3,24], %bias : FLOAT[72]) {
  %large = upsample(%x) {factors=[1, 2, 1, 1]}
  %sums = conv(%large, %w)
    {strides=[1, 1], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=1, dtype=FLOAT}
  %biased = add(%sums, %bias)
  %y = group_norm(%biased, %bias, %bias) {groups=9, eps=1e-05}
  return %y as "y", %biased as "biased"
}"""

CASES = (
    Case(
        "elementwise",
        """graph(%x : FLOAT[33,40], %row : FLOAT[40]) {
          %gated = gelu(%x)
          %bent = tanh(%row)
          %y = maximum(%gated, %bent)
          return %y as "y"
        }""",
    ),
    Case("group norm, fused", _GROUP_NORM),
    Case("group norm, two passes", _GROUP_NORM, _TWO_PASS),
    Case(
        "layer norm and softmax",
        """graph(%x : FLOAT[19,1000], %affine : FLOAT[1000]) {
          %normal = layer_norm(%x, %affine, %affine) {eps=1e-05}
          %y = softmax(%x)
          return %normal as "normal", %y as "y"
        }""",
    ),
    Case("convolution, with gather, epilogue and moments", _CONVOLUTION, _TWO_PASS),
)
