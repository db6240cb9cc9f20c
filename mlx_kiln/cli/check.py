"""Compares a model's outputs with those of its unoptimised graph."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

from mlx_kiln.compiler.checks.diagnosis import first_departure, first_overflow, is_finite
from mlx_kiln.compiler.checks.reference import reference, relative_error, tolerance
from mlx_kiln.model.runner import FileRunner
from mlx_kiln.passes.matching.rewriter import Context, rewriting
from mlx_kiln.passes.normalising.raise_atan2 import atan2
from mlx_kiln.runtime import targets


def check(runner: FileRunner, inputs: Mapping[str, Any]) -> bool:
    """Print each output's error. The yardstick runs on stock ops, in float32 or wider."""
    for stage, compiled, arrays in runner.stages(inputs):
        results = compiled.run(arrays)
        # The one rule that gives other values than the nodes do, by design.
        source = rewriting(atan2)(stage.graph, Context(compiled.solution.device.settings))
        with targets.running_on(compiled.solution.device.name):
            expected = reference(source, arrays)
        errors = list(map(relative_error, results, expected))
        allowed = tolerance(compiled.solution.graph.nodes)
        passed = all(error <= allowed for error in errors)
        if not passed or not stage.rest:
            for name, error in zip(stage.graph.output_names, errors, strict=True):
                verdict = "passed" if error <= allowed else "FAILED"
                print(f"check {verdict}: {name!r} is off by {error:.1e} (allowed: {allowed:.0e})")
        if not passed:
            findings = (
                first_departure(source, compiled, arrays),
                first_overflow(compiled, arrays),
            )
            print(*filter(None, findings), sep="\n")
            return False
    return True


def warn_if_not_finite(
    runner: FileRunner, inputs: Mapping[str, Any], outputs: Mapping[str, mx.array]
) -> None:
    if not (names := [repr(name) for name, array in outputs.items() if not is_finite(array)]):
        return
    # The other ranks would have to step through it too.
    stages = () if runner.setup.options.group else runner.stages(inputs)
    culprits = (first_overflow(compiled, arrays) for _, compiled, arrays in stages)
    remedy = (
        "If half precision overflowed, try --keep-float32 NAME, `kiln compile --calibrate`, "
        "--precision mixed or --precision bfloat16."
    )
    lines = [
        f"warning: the output {', '.join(names)} is not finite.",
        next(filter(None, culprits), None),
        remedy,
    ]
    print(*filter(None, lines), file=sys.stderr)
