"""Attention, on MLX's kernels or on a generated one for short windows."""
