"""Adapters as they are published, against what PEFT and diffusers make of them."""

import copy
import json

import diffusers
import pytest
import torch
from diffusers.loaders import FluxLoraLoaderMixin, StableDiffusionXLLoraLoaderMixin
from diffusers.models.attention_processor import Attention, FusedAttnProcessor2_0
from torch import nn

import mlx_kiln as kiln
from mlx_kiln.weights.adapter_files import read_adapter
from mlx_kiln.weights.matching import matched
from tests.support import assert_close
from tests.weights.networks import adapter, exported, merged, seeded
from tests.weights.test_adapters import with_peft

pytestmark = pytest.mark.filterwarnings("ignore:.*(PiSSA|OLoRA|config file|lora_bias):UserWarning")
X = torch.randn(1, 3, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def layers():
    module = seeded(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)))
    return module, kiln.compile(exported(module, X), kernels="stock")


@pytest.mark.parametrize(
    "config",
    [
        {"init_lora_weights": "gaussian", "lora_dropout": 0.1},
        {"init_lora_weights": "orthogonal"},
        {"init_lora_weights": False, "rank_pattern": {"1": 4}, "alpha_pattern": {"1": 0.5}},
    ],
    ids=str,
)
def test_settings_that_leave_a_plain_lora(layers, config, tmp_path):
    module, model = layers
    adapted = with_peft(module, tmp_path, ["0", "1"], **config)
    model.apply_lora(tmp_path)
    assert_close(model(X), adapted(X), 1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("init_lora_weights", x) for x in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")),
        ("alora_invocation_tokens", [7, 9]),
        ("use_dora", True),
        ("lora_bias", True),
        ("bias", "all"),
        ("modules_to_save", ["1"]),
        ("layer_replication", [[0, 1], [0, 1]]),
        ("peft_type", "ADALORA"),
        ("a_setting_of_a_later_release", {"rank": 1}),
    ],
    ids=str,
)
def test_any_other_setting_is_refused_by_name(layers, name, value, tmp_path):
    module, model = layers
    with_peft(module, tmp_path, ["0"])
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {name: value}))
    with pytest.raises(kiln.UnsupportedError, match=f"adapter_config.json sets {name} to"):
        model.apply_lora(tmp_path)
    assert not model.loras


def test_pissa_applies_once_peft_has_converted_it(layers, tmp_path):
    import peft

    module, model = layers
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights="pissa")
    tuned = peft.get_peft_model(copy.deepcopy(module), config).requires_grad_(False)
    tuned.peft_config["default"].init_lora_weights = True
    tuned.save_pretrained(tmp_path / "start")
    tuned.peft_config["default"].init_lora_weights = "pissa"
    tuned.base_model.model[0].lora_B["default"].weight += 0.3
    start = str(tmp_path / "start")
    tuned.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=start)
    model.apply_lora(tmp_path / "plain")
    assert_close(model(X), tuned(X), 1e-5)


@pytest.mark.parametrize(
    "text",
    ["{", "[]", '{"lora_alpha": "high"}', '{"use_rslora": "false"}', '{"alpha_pattern": {"(": 1}}'],
)
def test_a_wrong_config_is_named(layers, text, tmp_path):
    module, model = layers
    with_peft(module, tmp_path, ["0"])
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(kiln.ModelError, match=r"adapter_config\.json is not valid"):
        model.apply_lora(tmp_path)


@pytest.mark.parametrize("key", ["lora_unet_1.diff_b", "lora_unet_1.hada_w1_a", "unet.1.weight"])
def test_another_kind_of_change_to_a_layer_is_refused(layers, key):
    with pytest.raises(kiln.UnsupportedError, match=f"{key}' is no part of a plain LoRA"):
        layers[1].apply_lora(adapter({"0": (8, 8)})[0] | {key: torch.ones(4)})


def test_a_layer_whose_weight_is_computed_is_refused():
    module = nn.Sequential(nn.Linear(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 4)))
    with pytest.raises(kiln.UnsupportedError, match="'1'"):
        kiln.compile(exported(module.eval(), X)).apply_lora(adapter({"0": (8, 8), "1": (4, 8)})[0])


def test_a_layer_of_a_module_that_is_entered_by_a_method():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.vae = nn.ModuleDict({"decoder": nn.Sequential(nn.Conv1d(3, 2, 1))})

        def forward(self, x):
            return self.vae["decoder"](x)

    module, (tensors, changes) = seeded(Outer()), adapter({"decoder.0": (2, 3, 1)})
    model = kiln.compile(exported(module, X), kernels="stock")
    assert model.apply_lora(tensors).layers == ("vae.decoder.0",)
    expected = merged(module, (1, {"vae.decoder.0": changes["decoder.0"]}))(X.double())
    assert_close(model(X), expected, 1e-5)


@pytest.mark.parametrize("names", [["to_v"], ["to_q", "to_k", "to_out.0"]], ids=str)
@pytest.mark.parametrize("is_cross", [False, True])
def test_projections_that_diffusers_has_fused(names, is_cross):
    layer = seeded(Attention(8, 8 if is_cross else None, heads=2, dim_head=4))
    tensors, changes = adapter(dict.fromkeys(names, (8, 8)))
    inputs = (X, X.flip(1)) if is_cross else (X,)
    expected = merged(layer, (1, changes))(*(x.double() for x in inputs))
    layer.fuse_projections()
    layer.set_processor(FusedAttnProcessor2_0())
    model = kiln.compile(exported(layer, *inputs), kernels="stock")
    model.apply_lora(tensors, strict=True)
    assert_close(model(*inputs), expected, 1e-5)


