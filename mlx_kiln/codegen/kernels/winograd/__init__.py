"""Winograd's convolution: two generated transforms around MLX's matrix product."""
