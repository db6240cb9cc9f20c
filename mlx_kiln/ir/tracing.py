"""Telling that one of MLX's function transforms is tracing, so that arrays have no contents."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mlx_kiln.errors import UnsupportedError

_SIGNS = ("during function transformations", "inside a graph transformation")
"""From the errors of `mx.eval` and `mx.async_eval`. MLX has no other way to say it."""


def is_from_tracing(error: BaseException) -> bool:
    """MLX raises a ValueError, which comes through the buffer protocol as a RuntimeError."""
    return isinstance(error, ValueError | RuntimeError) and any(x in str(error) for x in _SIGNS)


@contextmanager
def reading_values(refusal: str) -> Iterator[None]:
    """For code that may need an array's contents. `refusal` is the message if there are none."""
    try:
        yield
    except Exception as error:
        if is_from_tracing(error):
            raise UnsupportedError(refusal) from error
        raise
