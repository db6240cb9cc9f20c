"""The workloads as one would port them by hand: channels-last, from `mlx.nn` and `mx.fast`.

Each function takes the PyTorch module, and returns an MLX function with the same weights.
"""

import math

import mlx.core as mx
import torch
from mlx import nn

from benchmarks import workloads
from benchmarks.measure import to_mlx


def _layer(module):
    match module:
        case torch.nn.Conv2d() | torch.nn.Conv3d():
            kind = nn.Conv2d if module.weight.ndim == 4 else nn.Conv3d
            layer = kind(1, 1, 1, module.stride, module.padding)
        case torch.nn.GroupNorm():
            layer = nn.GroupNorm(
                module.num_groups, module.num_channels, module.eps, pytorch_compatible=True
            )
        case torch.nn.LayerNorm():
            layer = nn.LayerNorm(1, module.eps)
        case torch.nn.Linear():
            layer = nn.Linear(1, 1)
        case None | torch.nn.Identity():
            return nn.Identity()
        case _:
            return _layer(module.conv)  # MONAI wraps each convolution
    layer.weight = to_mlx(module.weight.movedim(1, -1) if module.weight.ndim > 2 else module.weight)
    layer.bias = to_mlx(module.bias)
    return layer


def _residual_block(block, shortcut, time_projection=None):
    norm1, conv1, norm2, conv2, skip, project = map(
        _layer, (block.norm1, block.conv1, block.norm2, block.conv2, shortcut, time_projection)
    )

    def call(x, time=None):
        h = conv1(nn.silu(norm1(x)))
        if time is not None:
            h = h + project(nn.silu(time))[:, None, None, None]
        return skip(x) + conv2(nn.silu(norm2(h)))

    return call


def _attend(q, k, v):
    """Operands are [batch, tokens, heads, size]."""
    heads = (x.swapaxes(1, 2) for x in (q, k, v))
    out = mx.fast.scaled_dot_product_attention(*heads, scale=q.shape[-1] ** -0.5)
    return out.swapaxes(1, 2).flatten(2)


def _attention_block(norm, projections, out, heads):
    norm, out, *projections = map(_layer, (norm, out, *projections))

    def call(x):
        tokens = norm(x).reshape(x.shape[0], -1, x.shape[-1])
        q, k, v = (mx.unflatten(project(tokens), -1, (heads, -1)) for project in projections)
        return x + out(_attend(q, k, v)).reshape(x.shape)

    return call


def _upsampler(conv):
    return nn.Sequential(nn.Upsample(2, "nearest"), _layer(conv))


def vae_decoder(model):
    def residual(block):
        return _residual_block(block, block.conv_shortcut)

    (first, second), (middle,) = model.mid_block.resnets, model.mid_block.attentions
    qkv = (middle.to_q, middle.to_k, middle.to_v)
    attention = _attention_block(middle.group_norm, qkv, middle.to_out[0], middle.heads)
    layers = [_layer(model.conv_in), residual(first), attention, residual(second)]
    for level in model.up_blocks:
        layers += map(residual, level.resnets)
        layers += [_upsampler(up.conv) for up in level.upsamplers or ()]
    layers += [_layer(model.conv_norm_out), nn.silu, _layer(model.conv_out)]
    decoder = nn.Sequential(*layers)
    return lambda x: mx.moveaxis(decoder(mx.moveaxis(x, 1, -1)), -1, 1)


def unet3d(model):
    def residual(block):
        return _residual_block(block, block.skip_connection, block.time_emb_proj)

    embed = nn.Sequential(_layer(model.time_embed[0]), nn.silu, _layer(model.time_embed[2]))
    down = [
        (list(map(residual, level.resnets)), level.downsampler and _layer(level.downsampler.op))
        for level in model.down_blocks
    ]
    up = [
        (
            list(map(residual, level.resnets)),
            level.upsampler and _upsampler(level.upsampler.postconv),
        )
        for level in model.up_blocks
    ]
    middle = model.middle_block
    before, after, inner = (
        residual(middle.resnet_1),
        residual(middle.resnet_2),
        middle.attention.attn,
    )
    qkv = (inner.to_q, inner.to_k, inner.to_v)
    attention = _attention_block(middle.attention.norm, qkv, inner.out_proj, inner.num_heads)
    first = _layer(model.conv_in)
    last = nn.Sequential(_layer(model.out[0]), nn.silu, _layer(model.out[2]))
    half = model.block_out_channels[0] // 2

    def call(x, timestep):
        angles = timestep[:, None] * mx.exp(-math.log(10000) * mx.arange(half) / half)
        time = embed(mx.concatenate([mx.cos(angles), mx.sin(angles)], -1).astype(x.dtype))
        skips = [first(mx.moveaxis(x, 1, -1))]
        for blocks, downsample in down:
            for block in blocks:
                skips.append(block(skips[-1], time))
            if downsample is not None:
                skips.append(downsample(skips[-1]))
        h = after(attention(before(skips[-1], time)), time)
        for blocks, upsample in up:
            for block in blocks:
                h = block(mx.concatenate([h, skips.pop()], -1), time)
            h = h if upsample is None else upsample(h)
        return mx.moveaxis(last(h), -1, 1)

    return call


def tower(model):
    cos, sin = (to_mlx(table.float()[:, None]) for table in (model.cos, model.sin))
    projection = model.patch_embed.proj
    patch_weight, patch_bias = to_mlx(projection.weight.flatten(1)), to_mlx(projection.bias)
    positions = to_mlx(model.positions)

    def rotate(x):
        low, high = mx.split(x, 2, axis=-1)
        return (x * cos + mx.concatenate([-high, low], -1) * sin).astype(x.dtype)

    def port(block):
        norm1, qkv, out = map(_layer, (block.norm1, block.attn.qkv, block.attn.proj))
        norm2, widen, narrow = map(
            _layer, (block.norm2, block.mlp.linear_fc1, block.mlp.linear_fc2)
        )

        def call(x):
            q, k, v = qkv(norm1(x)).reshape(1, x.shape[0], 3, model.heads, -1).moveaxis(2, 0)
            x = x + out(_attend(rotate(q), rotate(k), v)[0])
            return x + narrow(nn.gelu_approx(widen(norm2(x))))

        return call

    blocks = nn.Sequential(*map(port, model.blocks))
    merger = model.merger
    norm, widen, narrow = map(_layer, (merger.norm, merger.linear_fc1, merger.linear_fc2))

    def call(patches):
        x = blocks(mx.addmm(patch_bias, patches, patch_weight.T) + positions)
        return narrow(nn.gelu(widen(norm(x).reshape(-1, merger.hidden_size))))

    return call


PORTS = {workloads.vae_decoder: vae_decoder, workloads.unet3d: unet3d, workloads.Tower: tower}
