"""A graph compiler for MLX: ONNX in, fused Metal kernels out."""

from mlx_kiln import _mlx_check  # noqa: F401
from mlx_kiln.errors import InputError, KilnError, ModelError, UnsupportedError

__all__ = ["InputError", "KilnError", "ModelError", "UnsupportedError"]
