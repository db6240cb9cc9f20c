"""Equal types are one object, however they come to be."""

import copy

import numpy as np
import pytest

from mlx_kiln.ir import DType, TensorType


def test_a_type_stays_the_only_one_of_its_kind():
    first = TensorType(DType.f16, (np.int64(3), 7919))
    others = [TensorType(DType.f16, (size,)) for size in range(10_000)]
    assert len(set(others)) == len(others)
    assert TensorType(DType.f16, (3, 7919)) is first
    assert copy.deepcopy(first) is first
    assert list(map(type, first.shape)) == [int, int]
    assert first not in (TensorType(DType.bf16, (3, 7919)), TensorType(DType.f16, (3, 7919), False))


def test_a_size_is_a_whole_number():
    with pytest.raises(TypeError):
        TensorType(DType.f32, (2.5,))
