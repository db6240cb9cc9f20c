"""What passes and codegen are told of the target, and of the user's options."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mlx_kiln.ir.types import DType

Precision = Literal["source", "mixed", "float16", "bfloat16"]
Kernels = Literal["auto", "generated", "stock"]
Numerics = Literal["fast", "torch-x86_64", "torch-arm64"]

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


@dataclass(frozen=True)
class Machine:
    """What the compiler may assume about a target."""

    name: str
    chip: str
    """The chip whose rates the cost model takes."""
    thresholds: Mapping[str, int]
    overridden: frozenset[str]
    """The thresholds that the user has set."""
    hopper: bool
    """Whether kernels can use NVIDIA Hopper's tensor cores."""
    attention_heads: tuple[int, ...]
    """The head sizes for which MLX has a one-launch attention kernel."""

    def adapted(self, name: str, value: int) -> Machine:
        """With a threshold that suits one model, unless the user has set it."""
        changes = {} if name in self.overridden else {name: value}
        return replace(self, thresholds={**self.thresholds, **changes})


@dataclass(frozen=True)
class Settings:
    machine: Machine
    precision: Precision = "source"
    kernels: Kernels = "auto"
    numerics: Numerics = "fast"
    wide_names: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """Nodes of the model that are asked to stay in float32, each with the reason."""
    kept_wide: dict[str, str] = field(default_factory=dict, kw_only=True, compare=False)
    """All that the `precision` pass did keep so, for the plan to say."""
    winners: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The variant to take if it can run: by a node's signature, as tuning found, or by its op."""
    estimates: dict[Any, Any] = field(default_factory=dict, kw_only=True, compare=False)
    """What the cost model has already worked out, so that equal layers are modelled once."""

    @property
    def is_exact(self) -> bool:
        """Whether results must have PyTorch's bits: no sum is reordered, and every op rounds."""
        return self.numerics != "fast"

    def threshold(self, name: str) -> int:
        return self.machine.thresholds[name]

    def cite(self, name: str) -> str:
        """A threshold as a reason names it, which is also how `--threshold` sets it."""
        return f"{name}={self.threshold(name)}"


def cited_in(reason: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+\.\w+)=(\d+)", reason)}
