"""What stays in float32 when a model runs in half, against PyTorch in float32."""

import io

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import mlx_kiln as kiln
from tests.models.test_spellings import Formula, checked_steps
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)
LOWEST = torch.finfo(torch.float32).min


def warped(layer, x):
    """Samples a wide ripple at its right end, moved by a predicted flow."""
    ripple = torch.sin(torch.arange(4096.0)).expand(1, 1, 2, 4096)
    pixels = torch.stack([torch.arange(3000.0, 3006), torch.zeros(6)], -1)
    at = pixels + layer(x)[:, :2] / 4
    grid = (at * torch.tensor([2 / 4095, 0]) - 1).view(1, 1, 6, 2)
    return functional.grid_sample(ripple, grid, align_corners=True)


def one_pass_norm(layer, x):
    h = 300 * layer(x)
    mean = h.mean(-1, keepdim=True)
    return (h - mean) * torch.rsqrt((h * h).mean(-1, keepdim=True) - mean**2 + 1e-5)


def rotary(layer, x):
    angles = (4000 + x[:, :1]) @ (100.0 ** -torch.linspace(0, 1, 32))[None]
    return layer(x) * angles.cos() + torch.cat([angles.sin()[:, 16:], angles.sin()[:, :16]], -1)


def spelt_out_softmax(layer, x):
    powers = (layer(x) + 20).exp()
    return powers / powers.sum(-1, keepdim=True)


NEEDS = {
    "rotary table": (rotary, "an angle"),
    "flow": (warped, "a coordinate"),
    "variance": (one_pass_norm, "a statistic"),
    "length": (lambda f, x: (h := 9000 * f(x)) / h.norm(dim=0).mean(), "a statistic"),
    "local response": (
        lambda f, x: functional.local_response_norm(400 * f(x)[None], 3),
        "a statistic",
    ),
    "gram matrix": (lambda f, x: (h := 300 * f(x)) @ h.T / 1e6, "a statistic"),
    "exponentials": (spelt_out_softmax, "a statistic"),
    "mask": (
        lambda f, x: (f(x) + (1 - (f(x) > -9).float() * (x > -1)) * LOWEST).softmax(-1),
        "fit",
    ),
    "tiny epsilon": (
        lambda f, x: (f(x) * (x > 0)) / ((f(x) * (x > 0)).abs() + 1e-12) * (f(x).abs() > 0.1),
        "fit",
    ),
    "island": (lambda f, x: ((99 * f(x)).float() ** 4).sqrt().sqrt().to(x.dtype), "casts it"),
}


@pytest.mark.parametrize("precision", ["mixed", "float16"])
@pytest.mark.parametrize("name", NEEDS)
def test_what_needs_float32_keeps_it_and_the_plan_says_why(name, precision):
    torch.manual_seed(0)
    formula, reason = NEEDS[name]
    module = Formula(formula, nn.Linear(32, 32))
    steps = checked_steps(module, torch.randn(6, 32), tolerance=5e-3, precision=precision)
    layers = [step for step in steps if step.flops >= 2 * 6 * 32 * 32]
    assert not any("kept in float32" in x.reason for x in layers if x.ops == (x.op,))
    assert precision == "mixed" or any(reason in step.reason for step in steps)


def blur(x):
    taps = torch.tensor([1.0, 4, 6, 4, 1]).expand(8, 1, 1, 5) / 16
    return functional.conv2d(functional.conv2d(x, taps, groups=8), taps.transpose(2, 3), groups=8)


def similarity(x, y):
    a, b = blur(x), blur(y)
    return (blur(x * y) - a * b) / (blur(x * x) - a**2 + blur(y * y) - b**2)


def stacked_similarity(x, y):
    stack = functional.pad(torch.cat([x, y, x * x, y * y, x * y]), (2,) * 4, mode="reflect")
    a, b, xx, yy, xy = blur(stack).split(1)
    return (xy - a * b) / ((xx - a**2) + (yy - b**2))


