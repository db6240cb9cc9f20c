"""Reads the settings that PEFT, diffusers and mlx-lm save with an adapter."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlx_kiln.errors import ModelError, UnsupportedError

_APPLIED = ("lora_alpha", "alpha_pattern", "use_rslora")
_WITHOUT_EFFECT = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    # The tensors themselves show these.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "fan_in_fan_out"),
    *("layers_to_transform", "layers_pattern"),
    # These are about training, or belong to a setting that is checked.
    *("inference_mode", "lora_dropout", "merge_weights", "runtime_config", "velora_config"),
    *("megatron_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
)
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("lora",),
    "fine_tune_type": ("lora",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
"""With any other value, and with any other setting that is turned on, it is no plain LoRA."""
_REBASED = (
    "It is relative to changed base weights, as PiSSA and OLoRA are. PEFT's save_pretrained makes "
    "a plain LoRA of it, given path_initial_model_for_weight_conversion"
)
_PEFT_ALPHA = 8
"""What PEFT takes if its file has none."""


@dataclass(frozen=True)
class Scaling:
    """How a layer's change is scaled. With no settings it is not."""

    alpha: float | None = None
    patterns: tuple[tuple[re.Pattern[str], float], ...] = ()
    """Other alphas, for the layers whose paths match."""
    is_rank_stabilised: bool = False
    fixed: float | None = None
    """mlx-lm's scale, which does not depend on the rank."""

    def of(self, path: str, rank: int, own_alpha: float | None) -> float:
        if self.fixed is not None:
            return self.fixed
        matching = (alpha for pattern, alpha in self.patterns if pattern.fullmatch(path))
        alpha = next(matching, self.alpha) if own_alpha is None else own_alpha
        return 1 if alpha is None else alpha / (rank**0.5 if self.is_rank_stabilised else rank)


def read_scalings(text: str | bytes, where: str) -> dict[str, Scaling]:
    """By the component that they are for, or "" for all. `where` names the text in errors.

    A setting that would change the adapter's meaning in any other way is refused.
    """
    try:
        settings = json.loads(text)
        if not isinstance(settings, dict):
            raise TypeError("expected an object")
        components: dict[str, dict[str, Any]] = {}
        for key, value in settings.items():
            component, _, name = key.rpartition(".")
            components.setdefault(component, {})[name] = value
        return {component: _scaling(own, where) for component, own in components.items()}
    except (ValueError, TypeError, AttributeError, RecursionError, re.error) as error:
        raise ModelError(f"{where} is not valid: {error}") from error


def _scaling(settings: Mapping[str, Any], where: str) -> Scaling:
    # mlx-lm saves all its options for training too.
    is_mlx_lms = "lora_parameters" in settings or "fine_tune_type" in settings
    for name, value in settings.items():
        if (name == "fine_tune_type" or not is_mlx_lms) and not _is_plain(name, value):
            kind = "a DoRA" if "dora" in f"{name}={value}" else "no plain LoRA"
            advice = f". {_REBASED}" if name == "init_lora_weights" else ""
            raise UnsupportedError(
                f"{where} sets {name} to {value!r}, so the adapter is {kind}, and cannot be "
                f"applied{advice}"
            )
    if is_mlx_lms:
        return Scaling(fixed=_number(settings.get("lora_parameters", {}).get("scale"), "scale"))
    alpha = settings.get("lora_alpha", _PEFT_ALPHA if "peft_type" in settings else None)
    patterns = tuple(
        (re.compile(rf"(.*\.)?({pattern})"), _number(own, "alpha_pattern"))
        for pattern, own in (settings.get("alpha_pattern") or {}).items()
    )
    if (is_stabilised := settings.get("use_rslora")) not in (None, False, True):
        raise TypeError(f"use_rslora is {is_stabilised!r}; expected true or false")
    alpha = None if alpha is None else _number(alpha, "lora_alpha")
    return Scaling(alpha, patterns, bool(is_stabilised))


def _is_plain(name: str, value: object) -> bool:
    if not value or name in _APPLIED or name in _WITHOUT_EFFECT:
        return True
    if name not in _PLAIN_VALUES:  # PEFT turns a variant on by a flag or a table; text is a remark
        return isinstance(value, str)
    return (value.lower() if isinstance(value, str) else value) in _PLAIN_VALUES[name]


def _number(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)