@pytest.mark.parametrize("form", ["an attribute", "a buffer", "a layer"])
def test_a_module_that_keeps_its_own_joined_copy_is_refused(form):
    module = seeded(nn.ModuleDict({name: nn.Linear(8, 8) for name in "qv"}))
    joined = torch.cat([module.q.weight, module.v.weight])
    if form == "an attribute":
        module.joined = joined.T.half()
    elif form == "a buffer":
        module.register_buffer("joined", joined)
    else:
        module["joined"] = nn.Linear(8, 16).eval()
        module.joined.weight.data = joined
    with pytest.raises(kiln.UnsupportedError, match="'v', since 'joined"):
        kiln.compile(module).apply_lora(adapter({"v": (8, 8)})[0])


def changes_of(tensors, module):
    paths = [name for name, x in module.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)]
    layers, unmatched = matched(read_adapter(tensors), paths)
    assert not unmatched
    return {path: x.scale * x.up @ x.down.reshape(len(x.down), -1) for path, x in layers.items()}


def assert_same_changes(ours, theirs):
    assert ours.keys() == theirs.keys()
    for path, change in ours.items():
        assert_close(change, theirs[path], 1e-5)


WIDE = 3072
"""diffusers' converter knows no other width."""
FLUX = {
    **{
        f"double_blocks_0_{stream}_{name}": shape
        for stream in ("img", "txt")
        for name, shape in {
            "attn_qkv": (24, 8),
            "attn_proj": (8, 8),
            "mlp_0": (32, 8),
            "mlp_2": (8, 32),
            "mod_lin": (48, 8),
        }.items()
    },
    "single_blocks_1_linear2": (8, 40),
    "single_blocks_1_modulation_lin": (24, 8),
    **{
        f"{name}_in_{end}_layer": (8, 8)
        for name in ("time", "vector", "guidance")
        for end in ("in", "out")
    },
    **dict.fromkeys(("img_in", "txt_in", "final_layer_linear"), (8, 8)),
    "final_layer_adaLN_modulation_1": (16, 8),
}


@pytest.mark.parametrize("wrapped", [False, True])
def test_kohyas_keys_for_flux(wrapped):
    with torch.device("meta"):
        flux = diffusers.FluxTransformer2DModel(
            num_layers=1, num_single_layers=2, guidance_embeds=True
        )
    module = nn.ModuleDict({"transformer": flux}) if wrapped else flux
    tensors, _ = adapter(FLUX, alpha=2.0)
    converted = FluxLoraLoaderMixin.lora_state_dict(dict(tensors))
    assert_same_changes(changes_of(tensors, module), changes_of(converted, module))


def test_one_layer_of_fluxs_single_blocks_is_four():
    with torch.device("meta"):
        flux = diffusers.FluxTransformer2DModel(num_layers=0, num_single_layers=1)
    tensors = {
        "diffusion_model.single_blocks.0.linear1.lora_down.weight": torch.randn(1, WIDE),
        "diffusion_model.single_blocks.0.linear1.lora_up.weight": torch.randn(7 * WIDE, 1),
    }
    paths = dict(flux.named_modules())
    ours, theirs = (
        matched(read_adapter(x), paths)[0]
        for x in (tensors, FluxLoraLoaderMixin.lora_state_dict(dict(tensors)))
    )
    assert len(ours) == 4
    assert_same_changes(*({k: x.scale * x.up for k, x in each.items()} for each in (ours, theirs)))


ORIGINAL_LAYOUT = {
    "input_blocks.0.0": "conv_in",
    "input_blocks.2.0.in_layers.2": "down_blocks.0.resnets.1.conv1",
    "input_blocks.3.0.op": "down_blocks.0.downsamplers.0.conv",
    "input_blocks.4.0.skip_connection": "down_blocks.1.resnets.0.conv_shortcut",
    "input_blocks.5.1.proj_in": "down_blocks.1.attentions.1.proj_in",
    "middle_block.0.emb_layers.1": "mid_block.resnets.0.time_emb_proj",
    "middle_block.1.transformer_blocks.0.attn2.to_out.0": (
        "mid_block.attentions.0.transformer_blocks.0.attn2.to_out.0"
    ),
    "middle_block.2.out_layers.3": "mid_block.resnets.1.conv2",
    "output_blocks.2.1.transformer_blocks.0.ff.net.2": (
        "up_blocks.0.attentions.2.transformer_blocks.0.ff.net.2"
    ),
    "output_blocks.2.2.conv": "up_blocks.0.upsamplers.0.conv",
    "output_blocks.3.0.in_layers.2": "up_blocks.1.resnets.0.conv1",
    "time_embed.2": "time_embedding.linear_2",
    "out.2": "conv_out",
}


@pytest.fixture
def unet():
    with torch.device("meta"):
        return diffusers.UNet2DConditionModel(
            block_out_channels=(32, 64),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        )


def test_kohyas_keys_for_the_original_stable_diffusion(unet):
    tensors, changes = adapter(dict.fromkeys(ORIGINAL_LAYOUT, (4, 4)), alpha=2.0)
    expected = {ORIGINAL_LAYOUT[name]: change for name, change in changes.items()}
    assert_same_changes(changes_of(tensors, unet), expected)
    converted, _ = StableDiffusionXLLoraLoaderMixin.lora_state_dict(
        dict(tensors), unet_config=unet.config
    )
    assert_same_changes(changes_of(converted, unet), expected)
