"""Gradients through generated kernels."""
