"""The options of `compile`, checked."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, get_args

import mlx.core as mx

from mlx_kiln.codegen.devices import DEVICES, THRESHOLD_NAMES, Device
from mlx_kiln.compiler.choice import CHOOSING
from mlx_kiln.errors import InputError
from mlx_kiln.passes.pipeline import NORMALISING
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.pacing import CEILING
from mlx_kiln.settings import Kernels, Numerics, Precision, Settings

Target = Literal["auto", "metal", "cuda", "host"]

PASS_NAMES = (*NORMALISING, *CHOOSING)

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(rf"(?P<number>(\d+\.?\d*|\.\d+)(e\+?\d+)?) *(?P<unit>{'|'.join(_UNITS)})?")


@dataclass(frozen=True)
class Options:
    target: Target = "auto"
    precision: Precision = "source"
    kernels: Kernels = "auto"
    numerics: Numerics = "fast"
    memory_limit: int | str | None = None
    thresholds: Mapping[str, int] = field(default_factory=dict)
    tune: bool = False
    disable: tuple[str, ...] = ()
    group: mx.distributed.Group | None = None
    keep_float32: tuple[str, ...] = ()
    chip: str | None = None
    follows_tf32: bool = False
    """Whether the source is MLX code, whose float32 products are as its caller has set them."""

    def __post_init__(self) -> None:
        kinds = {"target": Target, "precision": Precision, "kernels": Kernels, "numerics": Numerics}
        for name, kind in kinds.items():
            _require_one_of(name, getattr(self, name), get_args(kind))
        if self.chip is not None:
            able = DEVICES.values() if self.target == "auto" else [DEVICES[self.target]]
            _require_one_of("chip", self.chip, tuple({x: 0 for kind in able for x in kind.chips}))
        if self.numerics != "fast" and (self.precision != "source" or self.kernels == "stock"):
            raise InputError(
                f"numerics={self.numerics!r} needs generated kernels and precision='source': "
                "export the model in float16"
            )
        for name in self.disable:
            _require_one_of("a pass to disable", name, PASS_NAMES)
        if not all(isinstance(name, str) for name in self.keep_float32):
            raise InputError(f"keep_float32 takes names; not {self.keep_float32!r}")
        if self.numerics != "fast" and self.keep_float32:
            raise InputError(
                f"numerics={self.numerics!r} keeps the model's types: drop keep_float32"
            )
        if not isinstance(self.group, mx.distributed.Group | None):
            raise InputError(f"group is what mx.distributed.init() returns; not {self.group!r}")
        if self.numerics != "fast" and self.group:
            raise InputError(f"numerics={self.numerics!r} cannot be shared among a group")
        for name, value in self.thresholds.items():
            if name not in THRESHOLD_NAMES:
                names = ", ".join(THRESHOLD_NAMES)
                raise InputError(f"there is no threshold {name!r}; there are: {names}")
            if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
                raise InputError(
                    f"the threshold {name!r} must be a number from 0 up, not {value!r}"
                )
        _ = self.limit_bytes  # checks the limit

    @cached_property
    def device(self) -> Device:
        """The device to plan for. With a `chip` and no target, the best that has that chip."""
        names = (*targets.available(), *DEVICES) if self.target == "auto" else (self.target,)
        kinds = (DEVICES[name] for name in names)
        kind = next(x for x in kinds if self.chip is None or self.chip in x.chips)
        with CEILING.lifted():  # the working set is read from that limit
            return kind.under(
                self.thresholds,
                kind.chips.get(self.chip or ""),
                precision=self.precision,
                kernels=self.kernels,
                numerics=self.numerics,
                allows_tf32=self.follows_tf32 and self.numerics == "fast" and targets.is_tf32_on(),
            )

    @property
    def settings(self) -> Settings:
        return self.device.settings

    @cached_property
    def limit_bytes(self) -> int:
        if self.memory_limit is None:
            return self.settings.threshold("memory.working_set_bytes")
        return _in_bytes(self.memory_limit)

    def on_stock(self) -> Options:
        """Return the options for the same model in MLX's own ops, to compare it with."""
        return replace(self, kernels="stock", numerics="fast", memory_limit=None, tune=False)

    def for_gradients(self) -> Options:
        """Return the options for a gradient, which is neither bit-exact nor shared among ranks."""
        return replace(self, numerics="fast", group=None)


def _in_bytes(limit: object) -> int:
    found = _SIZE.fullmatch(str(limit).strip().lower())
    count = found and float(found["number"]) * _UNITS[found["unit"] or "b"]
    if not count or not 1 <= count < math.inf:
        raise InputError(f'memory_limit is a number of bytes, or like "1.5GiB"; not {limit!r}')
    return int(count)


def _require_one_of(what: str, value: object, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        raise InputError(f"{what} must be one of {', '.join(allowed)}; not {value!r}")
