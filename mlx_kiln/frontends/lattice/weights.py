"""Reads an artifact's weights, and unpacks quantised ones."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_kiln.errors import ModelError
from mlx_kiln.frontends.lattice.syntax import Named
from mlx_kiln.ir import Array, DType
from mlx_kiln.ir.types import require, to_numpy

WEIGHT_FILE = "weights.safetensors"

_PACKED = re.compile(
    r"#lattice\.packing<int(4|8), group_size = (32|64|128), scale_dtype = f(16|32), mode = affine>"
)


class WeightFile:
    def __init__(self, path: Path) -> None:
        try:
            with mx.stream(mx.cpu):
                tensors: Any = mx.load(str(path))
                self._arrays = {key: to_numpy(array) for key, array in tensors.items()}
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            problem = "is damaged, or is no safetensors file" if path.exists() else "is missing"
            raise ModelError(f"{path} {problem}") from error

    def read(self, key: str, packing: Named, dtype: DType) -> tuple[Array, int]:
        """The weight and its group size, which is 0 unless it was packed.

        One that was is [outputs, taps, inputs], with the inputs padded to whole groups.
        """
        if str(packing) == "#lattice.packing<dense>":
            return self._floats(key).astype(dtype.numpy, copy=False), 0
        found = _PACKED.fullmatch(str(packing))
        if found is None:
            raise ValueError(f"{packing} is no known packing")
        bits, group = int(found[1]), int(found[2])
        return self._unpacked(key, bits, group).astype(dtype.numpy, copy=False), group

    def _array(self, key: str) -> Array:
        require(key in self._arrays, f"the weight {key!r} is missing from {WEIGHT_FILE}")
        return self._arrays[key]

    def _floats(self, key: str) -> Array:
        array = self._array(key)
        is_float = array.dtype in [dtype.numpy for dtype in DType if dtype.is_float]
        require(is_float, f"the weight {key!r} holds {array.dtype}, not floats")
        return array

    def _unpacked(self, key: str, bits: int, group: int) -> Array:
        words = self._array(f"{key}.weight")
        scales, biases = (self._floats(f"{key}.{part}") for part in ("scales", "biases"))
        problem = (
            f"the packed weight {key!r} has {words.dtype} words of shape {list(words.shape)}, "
            f"scales of {list(scales.shape)} and biases of {list(biases.shape)}, "
            f"which do not make {bits}-bit groups of {group}"
        )
        fits = words.dtype == np.uint32 and words.ndim == scales.ndim == 3
        require(fits and scales.shape == biases.shape, problem)
        order = (1, 0, 2) if len(words) == 1 else (2, 0, 1)
        words, scales, biases = (part.transpose(order) for part in (words, scales, biases))
        require(words.shape == (*scales.shape[:2], scales.shape[2] * group * bits // 32), problem)
        codes = words[..., None] >> np.arange(0, 32, bits, dtype=np.uint32) & (2**bits - 1)
        grouped = codes.reshape(*scales.shape, group).astype(np.float32)
        values: Array = grouped * scales[..., None] + biases[..., None]
        return values.reshape(*scales.shape[:2], scales.shape[2] * group)
