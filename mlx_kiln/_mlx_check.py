"""Imported first, so that a missing MLX back end is reported with its cure."""

try:
    import mlx.core  # noqa: F401
except ImportError as error:
    raise ImportError(
        "MLX has no back end here. Install mlx-kiln with the [cpu] extra, or with [cuda] for an "
        'NVIDIA GPU: pip install ".[cpu]"'
    ) from error