MIXING = torch.arange(64.0).view(8, 8) / 64
LOCAL_STATISTICS = {
    "similarity": lambda h: similarity(h + 20, h.flip(1) + h + 20),
    "stacked similarity": lambda h: stacked_similarity(h + 20, h.flip(1) + h + 20),
    "local length": lambda h: blur((900 * h) ** 2).sqrt(),
    "divisive norm": lambda h: (
        (h := 900 * h) / functional.conv2d(h * h, MIXING[..., None, None]).sqrt()
    ),
    "product of squares": lambda h: (h := 900 * h[..., :8]) * ((h * h) @ MIXING).rsqrt(),
}


@pytest.mark.parametrize("precision", ["mixed", "float16"])
@pytest.mark.parametrize("name", LOCAL_STATISTICS)
def test_a_product_with_no_negative_weight_counts_as_a_mean(name, precision):
    torch.manual_seed(0)
    module = Formula(lambda f, x: LOCAL_STATISTICS[name](f(x)), nn.Conv2d(8, 8, 3))
    checked_steps(module, 2 * torch.randn(1, 8, 12, 12), tolerance=2e-2, precision=precision)


def test_a_periodic_activation_leaves_the_residual_stream_in_half():
    def snake(first, second, third, x):
        h = first(x)
        h = h + second(h + torch.sin(3 * h) ** 2)
        return third(h + torch.sin(3 * h) ** 2)

    module = Formula(snake, *(nn.Conv1d(32, 32, 3, padding=1) for _ in range(3)))
    steps = checked_steps(module, torch.randn(1, 32, 40), tolerance=1e-2, precision="float16")
    inner = [step for step in steps if step.op == "conv"][:-1]
    assert {result[:3] for step in inner for result in step.results} == {"f16"}


def exported(module, x):
    file = io.BytesIO()
    torch.onnx.export(module.eval(), (x,), file, dynamo=False, input_names=["x"])
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("weight", [1e6, 2000.0, 1e-9])
def test_a_weight_is_never_stored_in_a_type_that_it_does_not_fit(weight):
    torch.manual_seed(0)
    module = Formula(lambda conv, x: 50 * conv(x), nn.Conv2d(32, 4, 1, bias=False))
    nn.init.normal_(module.layers[0].weight, std=weight)
    x = torch.randn(1, 32, 3, 3) * min(1, 1 / weight) * 100
    model = kiln.compile(exported(module, x), precision="mixed")
    assert_close(model(x), module(x).detach().numpy(), 1e-3 if weight < 1e6 else 1e-2)


