"""Telling that one of MLX's function transforms is tracing, so that arrays have no contents."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_kiln.errors import UnsupportedError

_SIGNS = ("during function transformations", "inside a graph transformation")
"""From the errors of `mx.eval` and `mx.async_eval`. MLX has no other way to say it."""


def is_from_tracing(error: BaseException) -> bool:
    """MLX raises a ValueError, which comes through the buffer protocol as a RuntimeError."""
    return isinstance(error, ValueError | RuntimeError) and any(x in str(error) for x in _SIGNS)


def _placeholder() -> mx.array:
    """An array with no contents, of the kind that a transform gives to the function it traces."""
    given: list[mx.array] = []

    def keep(x: mx.array) -> mx.array:
        given.append(x)
        return x

    mx.export_function(lambda _: None, keep, mx.array(0))
    return given[0]


_PLACEHOLDER = _placeholder()
_evaluate, _submit, _alias = mx.eval, mx.async_eval, mx.stop_gradient  # which a capture replaces


def is_under_a_transform() -> bool:
    """Whether this thread is inside `mx.grad`, `mx.compile` or the like."""
    try:
        _evaluate(_PLACEHOLDER)
    except (ValueError, RuntimeError) as error:
        return isinstance(error, ValueError)  # MLX blames a transform only if there is one
    raise AssertionError("MLX has evaluated a placeholder")


def submit(arrays: list[Any], how: Callable[[Any], None] = _submit) -> bool:
    """Start to evaluate the arrays, and return whether a transform has allowed it."""
    try:
        how(arrays)
    except ValueError as error:
        if is_from_tracing(error):
            return False
        each = list(dict(tree_flatten(arrays)).values())
        if "float64" not in str(error) or len(each) == 1:
            raise
        # MLX joins the arrays on the stream of the first, and a GPU's takes no float64.
        return all(submit([array], how) for array in each)
    return True


def is_traced(array: mx.array) -> bool:
    """Whether the array depends on the arguments of a transform that this thread is inside."""
    return not submit([_alias(array, stream=mx.cpu if array.dtype == mx.float64 else None)])


@contextmanager
def reading_values(refusal: str) -> Iterator[None]:
    """For code that may need an array's contents. `refusal` is the message if there are none."""
    try:
        yield
    except Exception as error:
        if is_from_tracing(error):
            raise UnsupportedError(refusal) from error
        raise
