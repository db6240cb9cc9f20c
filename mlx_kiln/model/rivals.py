"""The ways to make one call that a benchmark sets side by side."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import mlx.core as mx

OURS, PLAIN, COMPILED, PYTORCH = "mlx-kiln", "plain", "mx.compile", "PyTorch"

Rival = Callable[[], list[mx.array]]
"""Makes the call, and returns its arrays."""
Rivals = dict[str, Rival | str]
"""By name. Text says why one cannot run."""


def plain_and_compiled(
    function: Callable[[Mapping[str, mx.array]], list[mx.array]], arrays: Mapping[str, mx.array]
) -> dict[str, Rival]:
    def positional(values: Sequence[mx.array]) -> list[mx.array]:
        return function(dict(zip(arrays, values, strict=True)))

    compiled = mx.compile(positional)
    return {PLAIN: lambda: function(arrays), COMPILED: lambda: compiled([*arrays.values()])}