class Decoder(nn.Module):
    """`middle` makes values that float16 cannot hold, and `after` reads them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.after, self.last = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
        self.middle = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1))
        self.norm = nn.GroupNorm(2, 8)
        self.requires_grad_(False).middle[0].weight.fill_(500)
        self.middle[2].weight.mul_(4000)

    def forward(self, x):
        return self.last(functional.silu(self.norm(self.after(self.middle(self.before(x))))))


@pytest.fixture
def decoder():
    module, x = Decoder(), torch.randn(1, 8, 6, 6)
    return module, x, module(x).numpy()


def wide_layers(model):
    steps = (step for step in model.plan().steps if "kept in float32" in step.reason)
    return {name.split("/")[1] for step in steps for name in step.nodes if name.endswith("Conv")}


@pytest.mark.parametrize(
    ("precision", "is_half_file", "layers"),
    [
        ("float16", False, {"middle", "after"}),
        ("source", True, {"middle", "after"}),
        ("mixed", False, {"after"}),
    ],
)
def test_calibration_keeps_only_what_overflows(decoder, tmp_path, precision, is_half_file, layers):
    module, x, expected = decoder
    source = exported(module.half(), x.half()) if is_half_file else exported(module, x)
    model = kiln.compile(source, precision=precision)
    assert not np.isfinite(model(x)).all()
    calibration = model.calibrate({"x": x})
    calibration.model.save(tmp_path / "calibrated.kiln")
    loaded = kiln.compile(tmp_path / "calibrated.kiln")
    assert_close(loaded(x), expected, 5e-3)
    assert wide_layers(loaded) == layers
    assert "'/after/Conv' " in str(calibration)


def test_calibration_finds_a_loss_of_digits_and_leaves_a_sound_model_alone():
    torch.manual_seed(0)
    layer, x = nn.Linear(32, 32), torch.randn(4, 32)
    sound = kiln.compile(exported(layer, x), precision="float16")
    assert not sound.calibrate({"x": x}).reasons
    module = Formula(lambda f, x: torch.tanh((f(x) + 3000).relu() - 3000), layer)
    model = kiln.compile(exported(module, x), precision="float16").calibrate({"x": x}).model
    assert_close(model(x), module(x).detach().numpy(), 5e-3)


@pytest.mark.parametrize("middle", ["middle", "/middle/", "middle.2", "/middle/middle.2/Conv"])
def test_nodes_and_modules_are_kept_by_name(decoder, middle):
    module, x, expected = decoder
    names = [middle, "after", "norm"]
    model = kiln.compile(exported(module, x), precision="float16", keep_float32=names)
    assert_close(model(x), expected, 5e-3)
    assert wide_layers(model) == {"middle", "after"}


@pytest.mark.parametrize("name", ["midle", "mid", "", "/"])
def test_a_name_that_matches_nothing_is_refused(decoder, name):
    with pytest.raises(kiln.InputError, match="no node or module"):
        kiln.compile(exported(*decoder[:2]), keep_float32=name)


@pytest.mark.parametrize(
    "formula",
    [
        lambda h: ((400 * h[:, :16]) ** 2 + (400 * h[:, 16:]) ** 2).sqrt(),
        lambda h: (1 + (9 * h).exp()).log(),
        lambda h: sum((400 * part) ** 2 for part in h.chunk(4, 1)).sqrt(),
        lambda h: functional.cosine_similarity(400 * h, 400 * (h + h.flip(0))),
        lambda h: (MIXING[1:, :6] @ (400 * h) ** 2).log(),
    ],
    ids=["magnitude", "softplus", "four squares", "cosine", "filter bank"],
)
def test_a_sum_of_terms_is_wide_without_fusion_too(formula):
    torch.manual_seed(0)
    module = Formula(lambda layer, x: formula(layer(x)), nn.Linear(32, 32))
    checked_steps(module, torch.randn(6, 32), tolerance=5e-3, precision="float16", kernels="stock")


@pytest.mark.parametrize(
    "formula",
    [
        lambda f, x: (9e4 * f(x)).argmax(-1).float(),
        lambda f, x: ((h := 9e4 * f(x)) > h.roll(1, 0)).float(),
        lambda f, x: (1 - (9 * f(x)).sigmoid().clamp(1e-4, 1 - 1e-4)).log(),
    ],
    ids=["argmax", "comparison", "clamped logarithm"],
)
def test_calibration_covers_the_reader_too(formula):
    torch.manual_seed(0)
    module, x = Formula(formula, nn.Linear(32, 32)), 3 * torch.randn(4, 32)
    model = kiln.compile(exported(module, x), precision="float16", kernels="stock")
    assert_close(model.calibrate({"x": x}).model(x), module(x).detach().numpy(), 1e-2)


def test_a_huge_fill_stays_finite():
    module = Formula(lambda f, x: functional.pad(f(x), (1, 1), value=-1e9), nn.Linear(32, 32))
    checked_steps(module, torch.randn(4, 32), precision="float16")


@pytest.mark.parametrize(
    "formula",
    [
        lambda f, g, x: (h := f(x).nan_to_num()) + g(h + f(h)),
        lambda f, g, x: g(f(x.float() / 255)).half(),
        lambda f, g, x: g(f(x)).round(),
        lambda f, g, x: g(f(x).relu() ** 2),
        lambda f, g, x: f(x) * g(x),
    ],
    ids=["nan_to_num", "casts at both ends", "rounded result", "squared ReLU", "gate"],
)
def test_ordinary_layers_stay_in_half(formula):
    module = Formula(formula, *(nn.Conv2d(8, 8, 3, padding=1, groups=8) for _ in range(2)))
    model = kiln.compile(
        exported(module, torch.randn(1, 8, 6, 6)), precision="float16", kernels="stock"
    )
    assert {x.results[0][:3] for x in model.plan().steps if x.op == "conv"} == {"f16"}
