"""Models from published MLX packages, unchanged, with seeded weights and small sizes.

They need `pip install --no-deps mflux mlx-vlm mlx-audio`, and SciPy. mlx-gen also imports as
`mflux`, so Wan's tests need a run of their own, with that package first on the path.
"""

from collections import Counter
from dataclasses import replace

import mlx.core as mx
import pytest
import torch

import mlx_kiln as kiln
from benchmarks.workloads import WORKLOADS
from tests.frontends.mlx.modules import assert_same, checked, held_bytes, normal, ops_of, seeded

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
    assert "attention" in ops_of(checked(tower, normal(28, 96), grid))


def test_qwen2_5_vl_tower(counts):
    sizes = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "out_hidden_size": 48}
    config = from_package("mlx_vlm.models.qwen2_5_vl.config", "VisionConfig")(
        **sizes, num_heads=4, patch_size=4, window_size=16, fullatt_block_indexes=[1]
    )
    tower = seeded(from_package("mlx_vlm.models.qwen2_5_vl.vision", "VisionModel")(config))
    assert "attention" in ops_of(checked(tower, normal(52, 96), mx.array([[1, 8, 6], [1, 2, 2]])))
    assert counts.runs == 1


def wan_vae():
    vae = from_package("mflux.models.wan.model.wan_vae.wan_2_2_vae", "Wan2_2_VAE")
    sizes = {"base_dim": 8, "decoder_base_dim": 8, "z_dim": 16, "num_res_blocks": 1}
    return seeded(vae(**sizes, in_channels=3, out_channels=3, patch_size=1, is_residual=False))


@pytest.mark.parametrize("entry", ["decode", "decoder", "iter_decode_slices"])
@pytest.mark.parametrize("clears", [False, True])
def test_wan_needs_few_plans_for_clips_of_any_length(entry, clears, counts):
    def decoded(vae, latents):
        if entry == "iter_decode_slices":
            return list(vae.iter_decode_slices(latents, clear_cache_each_slice=clears))
        return vae.decode(latents, clear_cache_each_slice=clears)

    plain, vae, lengths = wan_vae(), wan_vae(), (5, 4, 7)
    vae.update(plain.parameters())
    setattr(vae, entry, kiln.compile(getattr(vae, entry)))
    for frames in lengths:
        latents = normal(1, 16, frames, 2, 2, seed=frames)
        assert_same(decoded(vae, latents), decoded(plain, latents), 1e-4)
    assert len(counts.plans) <= 5 and counts.runs >= sum(lengths)


def test_flux_transformer_has_one_copy_of_its_weights_and_few_plans(counts):
    variant = from_package("mflux.models.common.config", "ModelConfig").dev()
    config = from_package("mflux.models.common.config.config", "Config")
    flux = from_package("mflux.models.flux.model.flux_transformer.transformer", "Transformer")
    transformer = flux(variant, 1, 1)
    transformer.set_dtype(mx.bfloat16)
    mx.eval(transformer.parameters())
    plain, compiled = held_bytes(), kiln.compile(transformer)
    for guidance in (3.5, 1.0):
        settings = config(variant, 3, 32, 32, guidance)
        prompt = [normal(*shape, dtype=mx.bfloat16) for shape in ((1, 2, 4096), (1, 768))]
        for t in range(3):
            arguments = t, settings, normal(1, 4, 64, seed=t), *prompt
            assert_same(compiled(*arguments), transformer(*arguments), 2e-2)
    assert len(counts.plans) <= 2 and counts.runs == 6 and held_bytes() <= 1.1 * plain


def test_mimi_step_by_step(counts):
    mimi = pytest.importorskip("mlx_audio.codec.models.mimi.mimi")
    config = mimi.mimi_202407(2)
    seanet = replace(config.seanet, dimension=32, nfilters=4, ratios=[4, 2])
    transformer = replace(config.transformer, d_model=32, num_layers=1, dim_feedforward=48)
    sizes = {"quantizer_bins": 16, "quantizer_dim": 8, "frame_rate": 1500}
    config = replace(config, seanet=seanet, transformer=transformer, **sizes)
    plain, twin = (seeded(mx.random.seed(0) or mimi.Mimi(config)) for _ in range(2))
    step = kiln.compile(twin.decode_step)
    for t in range(4):
        codes = mx.random.randint(0, 16, (1, 2, 1), key=mx.random.key(t))
        assert_same(step(codes), plain.decode_step(codes), 1e-4)
    assert counts.runs == 4


def test_kokoro(counts):
    kokoro = pytest.importorskip("mlx_audio.tts.models.kokoro.kokoro")
    vocoder = {"upsample_kernel_sizes": [4, 4], "upsample_rates": [2, 2]}
    vocoder |= {"resblock_dilation_sizes": [[1, 3, 5]], "resblock_kernel_sizes": [3]}
    vocoder |= {"gen_istft_hop_size": 5, "gen_istft_n_fft": 20, "upsample_initial_channel": 512}
    bert = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    bert |= {"max_position_embeddings": 16, "num_hidden_layers": 1, "dropout": 0.0}
    sizes = 64, 0.0, 512, 512, 2, True, 1, 80, 8, 128, 3
    model = kokoro.Model(kokoro.ModelConfig(vocoder, *sizes, bert, {"a": 1, "b": 2}))
    model, runs = seeded(model, noise=0.002), []
    for function in (model, kiln.compile(model)):
        mx.random.seed(0)
        runs.append(vars(function("ab", normal(1, 256), return_output=True)))
    assert_same(runs[1], runs[0], 1e-3)
    assert counts.runs == 2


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
