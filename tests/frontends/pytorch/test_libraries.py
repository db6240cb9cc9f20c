"""Libraries' own code, with one line changed and no wrapper, against the same code in eager."""

import pytest
import torch

import mlx_kiln as kiln
from tests.frontends.pytorch.modules import noise
from tests.support import assert_close

ROUTES = {
    "kiln.compile": kiln.compile,
    "torch.compile": lambda module: torch.compile(module, backend="kiln"),
}
slow_routes = pytest.mark.parametrize(
    "route", [pytest.param(x, id=name, marks=pytest.mark.slow) for name, x in ROUTES.items()]
)


def test_monais_sliding_window_over_a_dynunet(counts):
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import DynUNet

    network = DynUNet(3, 1, 2, [3] * 3, [1, 2, 2], [2, 2], filters=[4, 4, 8]).eval()
    volume, model = noise(1, 1, 8, 12, 8), kiln.compile(network, kernels="stock")
    got, expected = (sliding_window_inference(volume, (8, 8, 8), 1, x) for x in (model, network))
    assert_close(got.detach(), expected.detach(), 1e-4)
    assert model.left_to_pytorch == {} and counts == {"plans": 1, "runs": 2}


@slow_routes
@torch.no_grad()
def test_monais_own_tensors_keep_their_metadata(route, counts):
    from monai.data import MetaTensor
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import SegResNet

    network = SegResNet(init_filters=8, blocks_down=(1, 1), blocks_up=(1,)).eval()
    volume = MetaTensor(noise(1, 1, 8, 12, 8), affine=2 * torch.eye(4))
    got, expected = (
        sliding_window_inference(volume, (8, 8, 8), 2, x) for x in (route(network), network)
    )
    assert_close(got, expected, 1e-4)
    assert torch.equal(got.affine, expected.affine) and counts["runs"]


@slow_routes
def test_a_diffusers_pipeline(route, counts):
    import diffusers

    blocks = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 2}
    unet = diffusers.UNet2DConditionModel(
        **blocks,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    vae = diffusers.AutoencoderKL(
        **blocks,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    pipe = diffusers.StableDiffusionPipeline(
        vae.eval(), None, None, unet.eval(), scheduler, None, None, None, False
    )

    def picture():
        prompts = {
            "prompt_embeds": noise(1, 5, 8),
            "negative_prompt_embeds": noise(1, 5, 8, seed=1),
        }
        settings = {"height": 16, "width": 16, "num_inference_steps": 3, "output_type": "pt"}
        return pipe(**prompts, **settings, generator=torch.Generator().manual_seed(0)).images

    expected = picture()
    pipe.unet, pipe.vae.decode = route(pipe.unet), route(pipe.vae.decode)
    assert_close(picture(), expected, 1e-3)
    assert 2 <= counts["plans"] == counts["runs"] - 2  # three steps share the UNet's


@pytest.mark.slow
def test_a_pipeline_with_a_compiled_part_is_saved_as_ever(tmp_path):
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(block_out_channels=(8,), norm_num_groups=2, **blocks)
    diffusers.DDPMPipeline(kiln.compile(unet), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    loaded = diffusers.DDPMPipeline.from_pretrained(tmp_path).unet
    torch.testing.assert_close(loaded.state_dict(), unet.state_dict())


def wan():
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(
        base_dim=4, z_dim=4, num_res_blocks=1, latents_mean=[0] * 4, latents_std=[1] * 4
    )


def hunyuan_video():
    from diffusers import AutoencoderKLHunyuanVideo

    return AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2
    )


@slow_routes
@pytest.mark.parametrize(("make", "most_plans"), [(wan, 4), (hunyuan_video, 3)])
@torch.no_grad()
def test_a_video_decoder_with_its_cache_or_its_tiles(make, most_plans, route, counts):
    vae, latent = make().eval(), noise(1, 4, 21, 2, 2)
    expected = vae.decode(latent).sample
    vae.decoder = route(vae.decoder)
    assert_close(vae.decode(latent).sample, expected, 1e-3)
    assert expected.shape[2] == 81 and 0 < counts["plans"] <= most_plans


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@torch.no_grad()
def test_a_cache_that_may_be_text_breaks_no_graph(route, counts):
    class Chunk(torch.nn.Module):
        def forward(self, x, cache):
            x = x.tanh()
            x = x if cache == "Rep" else x + cache * (cache == 1) + (cache == x)
            return x.sin() if cache != "Rep" else x.cos()

    x, compiled = noise(2, 3), route(Chunk())
    for runs, cache in enumerate((torch.eye(2, 3), "Rep"), 1):
        assert_close(compiled(x, cache), Chunk()(x, cache), 1e-5)
        assert counts["runs"] == runs


@torch.no_grad()
def test_an_rms_norm_that_is_spelt_out_in_half_is_one_op():
    class Norm(torch.nn.Module):
        def forward(self, x):
            return x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + 0.1)

    x, compiled = noise(2, 8, 3, 5).half(), kiln.compile(Norm())
    assert_close(compiled(x).float(), Norm()(x.float()), 1e-3)
    assert any("rms_norm" in step.ops for step in compiled.plan(x).steps)


@torch.no_grad()
def test_a_mask_that_is_filled_row_by_row_is_left_to_pytorch(counts):
    def causal_mask(rows):
        mask = torch.full((rows, rows), -torch.inf)
        for row in range(rows):
            mask[row, : row // 10 * 10 + 10] = 0
        return mask

    class Attention(torch.nn.Module):
        def forward(self, x):
            x = x.tanh()
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, causal_mask(1000))

    x, compiled = noise(1, 1, 1000, 4), kiln.compile(Attention())
    assert_close(compiled(x), Attention()(x), 1e-5)
    assert counts["runs"] == 2 and "attention" in {step.op for step in compiled.plan().steps}
