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
_GROUPED = """graph(%x : FLOAT[2,5,7,6,24], %each : FLOAT[24,3,3,3,1], %w : FLOAT[16,1,3,3,6]) {
  %y = conv(%x, %each) {strides=[1, 2, 1], dilations=[1, 1, 1],
    low=[1, 1, 1], high=[1, 1, 1], groups=24, dtype=FLOAT}
  %z = conv(%x, %w) {strides=[1, 1, 1], dilations=[1, 1, 1],
    low=[0, 0, 0], high=[0, 0, 0], groups=4, dtype=FLOAT}
  return %y as "y", %z as "z"
}"""
_RESAMPLING = """graph(%x : FLOAT[2,9,7,12]) {
  %y = resample(%x,
    i32[2,3](0, 3, 7, 1, 4, 8), f32[2,3](0.75, 0.5, 0.25, 0.25, 0.5, 0.75),
    i32[2,2](0, 5, 2, 6), f32[2,2](1.25, 0.5, -0.25, 0.5)) {axes=[1, 2]}
  return %y as "y"
}"""
_STRIPS = """graph(%top : FLOAT[2,9,21,24], %bottom : FLOAT[2,5,21,24], %scale : f32[24]) {
  %first = moments(%top) {groups=4}
  %second = moments(%bottom) {groups=4}
  %parts = concat(%first, %second) {axis=0}
  %centre = merge_moments(%parts, %scale) {eps=1e-05}
  %gain = result(%centre) {index=1} : f32[2,24]
  return %centre as "centre", %gain as "gain"
}"""
_IN_TORCHS_ORDER = """graph(%x : FLOAT[1,64,64,4], %w : FLOAT[8,3,3,4], %affine : FLOAT[8]) {
  %sums = conv(%x, %w)
    {strides=[1, 1], dilations=[1, 1], low=[1, 1], high=[1, 1], groups=1, dtype=FLOAT}
  %normal = group_norm(%sums, %affine, %affine) {groups=2, eps=1e-05}
  %y = silu(%normal)
  return %y as "y"
}"""
# The cells are noise, rounded to whole numbers, so most have neighbours and some repeat.
_SPARSE = """graph(%places : f32[200,4], %dice : f32[200,1], %x : FLOAT[200,24],
                   %w : FLOAT[40,27,24]) {
  %given = cast(%places) {dtype=i32}
  %live = less(%dice, f32[](1))
  %cells = spread_cells(%given, %live) {exact=true, stride=[1, 1, 1],
    taps=[1, 1, 1], scale=[1, 1, 1], start=[0, 0, 0], gap=[1, 1, 1], divisor=[1, 1, 1]}
  %keys = result(%cells) {index=2} : i64[200]
  %order = sort_order(%keys)
  %ascending = find_repeats(%cells, %keys, %order) {unique=false}
  %first = result(%ascending) {index=1} : i32[200]
  %map = neighbours(%cells, %cells, %ascending, %order)
    {taps=[3, 3, 3], scale=[1, 1, 1], start=[-1, -1, -1], gap=[1, 1, 1], divisor=[1, 1, 1]}
  %taps = gather_rows(%x, %map) {fill=0.0}
  %y = conv(%taps, %w) {strides=[1], dilations=[1], low=[0], high=[0], groups=1, dtype=FLOAT}
  %mean = pool_rows(%x, %map, f32[](1)) {how="mean"}
  %highest = pool_runs(%x, %order, i32[4](0, 1, 70, 200)) {how="max"}
  return %first as "first", %map as "map", %y as "y", %mean as "mean", %highest as "highest"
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
    Case("convolution, depthwise and grouped", _GROUPED),
    Case("resampling, fused", _RESAMPLING),
    Case("resampling, separable", _RESAMPLING, {"thresholds": {"resize.fused_elements": 0}}),
    Case("moments of strips, merged", _STRIPS),
    Case("sparse maps, convolution and pooling", _SPARSE),
    *(
        Case(f"{name}, as {numerics}", text, {"numerics": numerics}, (DType.f16,))
        for numerics in ("torch-arm64", "torch-x86_64")
        for name, text in (("small group norm", _GROUP_NORM), ("large block", _IN_TORCHS_ORDER))
    ),
)
