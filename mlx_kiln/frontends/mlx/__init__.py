"""The MLX frontend: a traced function becomes a graph of `mlx.*` nodes, one for each primitive."""

from mlx_kiln.frontends.mlx import arithmetic, layers, movement
from mlx_kiln.frontends.mlx.tracer import MlxTracer

__all__ = ["MlxTracer", "arithmetic", "layers", "movement"]
