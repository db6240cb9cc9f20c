"""What passes and codegen are told of the target, and of the user's options."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Precision = Literal["source", "mixed", "float16", "bfloat16"]
Kernels = Literal["auto", "generated", "stock"]
Numerics = Literal["fast", "torch-x86_64", "torch-arm64"]

MAX_BUFFERS = 31
"""Metal's limit on the inputs and outputs of one kernel."""


@dataclass(frozen=True)
class Machine:
    """What the compiler may assume about a target."""

    name: str
    thresholds: Mapping[str, int]
    stock_conv: Literal["winograd", "cudnn"]
    """What makes MLX's own convolution fast there."""
    hopper: bool
    """Whether the convolution can use the tile written for NVIDIA Hopper's tensor cores."""
    attention_heads: tuple[int, ...]
    """The head sizes for which MLX has a fused attention kernel."""
    streaming_attention: tuple[str, ...]
    """The element types in which that kernel never stores the scores."""


@dataclass(frozen=True)
class Settings:
    machine: Machine
    precision: Precision = "source"
    kernels: Kernels = "auto"
    numerics: Numerics = "fast"
    verdicts: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The variant that was timed as fastest, by a node's signature."""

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
