"""Tests for infinities, and `any` and `all`, as PyTorch's exporters spell them."""

import warnings

import numpy as np
import pytest
import torch

import mlx_kiln as kiln


class Guards(torch.nn.Module):
    def forward(self, x):
        # T5's half layers clamp like this.
        limit = torch.where(x.isinf().any(), 1.0, 2.0).to(x.dtype)
        finite = x.isfinite()
        return x.clamp(-limit, limit), x.nan_to_num(3, 4, 5), finite.all(1), finite.any(0, True)


# PyTorch 2.11 cannot export these guards in half with dynamo=True.
@pytest.mark.parametrize(
    ("dtype", "dynamo"), [(torch.float16, False), (torch.float32, False), (torch.float32, True)]
)
def test_guards_make_no_copy_in_64_bits(tmp_path, dtype, dynamo):
    torch.manual_seed(0)
    clean, path = 2 * torch.randn(5, 8).to(dtype), str(tmp_path / "guards.onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Guards().eval(), (clean,), path, dynamo=dynamo, verbose=False)
    model, spoilt = kiln.compile(path), clean.clone()
    spoilt[1, 2], spoilt[:, 3], spoilt[4, 0] = torch.inf, -torch.inf, torch.nan
    for x in (clean, spoilt):
        for result, expected in zip(model(x.numpy()), Guards()(x), strict=True):
            np.testing.assert_array_equal(np.array(result), expected.numpy())
    results = [text for step in model.plan().steps for text in step.results]
    assert [text for text in results if "64[" in text] == []
