"""PyTorch's older exporter turns a half model to float32 at a boolean mask. Users are told."""

import warnings

import pytest
import torch

import mlx_kiln as kiln
from tests.support import assert_close


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.out = torch.nn.Linear(16, 16)

    def forward(self, x, mask):
        return self.out(torch.nn.functional.scaled_dot_product_attention(x, x, x, mask))


@pytest.mark.parametrize(
    ("dynamo", "precision", "is_promoted"),
    [(False, "source", True), (False, "float16", False), (True, "source", False)],
)
def test_the_warning_and_both_of_its_remedies(tmp_path, dynamo, precision, is_promoted):
    torch.manual_seed(0)
    module, path = Masked().eval().half(), str(tmp_path / "masked.onnx")
    x, mask = torch.randn(2, 2, 24, 16).half(), torch.ones(24, 24, dtype=torch.bool).tril()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x, mask), path, dynamo=dynamo, verbose=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = kiln.compile(path, precision=precision)
        result = model(x.numpy(), mask.numpy())
    assert_close(result, module.double()(x.double(), mask).detach(), 3e-3)
    assert any('pass precision="float16"' in str(w.message) for w in caught) == is_promoted
    (attention,) = (step for step in model.plan().steps if step.op == "attention")
    assert attention.results[0].startswith("f32" if is_promoted else "f16")
