"""`load`, `compile` and `Model`: joins the stages."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from types import EllipsisType
from typing import Any, NoReturn

import mlx.core as mx

from mlx_kiln.codegen.program import Program
from mlx_kiln.compiler.autodiff.transforms import frozen_inputs
from mlx_kiln.compiler.calibration import needing_float32
from mlx_kiln.compiler.compiled import Compiled
from mlx_kiln.compiler.driver import compile_graph
from mlx_kiln.compiler.float32_names import authors_names, users_names
from mlx_kiln.compiler.options import Options, Target
from mlx_kiln.compiler.saved_options import from_saved, to_saved
from mlx_kiln.errors import InputError, UnsupportedError
from mlx_kiln.files import user_path
from mlx_kiln.frontends.artifact import Artifact, save_artifact
from mlx_kiln.frontends.sources import Source, read_source
from mlx_kiln.ir import Graph, Shape
from mlx_kiln.ir.settings import Kernels, Numerics, Precision
from mlx_kiln.ir.tracing import reading_values
from mlx_kiln.passes.matching.rewriter import Context
from mlx_kiln.passes.pipeline import PassRecord
from mlx_kiln.passes.specialise import Stage, specialise
from mlx_kiln.report.dumps import write_dumps
from mlx_kiln.report.inspection import History
from mlx_kiln.report.plan import Plan, plain_table
from mlx_kiln.runtime.inputs import as_arrays, by_name, static_types

_CACHED_SHAPES = 16
_CACHED_STAGES = 256


def load(source: Source) -> Graph:
    """Read a model into a graph. `print(graph)` shows the IR."""
    return read_source(source).graph


def compile(
    source: Source,
    target: Target | None = None,
    precision: Precision | None = None,
    kernels: Kernels | None = None,
    numerics: Numerics | None = None,
    memory_limit: int | str | EllipsisType | None = ...,
    thresholds: Mapping[str, int] | EllipsisType | None = ...,
    tune: bool | None = None,
    disable: Iterable[str] | None = None,
    dump_dir: str | os.PathLike[str] | None = None,
    group: mx.distributed.Group | None = None,
    keep_float32: Iterable[str] | None = None,
) -> Model:
    """Prepare a model. It is specialised, and its kernels built, for each new set of shapes.

    The options are described in docs/python.md. One that is left out takes the value that a
    .kiln source was saved with, or else its default.
    """
    given: dict[str, Any] = {
        "target": target,
        "precision": precision,
        "kernels": kernels,
        "numerics": numerics,
        "thresholds": None if thresholds is ... else dict(thresholds or {}),
        "tune": tune,
        "group": group,
        "disable": _names(disable),
        "keep_float32": _names(keep_float32),
    }
    given = {name: value for name, value in given.items() if value is not None}
    if memory_limit is not ...:  # `None` is a value here, which lifts a saved limit
        given["memory_limit"] = memory_limit
    saved = read_source(source)
    options = Options(**from_saved(saved.options) | given)
    model = Model(
        saved.graph, options, None if dump_dir is None else user_path(dump_dir), saved.tuning
    )
    if dump_dir is not None and model._is_static:
        model.plan()
    return model


def _names(given: Iterable[str] | None) -> tuple[str, ...] | None:
    return None if given is None else (given,) if isinstance(given, str) else tuple(given)


@dataclass(frozen=True)
class Calibration:
    """What `Model.calibrate` found."""

    model: Model
    """The same model, with these nodes in its `keep_float32` too."""
    reasons: dict[str, str]
    """By the name of each node that needs float32."""

    def __str__(self) -> str:
        rows = [[repr(name), reason] for name, reason in self.reasons.items()]
        return (
            plain_table(["kept in float32", "because"], rows) if rows else "Nothing needs float32."
        )


class Model:
    """A compiled model. `compile` makes one."""

    def __init__(
        self,
        graph: Graph,
        options: Options,
        dump_dir: Path | None = None,
        tuning: Mapping[str, str] | None = None,
    ) -> None:
        self._tuning = dict(tuning or {})
        self._graph, self._options = graph, options
        self._types = graph.input_types
        self._is_static = all(type_.is_static for type_ in self._types.values())
        self._compiler = _Compiler(graph, options, dump_dir, self._tuning)
        self._first_stage = lru_cache(_CACHED_SHAPES)(self._compiler.first_stage)
        self._later_stage = lru_cache(_CACHED_STAGES)(self._compiler.stage)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, mx.array]:
        """Inputs by name to outputs by name, as in ONNX Runtime."""
        return dict(zip(self._graph.output_names, self._run(inputs), strict=True))

    def __call__(self, /, *positional: Any, **named: Any) -> mx.array | tuple[mx.array, ...]:
        """The output, or a tuple of the outputs, as in MLX."""
        outputs = self._run(by_name(positional, named, self._types))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def plan(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Plan:
        """What would run for inputs of these shapes. Only dynamic inputs need be named."""
        return Plan.of(*self._planned(shapes or {}))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .kiln file, which takes every shape that this model does, on every target."""
        if self._options.tune and self._is_static:
            self.plan()  # which is when steps are timed
        save_artifact(user_path(path), Artifact(self._graph, to_saved(self._options), self._tuning))

    def calibrate(self, *samples: Mapping[str, Any]) -> Calibration:
        """Find what overflows or loses accuracy in half on these inputs, and keep it in float32."""
        if not samples:
            raise InputError("calibrate needs at least one dict of sample inputs")
        settings = replace(self._options.settings, wide_names=self._compiler.wide_names)
        reasons: dict[str, str] = {}
        for sample in samples:
            arrays = as_arrays(sample, self._types)
            types = static_types(
                {k: x.shape for k, x in zip(self._types, arrays, strict=True)}, self._types
            )
            stage = specialise(self._graph, types)
            reasons = needing_float32(stage, arrays, settings, self._options.disable) | reasons
        kept = tuple(dict.fromkeys((*self._options.keep_float32, *reasons)))
        options = replace(self._options, keep_float32=kept)
        return Calibration(Model(self._graph, options, None, self._tuning), reasons)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a Model cannot be pickled: `save` it, and compile the .kiln file")

    def _keep_history(self) -> History:
        """From now on, keep each stage's passes. A model with a dump_dir does from the start."""
        if self._compiler.history is None:
            self._compiler.history = History()
        return self._compiler.history

    def _planned(
        self, shapes: Mapping[str, Sequence[int]]
    ) -> tuple[list[Compiled], tuple[str, ...]]:
        """The stages that can be planned without running, and the nodes that the rest waits on."""
        types = static_types(shapes, self._types)
        stage, compiled = self._first_stage(tuple(type_.shape for type_ in types.values()))
        parts = [compiled]
        while stage.rest and (following := stage.rest.assumed_stage()):
            stage = following
            parts.append(self._later_stage(stage))
        return parts, stage.rest.waiting if stage.rest else ()

    def _run(self, inputs: Mapping[str, Any]) -> list[mx.array]:
        frozen: list[mx.array] = []
        with reading_values(
            "this call cannot run under mx.compile or mx.vmap, since it reads values: "
            "a shape depends on the data, an index has to be checked, or an input is converted"
        ):
            _, compiled, arrays = deque(self._stages(inputs, frozen.extend), maxlen=1).pop()
        return mx.depends(compiled.run(arrays), frozen) if frozen else compiled.run(arrays)

    def _stages(
        self, inputs: Mapping[str, Any], freeze: Callable[[list[mx.array]], None] = lambda _: None
    ) -> Iterator[tuple[Stage, Compiled, list[mx.array]]]:
        """Each stage with its inputs. To reach one, it runs the one before."""
        arrays = as_arrays(inputs, self._types)
        stage, compiled = self._first_stage(tuple(array.shape for array in arrays))
        yield stage, compiled, arrays
        while stage.rest:
            freeze(frozen_inputs(stage.graph, arrays, stage.rest))
            stage, arrays = stage.rest.resume(compiled.run(arrays))
            compiled = self._later_stage(stage)
            yield stage, compiled, arrays


