"""Reads a LoRA adapter as PEFT, diffusers, mlx-lm or kohya's scripts save it."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlx_kiln.errors import ModelError, UnsupportedError
from mlx_kiln.files import user_path
from mlx_kiln.ir import Array
from mlx_kiln.ir.types import to_numpy
from mlx_kiln.runtime.inputs import as_given
from mlx_kiln.weights.adapter_settings import Scaling, read_scalings
from mlx_kiln.weights.files import Tensors, read_bytes, read_tensors

PEFT_PREFIX = "base_model.model."
_PEFT_FILE, _MLX_LM_FILE = "adapter_model.safetensors", "adapters.safetensors"
_CONFIG = "adapter_config.json"
_MLX_LM_ROLES = {"lora_a": "down", "lora_b": "up"}
_KEY = re.compile(
    r"(?P<layer>.+?)(?:\.lora_|\.lora\.|\.lora_linear_layer\.|_lora\.)"
    r"(?:(?P<down>A|down)|(?P<up>B|up))(?:\.[^.]+)?\.weight"
    r"|(?P<scaled>.+)\.alpha"
)


@dataclass(frozen=True, eq=False)
class Factors:
    """A change of `scale * up @ down` to a weight. Both are float32, and in PyTorch's layout."""

    down: Array
    up: Array
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.up), *self.down.shape[1:])


@dataclass(frozen=True)
class SavedAdapter:
    layers: dict[str, Factors]
    """By what their keys start with."""
    keys: dict[str, list[str]]
    """Those of each layer."""
    others: list[str]


def read_adapter(source: Tensors) -> SavedAdapter:
    path = user_path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir():
        path = _file_in(path)
    tensors, metadata = read_tensors(path or source)
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    others = []
    for key in tensors:
        layer, role = _layer_and_role(key)
        if role and role not in keys[layer]:
            keys[layer][role] = key
        else:
            others.append(key)
    scalings = _scalings(path, metadata, tensors)
    layers = {layer: _factors(layer, own, tensors, scalings) for layer, own in keys.items()}
    return SavedAdapter(layers, {layer: list(own.values()) for layer, own in keys.items()}, others)


def _file_in(folder: Path) -> Path:
    """mlx-lm leaves its checkpoints beside the last one."""
    files = list(folder.glob("[!.]*.safetensors"))
    if len(files) == 1:
        return files[0]
    return folder / (_MLX_LM_FILE if folder / _MLX_LM_FILE in files else _PEFT_FILE)


def _layer_and_role(key: str) -> tuple[str, str | None]:
    if found := _KEY.fullmatch(key):
        role = next(role for role in ("down", "up", "scaled") if found[role])
        return found["layer"] or found["scaled"], role
    layer, _, last = key.rpartition(".")
    return layer, _MLX_LM_ROLES.get(last)


def _is_mlx_lms(key: str) -> bool:
    return key.rpartition(".")[2] in _MLX_LM_ROLES


def _scalings(
    path: Path | None, metadata: Mapping[str, str], keys: Iterable[str]
) -> dict[str, Scaling]:
    """PEFT and mlx-lm keep their settings in a file beside the tensors; diffusers, in theirs."""
    if text := metadata.get("lora_adapter_metadata"):
        return read_scalings(text, f"the lora_adapter_metadata of {path}")
    is_named_so = path is not None and path.name == _PEFT_FILE
    expects_one = any(key.startswith(PEFT_PREFIX) or _is_mlx_lms(key) for key in keys)
    if path and (is_named_so or expects_one) and (beside := path.with_name(_CONFIG)).exists():
        return read_scalings(read_bytes(beside), str(beside))
    if not expects_one:
        return {}
    message = f"the adapter has no {_CONFIG} beside it, so alpha is taken to be the rank"
    warnings.warn(message, stacklevel=4)
    return {}


def _factors(
    layer: str, keys: Mapping[str, str], tensors: Mapping[str, Any], scalings: Mapping[str, Scaling]
) -> Factors:
    if missing := [role for role in ("down", "up") if role not in keys]:
        raise ModelError(f"the adapter's layer {layer!r} lacks its {missing[0]} weight")
    values = {role: to_numpy(as_given(tensors[key], repr(key))) for role, key in keys.items()}
    if whole := [keys[role] for role in ("down", "up") if values[role].dtype.kind in "biu"]:
        raise ModelError(f"the adapter's {whole[0]!r} holds integers; expected floats")
    down, up = (values[role].astype(np.float32) for role in ("down", "up"))
    if _is_mlx_lms(keys["down"]):
        if max(down.ndim, up.ndim) > 2:
            raise UnsupportedError(f"the adapter's layer {layer!r} is a mixture of experts")
        down, up = down.T, up.T
    if min(down.ndim, up.ndim) < 2 or not len(down) or up.size != len(up) * len(down):
        shapes = f"{list(down.shape)} and {list(up.shape)}"
        raise ModelError(f"the adapter's layer {layer!r} has weights of {shapes}, which do not fit")
    if "scaled" in values and not (values["scaled"].size == 1 and np.isfinite(values["scaled"])):
        raise ModelError(f"the adapter's {keys['scaled']!r} is not one finite number")
    alpha = float(values["scaled"].item()) if "scaled" in values else None
    component, _, path = layer.partition(".")
    if component not in scalings:
        component, path = "", layer.removeprefix(PEFT_PREFIX)
    scale = scalings.get(component, Scaling()).of(path, len(down), alpha)
    return Factors(down, up.reshape(len(up), -1), scale)
