"""Reads the tensors that a user gives for weights."""

from __future__ import annotations

import json
import os
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import mlx.core as mx

from mlx_kiln.errors import InputError, ModelError
from mlx_kiln.files import user_path
from mlx_kiln.frontends.safetensors_file import DAMAGED, Contents, read_safetensors

Tensors: TypeAlias = "Mapping[str, Any] | str | os.PathLike[str]"
_FORMATS = ("safetensors", "npz")
_SHARD = re.compile(r"(?P<start>.*)-\d+(?P<end>-of-(?P<count>\d+)\D.*)")


def read_tensors(source: Tensors) -> Contents:
    """By name, and a file's metadata. A nested mapping's names are joined with dots."""
    if isinstance(source, Mapping):
        return _flattened(source), {}
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"weights come in a mapping by name, or in a file; not {type(source)}")
    path = user_path(source)
    if path.is_dir():
        return _read_folder(path)
    return _read_by_index(path) if path.suffix.lower() == ".json" else _read(path)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, list) and _is_branch(value):
            value = dict(enumerate(value))
        name = f"{prefix}{key}"
        flat |= _flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _is_branch(value: Any) -> bool:
    """As against nested lists of numbers."""
    if isinstance(value, list):
        return all(map(_is_branch, value))
    return isinstance(value, Mapping | mx.array)


def _read_folder(folder: Path) -> Contents:
    """Its one checkpoint: an index with its shards, a whole set of shards, or a single file."""
    indexes = sorted(folder.glob("[!.]*.safetensors*.json"))
    files = sorted(folder.glob("[!.]*.safetensors"))
    if len(indexes) == 1:
        return _read_by_index(indexes[0])
    shard = _SHARD.fullmatch(files[0].name) if files else None
    count = int(shard["count"]) if shard else 1
    are_one_set = len({_SHARD.sub(r"\g<start>\g<end>", file.name) for file in files}) == 1
    if indexes or not are_one_set or len(files) != count:
        names = ", ".join(file.name for file in indexes or files) or "no .safetensors file"
        raise InputError(f"{folder} must hold one whole checkpoint, and it has {names}")
    return {name: x for file in files for name, x in _read(file)[0].items()}, {}


def _read_by_index(index: Path) -> Contents:
    try:
        shard_of = dict(json.loads(read_bytes(index))["weight_map"])
        # `with_name` takes no folder, so an index cannot point outside its own.
        files = {name: index.with_name(name) for name in shard_of.values()}
    except DAMAGED as error:
        raise ModelError(f"{index} is no index of safetensors shards: {error!r}") from error
    shards = {name: _read(file)[0] for name, file in files.items()}
    tensors = {name: x for shard in shards.values() for name, x in shard.items()}
    for name, shard in shard_of.items():
        if name not in shards[shard]:
            raise ModelError(f"{index} puts {name!r} in {shard}, which lacks it")
        tensors[name] = shards[shard][name]
    return tensors, {}


def _read(path: Path) -> Contents:
    form = path.suffix.lower().removeprefix(".")
    if form not in _FORMATS:
        raise InputError(
            f"weights are read from .safetensors and .npz files, and {path} is neither"
        )
    try:
        if form == "safetensors":
            return read_safetensors(path)
        path.open("rb").close()
        tensors: Any = mx.load(str(path), form)
        mx.eval(tensors)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (*DAMAGED, zipfile.BadZipFile, zlib.error) as error:
        raise ModelError(f"{path} is truncated, damaged or no .{form} file: {error}") from error
    return tensors, {}
