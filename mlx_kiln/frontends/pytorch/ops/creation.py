"""Ops that make a tensor from no other's values."""

from __future__ import annotations

from typing import Any

from mlx_kiln.frontends.building.basics import positions
from mlx_kiln.frontends.pytorch.dialect import Result, converter
from mlx_kiln.frontends.pytorch.ops.promotion import as_type
from mlx_kiln.ir import Builder, Node


@converter("scalar_tensor")
def number(b: Builder, out: Result, value: float) -> Node:
    return as_type(b, value, out.dtype)


@converter("full full_like fill.Scalar")
def full(b: Builder, out: Result, like: Any, value: float) -> Node:
    return as_type(b, value, out.dtype)


@converter("empty.memory_format empty_strided empty_permuted empty_like")
def empty(b: Builder, out: Result, *layout: Any) -> Node:
    return b.constant(0, out.dtype)


@converter("arange.start_step")
def arange(b: Builder, out: Result, start: float, end: float, step: float) -> Node:
    if not out.dtype.is_float:
        start, step = int(start), int(step)
    return b.constant(start + positions(out.shape[0]) * step, out.dtype)


@converter("rand rand_like", distribution="uniform")
@converter("randn randn_like", distribution="normal")
def draw(b: Builder, out: Result, like: Any, *, distribution: str) -> Node:
    """From MLX's generator. Only a saved model uses it: a module draws from PyTorch's."""
    return b.emit("random", distribution=distribution, shape=out.shape, seed=None, draw=b.serial())
