"""Picks the frontend for what the user gave as a model."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from mlx.nn.layers.base import Module

from mlx_kiln.errors import InputError, ModelError
from mlx_kiln.files import user_path
from mlx_kiln.frontends.artifact import SUFFIX, Artifact, load_artifact
from mlx_kiln.ir import Graph

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | Graph"


def is_pytorch(source: object) -> bool:
    """Whether it is a module, its method or an export, compiled or not. This imports nothing."""
    torch = sys.modules.get("torch")
    owners = (getattr(x, "__self__", x) for x in (source, getattr(source, "original", None)))
    kinds = (torch.nn.Module, torch.export.ExportedProgram) if torch else ()
    return any(isinstance(owner, kinds) for owner in owners)


def is_mlx_code(source: object) -> bool:
    """Whether it is an MLX module, or any other thing that can be called."""
    return isinstance(source, Module) or (callable(source) and not isinstance(source, type))


def read_source(source: object) -> Artifact:
    """Read a file, or take a graph. Only the frontend that it needs is imported."""
    if isinstance(source, Graph):
        return Artifact(source)
    if (library := sys.modules.get("onnx")) and isinstance(source, library.ModelProto):
        return _read_onnx(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "a model is a path, an onnx.ModelProto or a Graph, and `compile` also takes an MLX or "
            f"PyTorch module, method or function; not {type(source)}"
        )
    path = user_path(source)
    path = _model_in(path) if path.is_dir() else path
    if path.suffix == ".mlir":
        from mlx_kiln.frontends.lattice import load_lattice

        return Artifact(load_lattice(path))
    return load_artifact(path) if path.suffix == SUFFIX else _read_onnx(path)


def _read_onnx(source: Path | onnx.ModelProto) -> Artifact:
    from mlx_kiln.frontends.onnx import load_onnx

    return Artifact(load_onnx(source))


def _model_in(folder: Path) -> Path:
    if (lattice := folder / "graph.mlir").exists():
        return lattice
    # macOS leaves a hidden twin of each file on other systems' disks.
    models = sorted(x for x in folder.glob("[!.]*") if x.suffix in (".onnx", SUFFIX))
    if len(models) == 1:
        return models[0]
    found = ", ".join(x.name for x in models) or f"no graph.mlir, and no .onnx or {SUFFIX} file"
    raise ModelError(f"cannot read {folder}: a folder must hold one model, and this has {found}")
