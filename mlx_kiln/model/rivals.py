"""The ways to make one call that a benchmark sets side by side."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import mlx.core as mx

from mlx_kiln.compiler.options import Options
from mlx_kiln.compiler.ports import port_of
from mlx_kiln.model.plans import Plans
from mlx_kiln.passes.pipeline import NORMALISING, run_passes
from mlx_kiln.passes.specialise import Stage, specialise
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.executor import Function, dispatch
from mlx_kiln.runtime.inputs import static_types

OURS, PLAIN, COMPILED, PYTORCH = "mlx-kiln", "plain", "mx.compile", "PyTorch"
_CACHED_STAGES = 256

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


def file_port(
    plans: Plans, arrays: Mapping[str, mx.array], options: Options, is_compiled: bool
) -> Rival:
    """Return a call of a file's port, op by op or under `mx.compile`, in full float32."""
    shapes = {name: x.shape for name, x in arrays.items()}
    first = specialise(plans.graph, static_types(shapes, plans.types))
    settings = options.device.with_settings(wide_names=plans.wide_names).settings

    @lru_cache(_CACHED_STAGES)
    def function_of(stage: Stage) -> Function:
        function = port_of(run_passes(NORMALISING, stage.graph, settings, options.disable))
        return mx.compile(function) if is_compiled else function

    def call() -> list[mx.array]:
        stage, given = first, list(arrays.values())
        with targets.running_on(options.device.name):
            while stage.rest:
                stage, given = stage.rest.resume(function_of(stage)(given))
            dispatch(results := function_of(stage)(given))
        return results

    return call
