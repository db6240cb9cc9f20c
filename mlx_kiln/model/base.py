"""What every compiled model offers, whatever its source."""

from __future__ import annotations

import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import mlx.core as mx

from mlx_kiln.compiler.saved_options import to_saved
from mlx_kiln.errors import InputError
from mlx_kiln.files import user_path
from mlx_kiln.frontends.artifact import Artifact, check_destination, save_artifact
from mlx_kiln.model.benchmark import Benchmark, benchmark
from mlx_kiln.model.results import AppliedLora, Calibration, TensorInfo, described
from mlx_kiln.model.runner import Adapters, Arguments, Runner
from mlx_kiln.model.setup import Setup
from mlx_kiln.report.plan import Plan
from mlx_kiln.weights.adapter_files import read_adapter
from mlx_kiln.weights.adapters import Adapter, check_shape, layer_paths
from mlx_kiln.weights.files import Tensors, read_tensors
from mlx_kiln.weights.matching import matched
from mlx_kiln.weights.values import checked_values, listed


class Model:
    """A compiled model. `compile` makes one."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """What a module or a function returns; for a file, its output or a tuple of its outputs."""
        return self._runner.call(positional, named)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, mx.array]:
        """Inputs by name to outputs by name, as in ONNX Runtime."""
        return self._runner.run(inputs)

    def plan(self, shapes: Any = None, *positional: Any, **named: Any) -> Plan:
        """What would run for these inputs: a call's arguments, with a shape in place of any array.

        A dict of them by name will do too. Only dynamic inputs need be given.
        """
        runner = self._runner
        return runner.annotated(Plan.of(*runner.planned(self._given(shapes, positional, named))))

    def report(
        self, path: str | os.PathLike[str], /, shapes: Any = None, *positional: Any, **named: Any
    ) -> None:
        """Write an HTML page of the layers, passes and kernels. The rest is as for `plan`."""
        from mlx_kiln.model.reporting import write_report  # Jinja is slow to import

        write_report(user_path(path), self._runner, self._given(shapes, positional, named))

    def _given(self, first: Any, rest: Sequence[Any], named: Arguments) -> Arguments:
        runner = self._runner
        if first is None and not rest:
            return named
        if isinstance(first, Mapping) and not (rest or named) and runner.are_arguments(first):
            return first
        return runner.by_name((first, *rest), named)

    def bench(self, /, *positional: Any, **named: Any) -> Benchmark:
        """Time this call beside the source's own, plain and under `mx.compile`.

        The call is made a few dozen times, with whatever side effects it has.
        """
        return benchmark(self._runner, positional, named)

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        return described(self._runner.input_types())

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        return described(self._runner.output_types())

    @property
    def weights(self) -> dict[str, TensorInfo]:
        """Under the source's own names."""
        return described(self._runner.weight_types())

    def update(self, weights: Tensors, strict: bool = True) -> Self:
        """Replace some weights, from a mapping, a file or a folder of shards, all at once.

        Without `strict`, a name that the model lacks is passed over.
        """
        given, _ = read_tensors(weights)
        with self._runner.lock:
            types = self._runner.assignable_types()
            self._runner.assign(
                checked_values(given, types, strict=strict, keep_floats=self._runner.keeps_floats)
            )
        return self

    def apply_lora(
        self, adapter: Tensors, scale: float = 1.0, name: str | None = None, strict: bool = False
    ) -> AppliedLora:
        """Add a LoRA to those in use, or replace the one of the same name, by default its path.

        Keys that match no layer give a warning; with `strict`, an error.
        """
        if not (isinstance(scale, numbers.Real) and math.isfinite(scale)):
            raise InputError(f"an adapter's scale is a finite number; not {scale!r}")
        saved = read_adapter(adapter)
        with self._runner.lock:
            types = self._runner.assignable_types()
            layers, unmatched = matched(saved, layer_paths(types, self._runner.source_graphs()))
            problem = f"no layer of the model matches the adapter's {listed(unmatched) or 'keys'}"
            if not layers or (strict and unmatched):
                raise InputError(problem)
            if unmatched:
                warnings.warn(problem, stacklevel=2)
            for path, factors in layers.items():
                if (type_ := types.get(f"{path}.weight")) and type_.dtype.is_float:
                    check_shape(path, factors, type_.shape)
            name = name or _name_of(adapter, self._runner.adapters)
            self._runner.adapt({**self._runner.adapters, name: Adapter(layers, float(scale))})
        return AppliedLora(name, tuple(layers), tuple(unmatched))

    def remove_lora(self, name: str | os.PathLike[str] | None = None) -> None:
        """Take one adapter off, or all of them. The weights get their own bits back."""
        with self._runner.lock:
            removed = list(self._runner.adapters) if name is None else [os.fspath(name)]
            if name is not None and removed[0] not in self._runner.adapters:
                raise InputError(
                    f"there is no adapter {name!r}, only {list(self._runner.adapters)}"
                )
            self._runner.adapt(
                {key: x for key, x in self._runner.adapters.items() if key not in removed}
            )

    @property
    def loras(self) -> dict[str, float]:
        """The scale of each adapter in use."""
        return {name: adapter.scale for name, adapter in self._runner.adapters.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .kiln file for every target, with the weights and the adapters in use.

        It takes every shape that this model does, or for a traced one, those traced so far.
        """
        check_destination(destination := user_path(path))
        runner, setup = self._runner, self._runner.setup
        if setup.options.tune and runner.is_static:
            self.plan()  # which is when steps are timed
        save_artifact(destination, Artifact(runner.saved(), to_saved(setup.options), setup.tuning))

    def calibrate(self, *samples: Mapping[str, Any]) -> Calibration:
        """Find what overflows or loses accuracy in half on these inputs, and keep it in float32."""
        if not samples:
            raise InputError("calibrate needs at least one dict of sample inputs")
        runner, reasons = self._runner, dict[str, str]()
        for sample in samples:
            reasons = runner.needing_float32(sample) | reasons
        setup = runner.setup
        kept = tuple(dict.fromkeys((*setup.options.keep_float32, *reasons)))
        options = replace(setup.options, keep_float32=kept)
        calibrated = runner.with_setup(Setup(options, dict(setup.tuning), progress=setup.progress))
        return Calibration(type(self)(calibrated), reasons)

    def __repr__(self) -> str:
        options = self._runner.setup.options
        shown = {"target": options.device.name} | to_saved(options)
        settings = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"<kiln.Model {self._runner.description()}; {settings}>"


def runner_of(model: Model) -> Runner:
    """The model's internal interface, for the rest of the package."""
    return model._runner


def _name_of(adapter: Tensors, in_use: Adapters) -> str:
    if isinstance(adapter, str | os.PathLike):
        return os.fspath(adapter)
    return next(name for i in range(len(in_use) + 1) if (name := f"adapter {i}") not in in_use)
