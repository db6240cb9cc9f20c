"""The library models that are benchmarked, with seeded weights, and their export to ONNX."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.measure import TORCH_DEVICE


def vae_decoder(small):
    """Flux's decoder."""
    from diffusers import AutoencoderKL

    return AutoencoderKL(
        latent_channels=16,
        block_out_channels=(32, 64) if small else (128, 256, 512, 512),
        layers_per_block=1 if small else 2,
        down_block_types=("DownEncoderBlock2D",) * (2 if small else 4),
        up_block_types=("UpDecoderBlock2D",) * (2 if small else 4),
    ).decoder


def unet3d(small):
    from monai.networks.nets import DiffusionModelUNet

    channels = (32, 64) if small else (64, 128, 256, 256)
    return DiffusionModelUNet(
        3,
        1,
        1,
        num_res_blocks=1 if small else 2,
        channels=channels,
        attention_levels=(False,) * len(channels),
        num_head_channels=64,
        use_flash_attention=True,
    )


class Tower(nn.Module):
    """Qwen3-VL's vision tower on one square image.

    The library's `forward` reads sequence lengths back from the device, which would break
    torch.compile's graph. This one calls the same modules, with its tables made beforehand.
    """

    def __init__(self, small):
        from transformers.models.qwen3_vl import Qwen3VLVisionConfig, Qwen3VLVisionModel

        super().__init__()
        sizes = {"depth": 1, "hidden_size": 144, "num_heads": 2, "intermediate_size": 288}
        config = Qwen3VLVisionConfig(deepstack_visual_indexes=[], **(sizes if small else {}))
        model, side = Qwen3VLVisionModel(config), 4 if small else 64
        self.patch_embed, self.blocks, self.merger = model.patch_embed, model.blocks, model.merger
        self.heads = config.num_heads
        self.positions = nn.Parameter(torch.empty(side * side, config.hidden_size))
        quarter = config.hidden_size // self.heads // 4
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        angles = (places[..., None] * 1e4 ** (-torch.arange(quarter) / quarter)).flatten(1)
        self.register_buffer("cos", angles.repeat(1, 2).cos())
        self.register_buffer("sin", angles.repeat(1, 2).sin())

    def forward(self, patches):
        from transformers.models.qwen3_vl.modeling_qwen3_vl import apply_rotary_pos_emb_vision

        x = self.patch_embed(patches) + self.positions
        for block in self.blocks:
            packed = block.attn.qkv(block.norm1(x)).reshape(x.shape[0], 3, self.heads, -1)
            q, k, v = packed.permute(1, 0, 2, 3).unbind(0)
            q, k = apply_rotary_pos_emb_vision(q, k, self.cos, self.sin)
            mixed = F.scaled_dot_product_attention(*(t.transpose(0, 1)[None] for t in (q, k, v)))
            x = x + block.attn.proj(mixed.transpose(1, 2).reshape(x.shape))
            x = x + block.mlp(block.norm2(x))
        return self.merger(x)


@dataclass(frozen=True)
class Workload:
    build: Callable[[bool], nn.Module]
    shape: tuple[int, ...]
    small_shape: tuple[int, ...]
    dtype: torch.dtype = torch.float16

    def model(self, small=False):
        """On the device, in half precision. No affine is the identity, and no branch is zero."""
        torch.manual_seed(0)
        with torch.device(TORCH_DEVICE), torch.no_grad():
            model = self.build(small).to(TORCH_DEVICE).eval().requires_grad_(False)
            for name, weight in model.named_parameters():
                if name.endswith("bias"):
                    weight.normal_(0, 0.1)
                elif weight.ndim == 1:
                    weight.uniform_(0.5, 1.5)
                else:
                    weight.normal_(0, weight[0].numel() ** -0.5)
        return model.to(self.dtype)

    def inputs(self, small=False):
        torch.manual_seed(1)
        x = torch.randn(self.small_shape if small else self.shape).to(TORCH_DEVICE, self.dtype)
        timestep = torch.tensor([500], device=TORCH_DEVICE)
        return {"x": x, "timestep": timestep} if self.build is unet3d else {"x": x}

    def export(self, model, path, small=False):
        """An image model is traced on a small input, and takes any batch and any size."""
        is_image = len(self.shape) > 2
        inputs = self.inputs(small or is_image)
        axes = {axis: f"axis{axis}" for axis in range(len(self.shape)) if axis != 1}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model,
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                output_names=["y"],
                dynamic_axes={"x": axes} if is_image else None,
                opset_version=20,
                dynamo=False,
            )
        return path


WORKLOADS = {
    "vae-1024": Workload(vae_decoder, (1, 16, 128, 128), (1, 16, 8, 8)),
    "vae-512": Workload(vae_decoder, (1, 16, 64, 64), (1, 16, 4, 4)),
    "vae-2x1344x768": Workload(vae_decoder, (2, 16, 96, 168), (2, 16, 6, 10)),
    "unet3d-128": Workload(unet3d, (1, 1, 128, 128, 128), (1, 1, 16, 16, 16)),
    "tower-4096": Workload(Tower, (4096, 1536), (16, 1536), torch.bfloat16),
}
