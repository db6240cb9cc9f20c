"""Models from published MLX packages, unchanged, with seeded weights and small sizes.

They need `pip install --no-deps mflux mlx-vlm mlx-audio`, and SciPy.
"""

from collections import Counter
from dataclasses import replace

import mlx.core as mx
import pytest
import torch

import mlx_kiln as kiln
from benchmarks.workloads import WORKLOADS
from tests.frontends.mlx.modules import assert_same, checked, normal, ops_of, seeded

pytestmark = pytest.mark.slow


def from_package(module, name):
    return getattr(pytest.importorskip(module), name)


def flux_vae():
    return seeded(from_package("mflux.models.flux.model.flux_vae.vae", "VAE")(), noise=0.002)


def test_flux_decoder(monkeypatch):
    # It rounds to bfloat16 after each norm, which a fused kernel does not.
    monkeypatch.setattr(
        from_package("mflux.models.common.config", "ModelConfig"), "precision", mx.float32
    )
    vae, latent = flux_vae(), normal(1, 16, 2, 3)
    expected = vae.decode(latent)
    vae.decode = kiln.compile(vae.decode)
    assert_same(vae.decode(latent), expected, 1e-4)


def test_flux_decoder_as_it_rounds():
    checked(flux_vae().decode, normal(1, 16, 2, 2), tolerance=2e-2)


@pytest.mark.parametrize("precision", ["float16", "mixed"])
def test_flux_decoder_is_planned_as_its_onnx_twin_is(precision, tmp_path):
    def variants(plan):
        layers = ("conv", "group_norm", "attention")
        return Counter((x.op, x.variant) for x in plan.steps if x.op in layers)

    def launches(plan):
        return sum(step.launches for step in plan.steps)

    options = {"target": "metal", "precision": precision}
    ours = kiln.compile(flux_vae().decode, **options).plan((1, 16, 128, 128))
    workload = replace(WORKLOADS["vae-1024"], dtype=torch.float32)
    path = workload.export(workload.model(), tmp_path / "twin.onnx")
    twin = kiln.compile(path, **options).plan(workload.shape)
    assert variants(ours) == variants(twin)
    assert launches(ours) <= 1.05 * launches(twin)


def test_qwen_image_decoder():
    vae = from_package("mflux.models.qwen.model.qwen_vae.qwen_vae", "QwenVAE")()
    checked(seeded(vae, noise=0.002).decode, normal(1, 16, 2, 3), tolerance=1e-4)


def test_qwen3_vl_tower():
    sizes = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 48}
    config = from_package("mlx_vlm.models.qwen3_vl.config", "VisionConfig")(
        **sizes, num_heads=4, patch_size=4, num_position_embeddings=36, deepstack_visual_indexes=[0]
    )
    tower = seeded(from_package("mlx_vlm.models.qwen3_vl.vision", "VisionModel")(config))
    grid = mx.array([[1, 4, 6], [1, 2, 2]])
    assert "attention" in ops_of(checked(tower, normal(28, 96), grid, static="grid_thw"))


def test_vocos():
    vocos = pytest.importorskip("mlx_audio.codec.models.vocos.vocos")
    backbone, head = vocos.VocosBackbone(10, 32, 64, 2), vocos.ISTFTHead(32, 64, 16)
    model = seeded(vocos.Vocos(vocos.MelSpectrogramFeatures(n_mels=10), backbone, head), noise=0.02)
    checked(model.decode, normal(1, 12, 10), tolerance=1e-4)


def test_bigvgan():
    bigvgan = pytest.importorskip("mlx_audio.codec.models.bigvgan.bigvgan")
    config = bigvgan.BigVGANConfig(10, [4, 2], [8, 4], 32, "1", [3], [[1, 3]], "snakebeta", True)
    ops = ops_of(
        checked(seeded(bigvgan.BigVGAN(config), noise=0.02), normal(1, 10, 9), tolerance=1e-4)
    )
    assert "reduce" not in ops  # its weight norms are folded
