"""Finds the layers of a model that an adapter's keys are for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from mlx_kiln.errors import InputError, UnsupportedError
from mlx_kiln.weights.adapter_files import PEFT_PREFIX, Factors, SavedAdapter
from mlx_kiln.weights.adapter_names import (
    Parts,
    copies_of,
    joinings,
    resnets_per_level,
    translations,
)

_COMPONENT = re.compile(
    r"(lora_)?(unet|transformer|(model_)?diffusion_model|model|vae|te\d?|text_encoder(_\d)?)_"
)


def matched(saved: SavedAdapter, paths: Collection[str]) -> tuple[dict[str, Factors], list[str]]:
    """The adapter's changes by the model's paths, and its keys that match nothing.

    A key that is for a layer of the model, and is no part of a plain LoRA, is an error.
    """
    model = _Layers(paths)
    owners: dict[str, str] = {}
    changes: dict[str, list[Factors]] = defaultdict(list)
    unmatched = list(saved.others)
    for layer, factors in saved.layers.items():
        found = model.holding(layer, factors)
        if not found:
            unmatched += saved.keys[layer]
        for path, part, is_own in found:
            if is_own and owners.setdefault(path, layer) != layer:
                raise InputError(f"the adapter has {layer!r} and other keys for the layer {path!r}")
            changes[path].append(part)
    for key in saved.others:
        names = key.removeprefix(PEFT_PREFIX).split(".")
        starts = (".".join(names[:count]) for count in range(1, len(names)))
        if any(model.holding(start, _ANY_CHANGE) for start in starts):
            raise UnsupportedError(f"the adapter's {key!r} is no part of a plain LoRA")
    return {path: _summed(path, parts) for path, parts in changes.items()}, unmatched


def check_read(adapted: Iterable[str], read: Collection[str]) -> None:
    """Raise unless each adapted layer is among those that a model reads, or a copy of it is."""
    for path in adapted:
        if not any(x in read for x in (path, *copies_of(path))):
            raise UnsupportedError(
                f"an adapter cannot act on {path!r}, since the model does not read its weight"
            )


_ANY_CHANGE = Factors(np.zeros((1, 1), np.float32), np.zeros((6, 1), np.float32), 0)
"""It stands in where only names matter."""


class _Layers:
    """A model's layers, by their paths with an underscore for each dot.

    The model may be inside a wrapper, and a key may start with the name of a pipeline's part.
    """

    def __init__(self, paths: Collection[str]) -> None:
        self._resnets = resnets_per_level(paths)
        self._by_name: dict[str, dict[str, str]] = defaultdict(dict)
        """For each ending of a path, the paths by the wrapper that comes before it."""
        for path in paths:
            parts = path.split(".")
            for start in range(len(parts)):
                self._by_name["_".join(parts[start:])][".".join(parts[:start])] = path

    def holding(self, layer: str, factors: Factors) -> list[tuple[str, Factors, bool]]:
        """Each path that takes some of the change, and whether it is more than a copy's."""
        for parts in self._spellings(layer, factors):
            found = [list(self._places(*part)) for part in parts]
            if all(found):
                return [place for places in found for place in places]
        return []

    def _spellings(self, layer: str, factors: Factors) -> Iterator[Parts]:
        key = layer.removeprefix(PEFT_PREFIX).replace(".", "_")
        names = [key, key[found.end() :]] if (found := _COMPONENT.match(key)) else [key]
        for name in names:
            yield from translations(name, factors, self._resnets)

    def _places(self, name: str, factors: Factors) -> Iterator[tuple[str, Factors, bool]]:
        for other, part in [(name, factors), *joinings(name, factors)]:
            if path := self._path(other):
                yield path, part, other == name

    def _path(self, name: str) -> str | None:
        """Of several, that one whose wrapper holds all the others."""
        by_wrapper = self._by_name.get(name, {})
        outer = min(by_wrapper, key=len, default="")
        holds_all = all(f"{wrapper}.".startswith(f"{outer}.") for wrapper in by_wrapper)
        return by_wrapper.get(outer) if holds_all or not outer else None


def _summed(path: str, parts: list[Factors]) -> Factors:
    if len(parts) == 1:
        return parts[0]
    if len({part.shape for part in parts}) > 1:
        raise UnsupportedError(
            f"an adapter cannot act on {path!r}, which joins layers of unequal sizes"
        )
    down = np.concatenate([part.down for part in parts])
    return Factors(down, np.hstack([np.float32(part.scale) * part.up for part in parts]), 1)
