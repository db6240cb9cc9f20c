"""`load` and `compile`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import Any

import mlx.core as mx

from mlx_kiln.compiler.options import Options, Target
from mlx_kiln.compiler.saved_options import from_saved
from mlx_kiln.errors import InputError
from mlx_kiln.files import user_path
from mlx_kiln.frontends.sources import Source, is_mlx_code, is_pytorch, read_source
from mlx_kiln.ir import Graph
from mlx_kiln.model.base import Model
from mlx_kiln.model.imported import ImportedRunner
from mlx_kiln.model.module import live_model
from mlx_kiln.model.saved import SavedRunner
from mlx_kiln.model.setup import Progress, Setup
from mlx_kiln.settings import Kernels, Numerics, Precision

__all__ = ["Model", "compile", "load"]


def load(source: Source) -> Graph:
    """Read a model into a graph. `print(graph)` shows the IR.

    Of a file that holds several traces, it is the last.
    """
    return read_source(source).graphs[-1]


def compile(
    source: Source | Callable[..., Any],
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
    static: Iterable[str | int] = (),
    progress: Progress | None = None,
    chip: str | None = None,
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
        "chip": chip,
        "disable": _names(disable),
        "keep_float32": _names(keep_float32),
    }
    given = {name: value for name, value in given.items() if value is not None}
    if memory_limit is not ...:  # `None` is a value here, which lifts a saved limit
        given["memory_limit"] = memory_limit
    if progress is not None and not callable(progress):
        raise InputError(f"progress is a function of two numbers; not {progress!r}")
    folder, fixed = None if dump_dir is None else user_path(dump_dir), _names(static) or ()
    if is_pytorch(source):
        from mlx_kiln.model.pytorch import torch_model

        return torch_model(source, fixed, Setup(Options(**given), {}, folder, progress))
    if is_mlx_code(source):
        options = Options(**given, follows_tf32=True)
        return live_model(source, fixed, Setup(options, {}, folder, progress))
    if fixed:
        raise InputError("static is for a module or a function, and a file's inputs are all arrays")
    saved = read_source(source)
    setup = Setup(
        Options(**from_saved(saved.options) | given), dict(saved.tuning), folder, progress
    )
    runner = (
        ImportedRunner(saved.model, setup, {})
        if isinstance(saved.model, Graph)
        else SavedRunner(saved.model, setup, {})
    )
    if folder and runner.is_static:
        runner.planned({})
    return Model(runner)


def _names(given: Any) -> tuple[Any, ...] | None:
    return None if given is None else (given,) if isinstance(given, str | int) else tuple(given)
