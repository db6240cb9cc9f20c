"""The PyTorch frontend. Importing it imports PyTorch."""

from mlx_kiln.frontends.pytorch.tracer import TorchTracer

__all__ = ["TorchTracer"]
