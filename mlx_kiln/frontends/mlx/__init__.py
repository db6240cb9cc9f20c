"""The MLX frontend: the lazy graph of a call becomes `mlx.*` nodes, one for each primitive."""

from mlx_kiln.frontends.mlx import arithmetic, layers, markers, movement

__all__ = ["arithmetic", "layers", "markers", "movement"]
