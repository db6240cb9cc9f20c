"""Small PyTorch networks with seeded weights, their exports, and adapters for them."""

import copy
import io
import warnings

import numpy as np
import onnx
import torch
from torch import nn


class Mixed(nn.Module):
    """It has each kind of derived weight: a folded norm, merged products, phases and Winograd's."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.second, self.up = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.scale, self.tokens = nn.Parameter(torch.ones(8, 1, 1)), nn.LayerNorm(8)
        self.pair = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 4, bias=False))

    def forward(self, x):
        x = self.scale * self.second(nn.functional.silu(self.norm(self.first(x))))
        x = self.up(nn.functional.interpolate(x, scale_factor=2.0))
        x = self.tokens(x.flatten(2).transpose(1, 2))
        return self.mlp(self.pair[0](x) * self.pair[1](x))


def seeded(module, seed=0):
    torch.manual_seed(seed)
    for weight in module.eval().requires_grad_(False).parameters():
        spread = 0.2 if weight.ndim == 1 else weight[0].numel() ** -0.5
        weight.normal_(float(weight.ndim == 1), spread)
    return module


def exported(module, *inputs, dynamo=False, **options):
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(module, inputs, dynamo=True, verbose=False).model_proto
        torch.onnx.export(module, inputs, file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def small_unet():
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=4,
        norm_num_groups=4,
    )
    return seeded(unet)


def unet_inputs(height, width):
    return torch.randn(1, 4, height, width), torch.tensor([30]), torch.randn(1, 5, 16)


SPELLINGS = {
    "kohya": lambda path: [
        f"lora_unet_{path.replace('.', '_')}.lora_{x}.weight" for x in ("down", "up")
    ],
    "diffusers": lambda path: [f"unet.{path}.lora_{x}.weight" for x in "AB"],
    "old diffusers": lambda path: [f"unet.{path}.lora.{x}.weight" for x in ("down", "up")],
}


def adapter(shapes, spelling="kohya", seed=0, alpha=1.0):
    """Its tensors, and each layer's change at a scale of one."""
    random, tensors, changes = np.random.default_rng(seed), {}, {}
    for path, (outputs, *rest) in shapes.items():
        down, up = random.normal(0, 0.3, (2, *rest)), random.normal(0, 0.3, (outputs, 2))
        names = SPELLINGS[spelling](path)
        tensors |= {names[0]: down, names[1]: up.reshape(up.shape + (1,) * (len(rest) - 1))}
        tensors[names[0].split(".lora")[0] + ".alpha"] = np.array(alpha)
        changes[path] = alpha / 2 * np.tensordot(up, down, 1)
    return {name: torch.tensor(x, dtype=torch.float32) for name, x in tensors.items()}, changes


def merged(module, *scaled_changes):
    twin = copy.deepcopy(module).double()
    for scale, changes in scaled_changes:
        for path, change in changes.items():
            twin.get_submodule(path).weight += scale * torch.tensor(change)
    return twin
