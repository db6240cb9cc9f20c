"""Saves 4-bit weights as the pairs that they came in, with their types in the metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping

from mlx_kiln.frontends.nibbles import Nibbles
from mlx_kiln.ir import Constant, DType, TensorType

_KEY = "nibbles"


def as_pairs(constants: Mapping[str, Constant]) -> tuple[dict[str, str], dict[str, Constant]]:
    """The metadata to add, and the tensors to write."""
    narrow = {key: x for key, x in constants.items() if isinstance(x, Nibbles)}
    types = {key: (x.type.dtype.name, x.type.shape) for key, x in narrow.items()}
    tensors = {**constants, **{key: x.pairs for key, x in narrow.items()}}
    return {_KEY: json.dumps(types)} if types else {}, tensors


def from_pairs(metadata: Mapping[str, str], tensors: Mapping[str, Constant]) -> dict[str, Constant]:
    constants = dict(tensors)
    for key, (dtype, shape) in json.loads(metadata.get(_KEY, "{}")).items():
        constants[key] = Nibbles(tensors[key], TensorType(DType[dtype], tuple(shape)))
    return constants
