"""The other names that a published adapter may have for a layer of diffusers' models.

Names here have an underscore for each dot, as kohya's scripts write them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from mlx_kiln.weights.adapter_files import Factors

Parts = list[tuple[str, Factors]]
"""Layers by name, each with its share of a change."""

_JOINED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
"""The layers that `fuse_projections` makes, and those whose rows each holds."""

_DOUBLE, _SINGLE = r"transformer_blocks_\1_", r"single_transformer_blocks_\1_"
_RENAMED = {
    # Black Forest Labs' layout of Flux.
    r"double_blocks_(\d+)_img_attn_qkv": _DOUBLE + "attn_to_qkv",
    r"double_blocks_(\d+)_txt_attn_qkv": _DOUBLE + "attn_to_added_qkv",
    r"double_blocks_(\d+)_img_attn_proj": _DOUBLE + "attn_to_out_0",
    r"double_blocks_(\d+)_txt_attn_proj": _DOUBLE + "attn_to_add_out",
    r"double_blocks_(\d+)_img_mlp_0": _DOUBLE + "ff_net_0_proj",
    r"double_blocks_(\d+)_txt_mlp_0": _DOUBLE + "ff_context_net_0_proj",
    r"double_blocks_(\d+)_img_mlp_2": _DOUBLE + "ff_net_2",
    r"double_blocks_(\d+)_txt_mlp_2": _DOUBLE + "ff_context_net_2",
    r"double_blocks_(\d+)_img_mod_lin": _DOUBLE + "norm1_linear",
    r"double_blocks_(\d+)_txt_mod_lin": _DOUBLE + "norm1_context_linear",
    r"single_blocks_(\d+)_linear2": _SINGLE + "proj_out",
    r"single_blocks_(\d+)_modulation_lin": _SINGLE + "norm_linear",
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "time_in_in_layer": "time_text_embed_timestep_embedder_linear_1",
    "time_in_out_layer": "time_text_embed_timestep_embedder_linear_2",
    "vector_in_in_layer": "time_text_embed_text_embedder_linear_1",
    "vector_in_out_layer": "time_text_embed_text_embedder_linear_2",
    "guidance_in_in_layer": "time_text_embed_guidance_embedder_linear_1",
    "guidance_in_out_layer": "time_text_embed_guidance_embedder_linear_2",
    "final_layer_linear": "proj_out",
    # The original layout of Stable Diffusion, outside its blocks.
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
    # diffusers' own, from when attention processors held the adapters.
    r"(.+)_processor_to_out": r"\1_to_out_0",
    r"(.+)_processor_(to_[qkv])": r"\1_\2",
    r"(.+)_to_out": r"\1_to_out_0",
    # Later versions of transformers leave this level out of a text encoder.
    r"text_model_(.+)": r"\1",
}
_UNET_BLOCK = re.compile(r"(?:(input|output)_blocks_(\d+)|middle_block)_(\d+)_(.+)")
_IN_RESNET = {
    "in_layers_2": "conv1",
    "emb_layers_1": "time_emb_proj",
    "out_layers_3": "conv2",
    "skip_connection": "conv_shortcut",
}


def resnets_per_level(paths: Iterable[str]) -> int:
    """On the way down a UNet. The original layout's numbers mean nothing without it."""
    found = (re.search(r"down_blocks\.\d+\.resnets\.(\d+)\.", path) for path in paths)
    return max((int(match[1]) + 1 for match in found if match), default=0)


def translations(name: str, factors: Factors, resnets: int) -> Iterator[Parts]:
    """Each way in which a model may hold the layer, other than under this name."""
    if block := re.fullmatch(r"single_blocks_(\d+)_linear1", name):
        edge = 3 * factors.down.shape[1]  # the queries, keys and values, and then the MLP's input
        attention, mlp = np.split(factors.up, [edge])
        projections = split(block.expand(_SINGLE + "attn_to_qkv"), replace(factors, up=attention))
        yield [*projections, (block.expand(_SINGLE + "proj_mlp"), replace(factors, up=mlp))]
    if name == "final_layer_adaLN_modulation_1":  # it has the shift first, and diffusers the scale
        yield [
            ("norm_out_linear", replace(factors, up=np.roll(factors.up, len(factors.up) // 2, 0)))
        ]
    renamed = [x.expand(new) for old, new in _RENAMED.items() if (x := re.fullmatch(old, name))]
    if block := _UNET_BLOCK.fullmatch(name):
        renamed.append(_in_unet(block, resnets))
    for other in (name, *renamed):
        yield split(other, factors)
        yield [(other, factors)]


def split(name: str, factors: Factors) -> Parts:
    """A change to joined projections as one to each. Any other layer is its own only part."""
    for joined, members in _JOINED.items():
        if _ends_in(name, joined) and not len(factors.up) % len(members):
            rows = zip(members, np.split(factors.up, len(members)), strict=True)
            return [(name.removesuffix(joined) + x, replace(factors, up=up)) for x, up in rows]
    return [(name, factors)]


def joinings(name: str, factors: Factors) -> Parts:
    """A change to one projection as one to each joined layer that may hold a copy of its rows."""
    parts = []
    for joined, member in _joins_of(name):
        rows = [factors.up * (x == member) for x in _JOINED[joined]]
        parts.append((name.removesuffix(member) + joined, replace(factors, up=np.vstack(rows))))
    return parts


def _joins_of(name: str) -> Iterator[tuple[str, str]]:
    for joined, members in _JOINED.items():
        yield from ((joined, member) for member in members if _ends_in(name, member))


def copies_of(path: str) -> list[str]:
    """The paths of the layers that may share rows with this one, through `fuse_projections`."""
    last = path.rpartition(".")[2]
    others = _JOINED.get(last) or [joined for joined, _ in _joins_of(last)]
    return [path.removesuffix(last) + other for other in others]


def _ends_in(name: str, last: str) -> bool:
    return name == last or name.endswith(f"_{last}")


def _in_unet(block: re.Match[str], resnets: int) -> str:
    """The original layout numbers a UNet's resnets and resamplers in one run, each way."""
    side, number, slot, inner = block.groups()
    if side:
        level, place = divmod(int(number) - (side == "input"), resnets + 1)
        start = f"{'down' if side == 'input' else 'up'}_blocks_{level}"
    else:
        start, place = "mid_block", int(slot) // 2
    if inner in ("op", "conv"):
        return f"{start}_{'down' if inner == 'op' else 'up'}samplers_0_conv"
    if inner in _IN_RESNET:
        return f"{start}_resnets_{place}_{_IN_RESNET[inner]}"
    return f"{start}_attentions_{place}_{inner}"
