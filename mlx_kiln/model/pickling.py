"""The parts of a model in a form that pickle takes, for a worker process of the same program."""

from __future__ import annotations

import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

from mlx_kiln.compiler.options import Options
from mlx_kiln.errors import UnsupportedError
from mlx_kiln.frontends.artifact import SUFFIX, Artifact, load_artifact, save_artifact
from mlx_kiln.frontends.tracing.calls import Traces
from mlx_kiln.ir import Graph
from mlx_kiln.model.setup import Setup


def packed_setup(setup: Setup) -> tuple[dict[str, Any], dict[str, str]]:
    """The folder for dumps and the progress callback stay with this process."""
    if setup.options.group:
        raise UnsupportedError("a model with a group cannot be pickled: each rank compiles its own")
    return {x.name: getattr(setup.options, x.name) for x in fields(Options)}, setup.tuning


def unpacked_setup(options: dict[str, Any], tuning: dict[str, str]) -> Setup:
    return Setup(Options(**options), dict(tuning))


def packed_source(source: Graph | Traces) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        save_artifact(path := Path(folder, f"model{SUFFIX}"), Artifact(source))
        return path.read_bytes()


def unpacked_source(contents: bytes) -> Any:
    """The file stays open, so it outlives its folder."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, f"model{SUFFIX}")).write_bytes(contents)
        return load_artifact(path).model