class _Compiler:
    """Apart from `Model`, whose caches would otherwise keep it, and its weights, alive."""

    def __init__(
        self, graph: Graph, options: Options, dump_dir: Path | None, tuning: dict[str, str]
    ) -> None:
        self._graph, self._options, self._tuning = graph, options, tuning
        self._dump_dir, self._dumps = dump_dir, 0
        self.wide_names = authors_names(graph) if options.precision != "source" else {}
        self.wide_names |= users_names(graph, options.keep_float32) if options.keep_float32 else {}
        self.history = None if dump_dir is None else History()

    def first_stage(self, shapes: tuple[Shape, ...]) -> tuple[Stage, Compiled]:
        types = static_types(
            dict(zip(self._graph.input_types, shapes, strict=True)), self._graph.input_types
        )
        stage = specialise(self._graph, types)
        return stage, self.stage(stage)

    def stage(self, stage: Stage) -> Compiled:
        context = Context(self._options.settings)
        records = [PassRecord("specialise", stage.graph, stage.seconds, context)]

        def observe(record: PassRecord) -> None:
            if self.history is not None:
                records.append(record)

        def observe_backward(graph: Graph, program: Program) -> None:
            if self._dump_dir:
                prefix = f"backward_{next(backward_dumps)}_"
                write_dumps(self._dump_dir / subfolder, [("resample", graph)], program, prefix)

        backward_dumps = itertools.count(1)
        chosen = compile_graph(stage.graph, self._options, self._tuning, observe, self.wide_names)
        compiled = Compiled(chosen, self._options, observe_backward)
        if self.history is not None:
            self.history[compiled] = records
        if self._dump_dir:
            graphs = [("import", self._graph), *((each.name, each.graph) for each in records)]
            self._dumps += 1
            subfolder = f"plan_{self._dumps}" if self._dumps > 1 else ""
            write_dumps(self._dump_dir / subfolder, graphs, compiled.program)
        return compiled
