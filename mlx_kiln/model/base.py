"""What every compiled model offers, whatever its source."""

from __future__ import annotations

import math
import numbers
import os
import threading
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import mlx.core as mx

from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.options import Options
from mlx_kiln.compiler.saved_options import to_saved
from mlx_kiln.errors import InputError
from mlx_kiln.files import user_path
from mlx_kiln.frontends.artifact import Artifact, check_destination, save_artifact
from mlx_kiln.frontends.mlx.recording import is_recording
from mlx_kiln.frontends.tracing.calls import Traces, UntraceableError
from mlx_kiln.frontends.tracing.watch import Compiling
from mlx_kiln.ir import Graph, TensorType
from mlx_kiln.ir.types import Value
from mlx_kiln.model.plans import Plans, Shapes
from mlx_kiln.model.results import AppliedLora, Calibration, TensorInfo, described
from mlx_kiln.model.setup import Setup
from mlx_kiln.passes.specialise import Stage
from mlx_kiln.report.inspection import History
from mlx_kiln.report.plan import Plan
from mlx_kiln.weights.adapter_files import read_adapter
from mlx_kiln.weights.adapters import Adapter, check_shape, layer_paths, matched
from mlx_kiln.weights.files import Tensors, read_tensors
from mlx_kiln.weights.values import checked_values, listed

Adapters = Mapping[str, Adapter]


