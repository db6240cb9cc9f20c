"""What a model's methods report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_kiln.ir import TensorType
from mlx_kiln.ir.types import DYNAMIC
from mlx_kiln.report.text import plain_table

if TYPE_CHECKING:
    from mlx_kiln.model.base import Model


@dataclass(frozen=True, repr=False)
class TensorInfo:
    """An input, an output or a weight. `None` stands for what is not known before a call."""

    name: str
    dtype: mx.Dtype | None
    shape: tuple[int | None, ...] | None

    def __repr__(self) -> str:
        sizes = ("...",) if self.shape is None else ("?" if n is None else n for n in self.shape)
        dtype = str(self.dtype or "").rpartition(".")[2]
        return f"{self.name}: {dtype}[{', '.join(map(str, sizes))}]"


def described(types: Mapping[str, TensorType | None]) -> dict[str, TensorInfo]:
    def info(name: str, type_: TensorType | None) -> TensorInfo:
        if type_ is None:
            return TensorInfo(name, None, None)
        sizes = tuple(None if size == DYNAMIC else size for size in type_.shape)
        return TensorInfo(name, type_.dtype.mlx, sizes if type_.ranked else None)

    return {name: info(name, type_) for name, type_ in types.items()}


@dataclass(frozen=True)
class AppliedLora:
    """What `Model.apply_lora` did."""

    name: str
    layers: tuple[str, ...]
    """The paths of the layers that it changes."""
    unmatched: tuple[str, ...]
    """The adapter's keys that match no layer."""


@dataclass(frozen=True)
class Calibration:
    """What `Model.calibrate` found."""

    model: Model
    """The same model, with these nodes in its `keep_float32` too."""
    reasons: dict[str, str]
    """By the name of each node that needs float32."""

    def __str__(self) -> str:
        rows = [[repr(name), reason] for name, reason in self.reasons.items()]
        return (
            plain_table(["kept in float32", "because"], rows) if rows else "Nothing needs float32."
        )
