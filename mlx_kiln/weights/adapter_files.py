"""Reads a LoRA adapter as PEFT, diffusers, mlx-lm or kohya's scripts save it."""

from __future__ import annotations

import json
import math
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
from mlx_kiln.weights.files import Tensors, read_tensors

PEFT_PREFIX = "base_model.model."
_PEFT_FILE, _MLX_LM_FILE = "adapter_model.safetensors", "adapters.safetensors"
_CONFIG = "adapter_config.json"
_MLX_LM_ROLES = {"lora_a": "down", "lora_b": "up"}
_KEY = re.compile(
    r"(?P<layer>.+?)\.(?:(?P<down>lora_A|lora[._]down)|(?P<up>lora_B|lora[._]up))(?:\.[^.]+)?\.weight"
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
    try:
        config = _config(path, metadata, tensors)
        layers = {layer: _factors(layer, own, tensors, config) for layer, own in keys.items()}
    except (ValueError, TypeError, AttributeError, OSError, re.error) as error:
        raise ModelError(f"{path or 'the adapter'}: its settings are not valid: {error}") from error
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


def _config(path: Path | None, metadata: Mapping[str, str], keys: Iterable[str]) -> dict[str, Any]:
    """PEFT and mlx-lm keep the scale in a file beside the tensors; diffusers, in their metadata."""
    if text := metadata.get("lora_adapter_metadata"):
        return dict(json.loads(text))
    if not any(key.startswith(PEFT_PREFIX) or _is_mlx_lms(key) for key in keys):
        return {}
    if path and (beside := path.with_name(_CONFIG)).exists():
        return dict(json.loads(beside.read_bytes()))
    message = f"the adapter has no {_CONFIG} beside it, so alpha is taken to be the rank"
    warnings.warn(message, stacklevel=4)
    return {}


def _factors(
    layer: str, keys: Mapping[str, str], tensors: Mapping[str, Any], config: Mapping[str, Any]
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

    def setting(name: str) -> Any:
        return config.get(f"{layer.partition('.')[0]}.{name}", config.get(name))

    if setting("use_dora") or setting("fine_tune_type") == "dora":
        raise UnsupportedError("the adapter is a DoRA, which is not supported")
    up = up.reshape(len(up), -1)
    if parameters := setting("lora_parameters"):
        return Factors(down, up, float(parameters.get("scale")))
    patterns = (setting("alpha_pattern") or {}).items()
    part, _, inner = layer.partition(".")
    path = inner if f"{part}.alpha_pattern" in config else layer.removeprefix(PEFT_PREFIX)
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path))
    alpha = values["scaled"].item() if "scaled" in values else next(own, setting("lora_alpha"))
    divisor = math.sqrt(len(down)) if setting("use_rslora") else len(down)
    return Factors(down, up, 1 if alpha is None else float(alpha) / divisor)
