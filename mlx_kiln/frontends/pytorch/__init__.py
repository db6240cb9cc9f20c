"""The PyTorch frontend. Only `dialect` and `ops`, which saved files need, work without PyTorch."""

from mlx_kiln.frontends.pytorch import ops  # noqa: F401  (registers the converters)
