"""What passes and codegen share: the user's options, and the limits of a generated kernel."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Literal

from mlx_kiln.ir.types import DType

Precision = Literal["source", "mixed", "float16", "bfloat16"]
Kernels = Literal["auto", "generated", "stock"]
Numerics = Literal["fast", "torch-x86_64", "torch-arm64"]

_CITATION = re.compile(r"\b(\w++\.\w++)=(\d+)")

MAX_BUFFERS = 31
"""Metal's limit on the inputs and outputs of one kernel."""

MAX_OPERAND_READS = 23
"""Distinct values behind one operand of a kernel, each of which takes a buffer."""

KERNEL_TYPES = (DType.f32, DType.f16, DType.bf16, DType.bool)
"""The element types that generated arithmetic takes."""


class Fusions(enum.Flag):
    """What a variant can do in the same step as its own op."""

    NOTHING = 0
    GATHER = enum.auto()
    """Read its operands through index maps."""
    PROLOGUE = enum.auto()
    """Compute its first operand from elementwise ops, once for each element."""
    GATHERED_PROLOGUE = enum.auto()
    """The same, but wherever it gathers that operand, and so without storing anything.
    For attention, that operand is the mask."""
    EPILOGUE = enum.auto()
    """Apply elementwise ops to its result."""
    SCATTER = enum.auto()
    """Write a convolution's phases straight into the woven image."""
    GATE = enum.auto()
    """Apply elementwise ops to the two halves of its channels together."""
    MOMENTS = enum.auto()
    """Gather the partial moments of its result, for the norm that follows."""
    SUMS = enum.auto()
    """Gather each channel's partial sums in their place, for the mean that follows."""
    ROW_NORM = enum.auto()
    """Apply a norm over all its channels, and more elementwise ops, and store slices of that."""


@dataclass(frozen=True)
class Settings:
    """The user's options, with a value for every threshold. Nothing in it can be changed."""

    thresholds: Mapping[str, int]
    overridden: frozenset[str] = frozenset()
    """The thresholds that the user has set."""
    precision: Precision = "source"
    kernels: Kernels = "auto"
    numerics: Numerics = "fast"
    wide_names: Mapping[str, str] = field(default_factory=dict)
    """Nodes of the model that are asked to stay in float32, each with the reason."""
    is_frugal: bool = False
    """Whether memory is so short that variants are chosen for little scratch, before speed."""
    allows_tf32: bool = False
    """Whether MLX may shorten the factors of float32 products, as it would for the caller."""

    def __post_init__(self) -> None:
        for name in ("thresholds", "wide_names"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    @property
    def is_exact(self) -> bool:
        """Whether results must have PyTorch's bits: no sum is reordered, and every op rounds."""
        return self.numerics != "fast"

    def threshold(self, name: str) -> int:
        return self.thresholds[name]

    def with_default(self, name: str, value: int) -> Settings:
        """Return these settings with a threshold changed, unless the user has set it."""
        changes = {} if name in self.overridden else {name: value}
        return replace(self, thresholds={**self.thresholds, **changes})

    def cite(self, name: str) -> str:
        """Spell a threshold as NAME=VALUE, as reasons quote it and `--threshold` sets it."""
        return f"{name}={self.threshold(name)}"


def cited_in(reason: str) -> dict[str, int]:
    """Return the thresholds that a reason quotes."""
    return {name: int(value) for name, value in _CITATION.findall(reason)}
