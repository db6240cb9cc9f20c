"""Small, seeded versions of real models, with example inputs. Nothing is downloaded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Inputs = dict[str, Tensor]


class Entry(nn.Module):
    """Exposes one way of calling a library model as a tensors-in, tensor-out `forward`."""

    def __init__(self, model: nn.Module, call: Callable[..., Tensor] | None = None) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *args: Tensor) -> Tensor:
        return self.call(self.model, *args) if self.call else self.model(*args)


@dataclass(frozen=True)
class Subject:
    """A model, its example inputs and, if it can be dynamic, the axes and other-shaped inputs."""

    entry: Entry
    inputs: Inputs
    axes: dict[str, dict[int, str]] = field(default_factory=dict)
    alt_inputs: Inputs = field(default_factory=dict)


def decode(model: Any, latent: Tensor) -> Tensor:
    return model.decode(latent).sample


def hidden_state(model: Any, x: Tensor) -> Tensor:
    return model(x).last_hidden_state


def image_subject(entry: Entry, name: str, shape: tuple[int, ...], alt: tuple[int, ...]) -> Subject:
    """A subject with a single input whose spatial axes may be exported as dynamic."""
    labels = ("depth", "height", "width")[5 - len(shape) :]
    axes = {name: dict(enumerate(labels, start=2))}
    return Subject(entry, {name: torch.randn(shape)}, axes, {name: torch.randn(alt)})


# diffusers


def _sd_vae() -> nn.Module:
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(32, 64, 64),
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=8,
    )


def sd_vae_decoder() -> Subject:
    return image_subject(Entry(_sd_vae(), decode), "latent", (1, 4, 8, 10), (1, 4, 7, 12))


def sd_vae_encoder() -> Subject:
    entry = Entry(_sd_vae(), lambda m, x: m.encode(x).latent_dist.mode())
    return Subject(entry, {"image": torch.randn(1, 3, 32, 40)})


def flux2_decoder() -> Subject:
    """96 and 192 channels in 32 groups: three and six channels a group."""
    from diffusers import AutoencoderKLFlux2

    model = AutoencoderKLFlux2(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(96, 192),
        layers_per_block=1,
        norm_num_groups=32,
    )
    return Subject(Entry(model, decode), {"latent": torch.randn(1, 32, 6, 8)})


def taesd_decoder() -> Subject:
    from diffusers import AutoencoderTiny

    return Subject(Entry(AutoencoderTiny(), decode), {"latent": torch.randn(1, 4, 4, 5)})


def unet2d() -> Subject:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
    )
    inputs = {"sample": torch.randn(2, 3, 16, 16), "timestep": torch.tensor([37, 801])}
    return Subject(Entry(model, lambda m, x, t: m(x, t).sample), inputs)


def unet2d_cond() -> Subject:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(32, 64),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=48,
        attention_head_dim=4,
        norm_num_groups=8,
    )

    def inputs(batch: int, height: int, width: int, tokens: int) -> Inputs:
        return {
            "sample": torch.randn(batch, 4, height, width),
            "timestep": torch.rand(batch) * 1000,
            "context": torch.randn(batch, tokens, 48),
        }

    axes = {
        "sample": {0: "batch", 2: "height", 3: "width"},
        "timestep": {0: "batch"},
        "context": {0: "batch", 1: "tokens"},
    }
    entry = Entry(model, lambda m, x, t, context: m(x, t, context).sample)
    return Subject(entry, inputs(2, 12, 16, 7), axes, inputs(3, 8, 10, 5))


def wan_decoder() -> Subject:
    from diffusers import AutoencoderKLWan

    model = AutoencoderKLWan(
        base_dim=16, dim_mult=[1, 2, 2], num_res_blocks=1, temperal_downsample=[False, True]
    )
    return Subject(Entry(model, decode), {"latent": torch.randn(1, 16, 2, 4, 5)})


def wan_nearest_decoder() -> Subject:
    """The legacy exporter lacks nearest-exact; at scale 2 plain nearest gives the same values."""
    subject = wan_decoder()
    for module in subject.entry.modules():
        if isinstance(module, nn.Upsample):
            module.mode = "nearest"
    return subject


def cogvideox_decoder() -> Subject:
    from diffusers import AutoencoderKLCogVideoX

    model = AutoencoderKLCogVideoX(
        down_block_types=("CogVideoXDownBlock3D",) * 3,
        up_block_types=("CogVideoXUpBlock3D",) * 3,
        block_out_channels=(16, 16, 32),
        latent_channels=4,
        layers_per_block=1,
        norm_num_groups=4,
        temporal_compression_ratio=2,
    )
    return Subject(Entry(model, decode), {"latent": torch.randn(1, 4, 3, 4, 5)})


# MONAI


def monai_diffusion_unet3d() -> Subject:
    from monai.networks.nets import DiffusionModelUNet

    model = DiffusionModelUNet(
        spatial_dims=3,
        in_channels=4,
        out_channels=4,
        channels=(16, 32),
        attention_levels=(False, True),
        num_res_blocks=1,
        num_head_channels=16,
        norm_num_groups=8,
    )
    inputs = {"sample": torch.randn(1, 4, 8, 8, 8), "timestep": torch.tensor([500])}
    return Subject(Entry(model), inputs)


def monai_autoencoder3d() -> Subject:
    from monai.networks.nets import AutoencoderKL

    model = AutoencoderKL(
        spatial_dims=3,
        channels=(16, 32),
        attention_levels=(False, False),
        num_res_blocks=1,
        latent_channels=4,
        norm_num_groups=8,
    )
    entry = Entry(model, lambda m, x: m.reconstruct(x))
    return image_subject(entry, "volume", (1, 1, 8, 12, 16), (1, 1, 10, 8, 6))


def monai_segresnet() -> Subject:
    from monai.networks.nets import SegResNet

    model = SegResNet(in_channels=4, out_channels=3, blocks_down=(1, 2, 2), blocks_up=(1, 1))
    return Subject(Entry(model), {"volume": torch.randn(1, 4, 16, 16, 16)})


def monai_dynunet() -> Subject:
    from monai.networks.nets import DynUNet

    model = DynUNet(
        spatial_dims=3,
        in_channels=1,
        out_channels=3,
        kernel_size=[[1, 3, 3], 3, 3],
        strides=[1, [1, 2, 2], 2],
        upsample_kernel_size=[[1, 2, 2], 2],
        filters=[8, 16, 32],
        res_block=True,
    )
    return Subject(Entry(model), {"volume": torch.randn(1, 1, 8, 16, 16)})


# transformers


def qwen3vl_vision() -> Subject:
    """Head dimension 72. The patch grid is fixed, so its index tables are computed up front."""
    from transformers import vision_utils
    from transformers.models.qwen3_vl import Qwen3VLVisionConfig, Qwen3VLVisionModel

    config = Qwen3VLVisionConfig(
        depth=2,
        hidden_size=144,
        num_heads=2,
        intermediate_size=288,
        out_hidden_size=64,
        num_position_embeddings=64,
        deepstack_visual_indexes=[],
    )
    grid = torch.tensor([[1, 4, 6]])
    indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
        grid, num_grid_per_side=8, mode="bilinear", align_corners=True, spatial_merge_size=2
    )
    tables = {
        "interp_indices": indices,
        "interp_weights": weights,
        "position_ids": vision_utils.get_vision_position_ids(grid, 2),
        "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid),
    }
    entry = Entry(Qwen3VLVisionModel(config), lambda m, x: m(x, grid, **tables).pooler_output)
    return Subject(entry, {"patches": torch.randn(24, 3 * 2 * 16 * 16)})


def resnet() -> Subject:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        embedding_size=16, hidden_sizes=[32, 64, 128], depths=[1, 2, 1], num_labels=10
    )
    entry = Entry(ResNetForImageClassification(config), lambda m, x: m(x).logits)
    return Subject(entry, {"image": torch.randn(1, 3, 64, 64)})


def vit() -> Subject:
    from transformers import ViTConfig, ViTModel

    config = ViTConfig(
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=256,
        image_size=64,
    )
    return Subject(Entry(ViTModel(config), hidden_state), {"image": torch.randn(1, 3, 64, 64)})


def dinov2() -> Subject:
    """The input is not the configured size, so the position table is resampled."""
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(
        hidden_size=128, num_hidden_layers=2, num_attention_heads=2, image_size=112, patch_size=14
    )
    entry = Entry(Dinov2Model(config), hidden_state)
    return image_subject(entry, "image", (1, 3, 56, 70), (1, 3, 84, 42))


def whisper_encoder() -> Subject:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(
        d_model=128,
        encoder_layers=2,
        encoder_attention_heads=2,
        encoder_ffn_dim=256,
        max_source_positions=50,
    )
    return Subject(Entry(WhisperEncoder(config), hidden_state), {"mel": torch.randn(1, 80, 100)})


# plain torch


def bicubic_antialias() -> Subject:
    def resize(_: nn.Module, x: Tensor) -> Tensor:
        return F.interpolate(x, size=(17, 24), mode="bicubic", antialias=True)

    return Subject(Entry(nn.Identity(), resize), {"image": torch.randn(1, 3, 48, 61)})


def norm_zoo() -> Subject:
    """Norm, activation and upsample variants that none of the models above happens to use."""
    from transformers.activations import NewGELUActivation, QuickGELUActivation
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    model = nn.Sequential(
        nn.GroupNorm(4, 8, affine=False),
        QuickGELUActivation(),
        nn.GroupNorm(1, 8),
        NewGELUActivation(),
        nn.GroupNorm(8, 8),
        nn.Upsample(size=(9, 16), mode="nearest"),
        LlamaRMSNorm(16),
    )
    return Subject(Entry(model), {"x": torch.randn(2, 8, 6, 10)})


def rms_norm() -> Subject:
    return Subject(Entry(nn.RMSNorm(16, eps=1e-6)), {"x": torch.randn(2, 5, 16)})
