"""Ten full-size models that the compiler was not designed around, and their export to ONNX.

Each builder returns a PyTorch module and the shapes of its inputs. With `small` it is a toy of the
same family, which runs anywhere in seconds.
"""

import copy
import warnings
from functools import partial

import torch
from torch import nn


class Call(nn.Module):
    """A library's module behind a `forward` that takes and returns only tensors."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs):
        return self.call(self.inner, *inputs)


def sd15_unet(small):
    from diffusers import UNet2DConditionModel

    toy = {"block_out_channels": (32, 32, 64, 64), "layers_per_block": 1, "norm_num_groups": 2}
    unet = UNet2DConditionModel(
        cross_attention_dim=768, attention_head_dim=8, **(toy if small else {})
    )
    side = 8 if small else 64
    return Call(unet, lambda m, x, t, c: m(x, t, c).sample), [
        (2, 4, side, side),
        (2,),
        (2, 77, 768),
    ]


def qwen_image_decoder(small):
    from diffusers import AutoencoderKLQwenImage

    vae = AutoencoderKLQwenImage(**({"base_dim": 8, "num_res_blocks": 1} if small else {}))
    decoder = Call(vae.decoder, lambda m, z: m(z, feat_cache=[None] * 64, feat_idx=[0]))
    return decoder, [(1, 16, 1, 4, 4) if small else (1, 16, 1, 128, 128)]


def dit_xl(small):
    from diffusers import PixArtTransformer2DModel

    toy = {"num_layers": 1, "num_attention_heads": 2, "cross_attention_dim": 144}
    dit = PixArtTransformer2DModel(
        sample_size=64,
        caption_channels=1024,
        use_additional_conditions=False,
        **(toy if small else {"num_layers": 8}),
    )
    none, side = {"resolution": None, "aspect_ratio": None}, 8 if small else 128
    call = Call(dit, lambda m, x, t, c: m(x, c, t, added_cond_kwargs=none).sample)
    return call, [(2, 4, side, side), (2,), (2, 120, 1024)]


def flux_step(small):
    """Two double and four single blocks, on 4,096 tokens of a picture and 512 of text."""
    from diffusers import FluxTransformer2DModel

    side, words, heads = (4, 8, 2) if small else (64, 512, 24)
    flux = FluxTransformer2DModel(num_layers=2, num_single_layers=4, num_attention_heads=heads)
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(side).float()] * 2)
    flux.register_buffer("image_ids", places)
    flux.register_buffer("text_ids", torch.zeros(words, 3))
    call = Call(flux, lambda m, x, c, p, t: m(x, c, p, t, m.image_ids, m.text_ids).sample)
    return call, [(1, side * side, 64), (1, words, 4096), (1, 768), (1,)]


def nnunet(small):
    from monai.networks.nets import DynUNet

    levels, side = (3, 8) if small else (6, 128)
    strides = [2] * (levels - 1)
    return DynUNet(3, 1, 25, [3] * levels, [1, *strides], strides), [(1, 1, side, side, side)]


def swin_unetr(small):
    from monai.networks.nets import SwinUNETR

    if small:
        return SwinUNETR(1, 14, feature_size=12, spatial_dims=2), [(1, 1, 64, 64)]
    return SwinUNETR(1, 14, feature_size=48), [(1, 1, 96, 96, 96)]


class DenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [(64 + 32 * i, 32 if i < 4 else 64) for i in range(5)]
        self.convs = nn.ModuleList(nn.Conv2d(*pair, 3, padding=1) for pair in widths)

    def forward(self, x):
        parts = [x]
        for conv in self.convs[:4]:
            parts.append(nn.functional.leaky_relu(conv(torch.cat(parts, 1)), 0.2))
        return x + 0.2 * self.convs[4](torch.cat(parts, 1))


def esrgan(small):
    def doubling():
        return [nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3, padding=1), nn.LeakyReLU(0.2)]

    blocks, side = (1, 8) if small else (18, 512)
    layers = [nn.Conv2d(3, 64, 3, padding=1), *(DenseBlock() for _ in range(blocks))]
    layers += [*doubling(), *doubling(), nn.Conv2d(64, 3, 3, padding=1)]
    return nn.Sequential(*layers), [(1, 3, side, side)]


def whisper_encoder(small):
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    layers, heads, positions = (1, 2, 20) if small else (12, 12, 1500)
    config = WhisperConfig(
        d_model=64 * heads,
        encoder_layers=layers,
        encoder_attention_heads=heads,
        encoder_ffn_dim=256 * heads,
        max_source_positions=positions,
        attn_implementation="sdpa",
    )
    return Call(WhisperEncoder(config), lambda m, x: m(x).last_hidden_state), [
        (8, 80, 2 * positions)
    ]


def classifier(name, toy, side, small):
    import timm

    return timm.create_model(toy if small else name), [
        (2, 3, 64, 64) if small else (32, 3, side, side)
    ]


MODELS = {
    "whisper_encoder": whisper_encoder,
    "resnet50": partial(classifier, "resnet50", "test_resnet", 224),
    "dit_xl": dit_xl,
    "esrgan": esrgan,
    "swin_unetr": swin_unetr,
    "sd15_unet": sd15_unet,
    "convnext_base": partial(classifier, "convnext_base", "test_convnext", 224),
    "nnunet": nnunet,
    "qwen_image_decoder": qwen_image_decoder,
    "efficientnet_b3": partial(classifier, "efficientnet_b3", "test_efficientnet", 288),
}
ON_REQUEST = {"flux-step": flux_step}
"""These run only if they are named, and count in no mean."""
NEEDS_DYNAMO = {"qwen_image_decoder", "flux-step"}
"""The older exporter cannot export these."""


@torch.no_grad()
def built(name, device, dtype, small=False):
    """The model with seeded weights, and inputs of normal noise."""
    torch.manual_seed(0)
    model, shapes = (MODELS | ON_REQUEST)[name](small)
    for weight in model.parameters():  # those that start near zero would hide a wrong branch
        if not weight.any():
            weight.normal_(0, 0.02)
        elif (weight.abs() < 1e-4).all():
            weight.fill_(0.1)
    inputs = {f"x{i}": torch.randn(shape).to(device, dtype) for i, shape in enumerate(shapes)}
    return model.eval().requires_grad_(False).to(device, dtype), inputs


def export(name, model, inputs, path):
    if name in NEEDS_DYNAMO:  # it runs nothing, and cannot export the GPU's fused RMSNorm
        model, inputs = copy.deepcopy(model).cpu(), {key: x.cpu() for key, x in inputs.items()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            str(path),  # a Path cannot take external data
            input_names=list(inputs),
            opset_version=20,
            dynamo=name in NEEDS_DYNAMO,
            verbose=False,
        )
    return path
