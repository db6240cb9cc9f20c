"""Keeps a call of several stages within one memory limit."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.memory.needs import MemoryLimitError, Need


def share_limit(stages: Iterable[Compiled]) -> None:
    """Plan again each stage that has no room beside the others' weights.

    If that is not enough, they all give up their larger forms of weights first.
    """
    if len(distinct := dict.fromkeys(stages)) > 1:
        try:
            _refit(distinct)
        except MemoryLimitError:
            for stage in distinct:
                stage.keep_plain_weights()
            _refit(distinct)


def _refit(stages: Collection[Compiled]) -> None:
    while True:  # a new plan may keep other forms of its weights
        largest = max(stages, key=lambda x: x.need.working_bytes)
        need, options = Need.together(x.need for x in stages), largest.options
        if (excess := need.peak_bytes - options.limit_bytes) <= 0:
            return
        try:
            largest.fit_in(largest.need.peak_bytes - excess)
        except MemoryLimitError as error:
            least = Need(need.weights | error.need.weights, error.need.working_bytes)
            raise MemoryLimitError(options.memory_limit, least) from None
