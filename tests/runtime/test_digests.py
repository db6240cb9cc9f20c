"""The digests that show a write to a weight."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_kiln.runtime import targets
from mlx_kiln.runtime.digests import by_kernels, digester


def by_numpy(bits):
    bits = (bits ^ np.arange(bits.size, dtype=np.uint32) * np.uint32(0x9E3779B1)) * 0x85EBCA6B
    bits = (bits ^ bits >> 15) * 0xC2B2AE35
    return int((bits ^ bits >> 13).sum(dtype=np.uint32))


def test_the_kernel_gives_each_array_the_sum_of_its_mixed_bits():
    sizes = [9000, *range(8, 38)]
    arrays = [mx.random.normal((n, 2), key=mx.random.key(n)).astype(mx.bfloat16).T for n in sizes]
    arrays.insert(3, codes := mx.arange(2**32 - 300, 2**32 - 1, dtype=mx.uint32))
    mx.eval(arrays)
    bits = [np.array(x if x is codes else x.astype(mx.float32)).view(np.uint32) for x in arrays]
    assert by_kernels(arrays, targets.available()[0])() == [by_numpy(x.flatten()) for x in bits]


@pytest.mark.parametrize("dtype", [mx.float16, mx.int64, mx.bool_])
@pytest.mark.parametrize("make", [digester, lambda x: by_kernels(x, targets.available()[0])])
def test_a_swap_of_two_elements_shows(make, dtype):
    array = mx.array([0, 1, 1], dtype)
    digest = make([array])
    before = digest()
    assert digest() == before
    np.asarray(array)[:2] = 1, 0
    assert digest() != before


@pytest.mark.parametrize("make", [digester, lambda x: by_kernels(x, targets.available()[0])])
def test_scalars_have_digests(make):
    assert len({*make([mx.array(1, mx.int64), mx.array(2, mx.int64), mx.array(3.0)])()}) == 3
