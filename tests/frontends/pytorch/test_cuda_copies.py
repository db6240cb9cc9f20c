"""The copies between PyTorch's memory and MLX's on an NVIDIA GPU."""

import itertools
import random
import sys

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_kiln import nvrtc
from mlx_kiln.frontends.pytorch import cuda_copies
from mlx_kiln.frontends.pytorch.tensors import Layout, to_arrays, to_tensors
from mlx_kiln.ir.ops.movement import inverse

DTYPES = (torch.uint8, torch.bfloat16, torch.float32, torch.int64)
SIZES = (1, 2, 3, 8, 25, 64, 96, 131)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (1, 3, 1, 4), (3, 1, 2, 2)])
def test_transposing_the_matrices_gives_the_other_order(shape):
    values, found = np.arange(np.prod(shape)).reshape(shape), 0
    for before, after in itertools.product(itertools.permutations(range(4)), repeat=2):
        rows, columns = cuda_copies.swapped_sides(shape, before, after)
        if rows > 1:
            matrices = values.transpose(before).reshape(-1, rows, columns)
            assert np.array_equal(matrices.swapaxes(1, 2).ravel(), values.transpose(after).ravel())
            found += 1
    assert found >= 144


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
def test_the_kernel_compiles():
    assert nvrtc.cubin(cuda_copies.kernel_source(3), "sm_75").startswith(b"\x7fELF")


def random_case(draw):
    """A tensor whose memory may start anywhere, and an order that is often a turn of its own."""
    shape = [draw.choice(SIZES) for _ in range(draw.randint(0, 3))] + [draw.choice((1, 2, 3))]
    draw.shuffle(shape)
    own, offset = draw.sample(range(len(shape)), len(shape)), draw.choice((0, 0, 1))
    memory = torch.randint(100, (offset + int(np.prod(shape)),)).to("cuda", draw.choice(DTYPES))
    tensor = memory[offset:].view([shape[axis] for axis in own]).permute(inverse(tuple(own)))
    return tensor, tuple(draw.sample(own, len(own)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_any_order_gives_the_same_values_both_ways():
    draw = random.Random(0)
    tensors, orders = zip(*(random_case(draw) for _ in range(300)), strict=True)
    arrays = to_arrays(tensors, dict(enumerate(orders)))
    for array, tensor in zip(arrays, tensors, strict=True):
        assert np.array_equal(array.astype(mx.float32), tensor.float().cpu())
    copies = to_tensors(arrays, list(map(Layout.of, tensors)), [], dict(enumerate(orders)))
    for copy, tensor in zip(copies, tensors, strict=True):
        assert torch.equal(copy, tensor) and copy.stride() == tensor.stride()
