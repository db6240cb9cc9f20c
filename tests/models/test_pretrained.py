"""Published weights, which these tests download."""

import pytest
import torch
from transformers import ViTForImageClassification

import mlx_kiln as kiln
from tests.support import assert_close

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
    ),
]


def test_vit_base_gives_pytorchs_logits(tmp_path):
    vit = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    image = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with torch.no_grad():
        expected = vit(image).logits.numpy()
        torch.onnx.export(vit, (image,), tmp_path / "vit.onnx", dynamo=False)
    model = kiln.compile(tmp_path / "vit.onnx")
    assert_close(model(image.numpy()), expected, 1e-4)
    assert sum(step.op == "attention" for step in model.plan().steps) == 12


@torch.no_grad()
def test_vit_base_as_a_module():
    vit = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    image = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)) * 2 - 1
    model = kiln.compile(vit)
    assert_close(model(image).logits, vit(image).logits, 1e-4)
    assert model.left_to_pytorch == {}
    assert sum(step.op == "attention" for step in model.plan().steps) == 12
