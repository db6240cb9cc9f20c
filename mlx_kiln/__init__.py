"""A graph compiler for MLX: ONNX in, fused Metal kernels out."""

from mlx_kiln import _mlx_check  # noqa: F401
from mlx_kiln._version import __version__
from mlx_kiln.api import Calibration, Model, compile, load
from mlx_kiln.errors import InputError, KilnError, ModelError, UnsupportedError
from mlx_kiln.ir import Graph
from mlx_kiln.resizing import resize

__all__ = [
    "Calibration",
    "Graph",
    "InputError",
    "KilnError",
    "Model",
    "ModelError",
    "UnsupportedError",
    "__version__",
    "compile",
    "load",
    "resize",
]
