"""The converters, by family. Importing this package registers them."""

from mlx_kiln.frontends.onnx.ops import (
    attention,
    control,
    conv,
    elementwise,
    indexing,
    linear,
    norms,
    pooling,
    reductions,
    resize,
    shapes,
)

__all__ = [
    "attention",
    "control",
    "conv",
    "elementwise",
    "indexing",
    "linear",
    "norms",
    "pooling",
    "reductions",
    "resize",
    "shapes",
]
