"""A graph compiler for MLX: a model in, fused Metal kernels out."""

from mlx_kiln import _mlx_check  # noqa: F401
from mlx_kiln._version import __version__
from mlx_kiln.api import Model, compile, load
from mlx_kiln.errors import FallbackWarning, InputError, KilnError, ModelError, UnsupportedError
from mlx_kiln.ir import Graph
from mlx_kiln.model.benchmark import Benchmark
from mlx_kiln.model.results import AppliedLora, Calibration, TensorInfo
from mlx_kiln.resizing import resize

__all__ = [
    "AppliedLora",
    "Benchmark",
    "Calibration",
    "FallbackWarning",
    "Graph",
    "InputError",
    "KilnError",
    "Model",
    "ModelError",
    "TensorInfo",
    "UnsupportedError",
    "__version__",
    "compile",
    "load",
    "resize",
]
