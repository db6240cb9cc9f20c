"""Which options a .kiln file holds, and how a later release reads them."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from mlx_kiln.codegen.devices import THRESHOLD_NAMES
from mlx_kiln.compiler.options import PASS_NAMES, Options
from mlx_kiln.errors import InputError, ModelError

_OF_ONE_MACHINE = ("target", "group", "chip", "follows_tf32")
_SAVED = tuple(each.name for each in fields(Options) if each.name not in _OF_ONE_MACHINE)


def to_saved(options: Options) -> dict[str, Any]:
    """Return the options that are not at their defaults, which an older release may lack."""
    defaults = Options()
    values = {name: getattr(options, name) for name in _SAVED}
    return {name: value for name, value in values.items() if value != getattr(defaults, name)}


def from_saved(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return saved options as keywords for `Options`."""
    if unknown := sorted(saved.keys() - _SAVED):
        raise ModelError(f"the model was saved with the option {unknown[0]!r}: upgrade mlx-kiln")
    try:
        thresholds = dict(saved.get("thresholds", {}))
        known = _remaining("threshold", thresholds, THRESHOLD_NAMES)
        keywords = {
            **saved,
            "thresholds": {x: thresholds[x] for x in known},
            "disable": _remaining("pass", saved.get("disable", ()), PASS_NAMES),
            "keep_float32": tuple(saved.get("keep_float32", ())),
        }
        Options(**keywords)
    except (InputError, TypeError, ValueError) as error:
        raise ModelError(f"the saved options are not valid: {error}") from error
    return keywords


def _remaining(kind: str, names: Collection[str], known: Collection[str]) -> tuple[str, ...]:
    """Return the names that still exist. A release may drop a pass or a threshold."""
    for name in names:
        if name not in known:
            warnings.warn(f"the saved {kind} {name!r} does not exist, and is ignored", stacklevel=2)
    return tuple(name for name in names if name in known)
