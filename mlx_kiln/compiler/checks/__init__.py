"""Compares compiled steps with stock MLX, on the device at hand."""