class Model(Compiling):
    """A compiled model. `compile` makes one."""

    _keeps_floats = False
    """Whether a weight takes the float type of an MLX array that it is updated with."""

    def __init__(self, setup: Setup, adapters: Adapters) -> None:
        self._setup, self._adapters = setup, adapters
        self._lock = threading.RLock()

    @abstractmethod
    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """What a traced model's original returns; else the output, or a tuple of the outputs."""

    @abstractmethod
    def run(self, inputs: Mapping[str, Any]) -> dict[str, mx.array]:
        """Inputs by name to outputs by name, as in ONNX Runtime."""

    def plan(self, shapes: Any = None, *positional: Any, **named: Any) -> Plan:
        """What would run for these inputs: a call's arguments, with a shape in place of any array.

        A dict of them by name will do too. Only dynamic inputs need be given.
        """
        if shapes is None and not positional:
            return Plan.of(*self._planned(named))
        if isinstance(shapes, Mapping) and not (positional or named) and self._are_names(shapes):
            return Plan.of(*self._planned(shapes))
        return Plan.of(*self._planned(self._by_name((shapes, *positional), named)))

    @property
    def inputs(self) -> dict[str, TensorInfo]:
        return described(self._types)

    @property
    def outputs(self) -> dict[str, TensorInfo]:
        return described(self._output_types())

    @property
    def weights(self) -> dict[str, TensorInfo]:
        """Under the source's own names."""
        return described(self._weight_types())

    def update(self, weights: Tensors, strict: bool = True) -> Self:
        """Replace some weights, from a mapping or a .safetensors or .npz file, all at once.

        Without `strict`, a name that the model lacks is passed over.
        """
        given, _ = read_tensors(weights)
        with self._lock:
            types = self._other_weight_types() | self._weight_types()
            self._assign(
                checked_values(given, types, strict=strict, keep_floats=self._keeps_floats)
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
        with self._lock:
            types = self._other_weight_types() | self._weight_types()
            layers, unmatched = matched(saved, layer_paths(types, self._sources()))
            problem = f"no layer of the model matches the adapter's {listed(unmatched) or 'keys'}"
            if not layers or (strict and unmatched):
                raise InputError(problem)
            if unmatched:
                warnings.warn(problem, stacklevel=2)
            for path, factors in layers.items():
                if (type_ := types.get(f"{path}.weight")) and type_.dtype.is_float:
                    check_shape(path, factors, type_.shape)
            name = name or _name_of(adapter, self._adapters)
            self._adapt({**self._adapters, name: Adapter(layers, float(scale))})
        return AppliedLora(name, tuple(layers), tuple(unmatched))

    def remove_lora(self, name: str | os.PathLike[str] | None = None) -> None:
        """Take one adapter off, or all of them. The weights get their own bits back."""
        with self._lock:
            removed = list(self._adapters) if name is None else [os.fspath(name)]
            if name is not None and removed[0] not in self._adapters:
                raise InputError(f"there is no adapter {name!r}, only {list(self._adapters)}")
            self._adapt({key: x for key, x in self._adapters.items() if key not in removed})

    @property
    def loras(self) -> dict[str, float]:
        """The scale of each adapter in use."""
        return {name: adapter.scale for name, adapter in self._adapters.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .kiln file for every target, with the weights and the adapters in use.

        It takes every shape that this model does, or for a traced one, those traced so far.
        """
        check_destination(destination := user_path(path))
        if self._options.tune and self._is_static:
            self.plan()  # which is when steps are timed
        save_artifact(destination, Artifact(self._saved(), to_saved(self._options), self._tuning))

    def calibrate(self, *samples: Mapping[str, Any]) -> Calibration:
        """Find what overflows or loses accuracy in half on these inputs, and keep it in float32."""
        if not samples:
            raise InputError("calibrate needs at least one dict of sample inputs")
        reasons: dict[str, str] = {}
        for sample in samples:
            plans, inputs = self._bound(sample)
            reasons = plans.needing_float32(inputs) | reasons
        kept = tuple(dict.fromkeys((*self._options.keep_float32, *reasons)))
        options = replace(self._options, keep_float32=kept)
        setup = Setup(options, dict(self._tuning), progress=self._setup.progress)
        return Calibration(self._with(setup), reasons)

    def __repr__(self) -> str:
        options = {"target": self._options.settings.machine.name} | to_saved(self._options)
        settings = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return f"<kiln.Model {self._description()}; {settings}>"

    def _check_not_traced(self) -> None:
        """A trace of its caller would keep the weights that it has now."""
        if is_recording.get():
            raise UntraceableError("it calls another compiled model, which stays compiled")

    def _description(self) -> str:
        def spelt(tensors: Mapping[str, TensorInfo]) -> str:
            return ", ".join(map(str, tensors.values()))

        return f"({spelt(self.inputs)}) -> ({spelt(self.outputs)}); {len(self.weights)} weights"

    @property
    def _options(self) -> Options:
        return self._setup.options

    @property
    def _tuning(self) -> dict[str, str]:
        return self._setup.tuning

    @property
    def _is_static(self) -> bool:
        return all(type_.is_static for type_ in self._types.values())

    def _keep_history(self) -> History:
        """From now on, keep each stage's passes. A model with a dump_dir does from the start."""
        if self._setup.history is None:
            self._setup.history = History()
        return self._setup.history

    def _planned(self, given: Mapping[str, Any]) -> tuple[list[Compiled], tuple[str, ...]]:
        plans, shapes = self._shaped(given)
        return plans.planned(shapes)

    def _stages(self, given: Mapping[str, Any]) -> Iterator[tuple[Stage, Compiled, list[mx.array]]]:
        plans, inputs = self._bound(given)
        return plans.stages(inputs)

    def _are_names(self, given: Mapping[Any, Any]) -> bool:
        """Whether a dict holds arguments by name, as against being the first argument."""
        return True

    def _other_weight_types(self) -> dict[str, TensorType]:
        """Of the names that `update` takes besides those in `weights`."""
        return {}

    @property
    @abstractmethod
    def _types(self) -> Mapping[str, TensorType]: ...

    @property
    @abstractmethod
    def _graph(self) -> Graph: ...

    @property
    def _output_names(self) -> tuple[str, ...]:
        return self._graph.output_names

    @abstractmethod
    def _output_types(self) -> Mapping[str, TensorType | None]: ...

    @abstractmethod
    def _weight_types(self) -> dict[str, TensorType]: ...

    @abstractmethod
    def _by_name(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def _bound(self, given: Mapping[str, Any]) -> tuple[Plans, Mapping[str, Any]]:
        """What serves these arguments, and the inputs of its graph."""

    @abstractmethod
    def _shaped(self, given: Mapping[str, Any]) -> tuple[Plans, Shapes]:
        """The same, where a shape may stand for an array."""

    @abstractmethod
    def _sources(self) -> list[Graph]:
        """Without the adapters."""

    @abstractmethod
    def _assign(self, values: Mapping[str, Value]) -> None: ...

    @abstractmethod
    def _adapt(self, adapters: Adapters) -> None:
        """Use these adapters from now on, or raise and change nothing."""

    @abstractmethod
    def _saved(self) -> Graph | Traces: ...

    @abstractmethod
    def _with(self, setup: Setup) -> Model:
        """The same model under other options."""


def _name_of(adapter: Tensors, in_use: Adapters) -> str:
    if isinstance(adapter, str | os.PathLike):
        return os.fspath(adapter)
    return next(name for i in range(len(in_use) + 1) if (name := f"adapter {i}") not in in_use)
