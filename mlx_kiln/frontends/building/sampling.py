"""Reads an image at computed, fractional positions."""

from __future__ import annotations

from mlx_kiln.ir import Builder, DType, Node


def sampled(
    b: Builder, x: Node, grid: Node, mode: str, padding_mode: str, align_corners: bool
) -> Node:
    """PyTorch's `grid_sample`, for any number of spatial axes."""
    image = b.channels_last(x if x.dtype.is_float else b.cast(x, DType.f32))
    grid = b.cast(grid, DType.f64) if x.dtype is DType.f64 else grid
    attrs = {"mode": mode.removeprefix("bi"), "padding": padding_mode}
    y = b.emit("sample", grid, image, **attrs, align_corners=bool(align_corners))
    return b.channels_first(b.cast(y, x.dtype))
