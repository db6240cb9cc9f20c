"""Layers as people write them by hand, from the ONNX file to PyTorch's result."""

import io
import math

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import mlx_kiln as kiln
from tests.models.exports import randomise
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


class Formula(nn.Module):
    def __init__(self, formula, *layers):
        super().__init__()
        self.formula, self.layers = formula, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.formula(*self.layers, *inputs)


def checked_steps(module, *inputs, tolerance=1e-4, **options):
    """The plan's steps, once its result has been compared with PyTorch's."""
    randomise(module.eval())
    file = io.BytesIO()
    torch.onnx.export(module, inputs, file, dynamo=False, opset_version=17)
    graph = kiln.load(onnx.load_from_string(file.getvalue()))
    model = kiln.compile(graph, **options)
    assert_close(model(*(x.numpy() for x in inputs)), module(*inputs).detach().numpy(), tolerance)
    return model.plan().steps


def working(steps):
    return [step.op for step in steps if step.op not in ("transpose", "reshape")]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scores(q, k):
    return q @ k.transpose(-1, -2)


def merged_heads(q, k, v, hidden):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    masked = scores(q * 0.3, k).view(2, 4, 10, 10) + hidden * -3e38
    return masked.view(8, 10, 10).softmax(-1) @ v


def windows(q, k, v, hidden):
    biased = scores(q, k) + torch.arange(400.0).view(4, 10, 10).sin()
    masked = biased.view(1, 2, 4, 10, 10) + hidden * -100.0
    return masked.view(2, 4, 10, 10).softmax(-1) @ v


def filled(fill, scale=1.0):
    return lambda q, k, v, hidden: (scores(q, k).masked_fill(hidden, fill) * scale).softmax(-1) @ v


def filled_twice(fill):
    def attend(q, k, v, hidden):
        once = scores(q, k).masked_fill(hidden, fill)
        return once.masked_fill(torch.ones(10, 10).triu(1) > 0, fill * 2).softmax(-1) @ v

    return attend


ATTENTION = {
    "heads merged with the batch": merged_heads,
    "a bias, and a mask for each window": windows,
    "a mask beneath the scale": lambda q, k, v, m: ((scores(q, k) + m * 2.0) / 3).softmax(-1) @ v,
    "channels first": lambda q, k, v, m: scores(
        v.transpose(-1, -2), (scores(q, k) + m * -9.0).softmax(-1)
    ),
    "five axes": lambda q, k, v, m: (scores(q[None], k[None]) + m * -9.0).softmax(-1) @ v[None],
    "a fill of -1e4": filled(-1e4),
    "a fill of -1e9 beneath the scale": filled(-1e9, 0.3),
    "a fill of -inf": filled(-math.inf),
    "two swamping fills": filled_twice(-1e30),
    "a fill that is scaled back up": filled(-1e4, 1e-4),
    "two mild fills": filled_twice(-1e4),
}
NOT_ATTENTION = {"a fill of -5": filled(-5.0)}


def attention_inputs():
    hidden = torch.rand(2, 1, 10, 10) < 0.3
    hidden[0, 0, 3] = True
    return *torch.randn(3, 2, 4, 10, 8), hidden


@pytest.mark.parametrize("name", [*ATTENTION, *NOT_ATTENTION])
def test_attention_is_recognised_only_where_it_is_the_same(name):
    steps = checked_steps(Formula((ATTENTION | NOT_ATTENTION)[name]), *attention_inputs())
    assert any(step.op == "attention" for step in steps) == (name in ATTENTION)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_fully_masked_row_stays_finite_in_half_precision(precision):
    module = Formula(filled(torch.finfo(torch.float32).min))
    checked_steps(module, *attention_inputs(), precision=precision, tolerance=5e-2)


@pytest.mark.parametrize(
    ("shared", "repeat"),
    [
        (2, lambda x: x.repeat_interleave(2, 1)),
        (2, lambda x: x[:, :, None].expand(2, 2, 2, 10, 8).reshape(2, 4, 10, 8)),
        (1, lambda x: x),
    ],
)
def test_grouped_keys_are_not_repeated(shared, repeat):
    module = Formula(lambda q, k, v: scores(q, repeat(k)).softmax(-1) @ repeat(v))
    steps = checked_steps(module, torch.randn(2, 4, 10, 8), *torch.randn(2, 2, shared, 10, 8))
    assert working(steps) == ["attention"]


def doubled(x):
    return functional.interpolate(x, scale_factor=2)


@pytest.mark.parametrize(
    ("upsample", "groups"),
    [
        (doubled, 2),
        (doubled, 6),
        (lambda x: functional.interpolate(x, scale_factor=(1, 3)), 3),
        (lambda x: doubled(x).relu() * torch.arange(6.0).view(6, 1, 1), 1),
        (lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3), 1),
    ],
)
def test_a_convolution_reads_the_small_image(upsample, groups):
    module = Formula(lambda conv, x: conv(upsample(x)), nn.Conv2d(6, 6, 3, 1, 1, groups=groups))
    steps = checked_steps(module, torch.randn(2, 6, 5, 7))
    assert not any({"upsample", "broadcast"} & set(x.ops) for x in steps if x.op != "conv")


def test_elu_joins_the_norm_before_it():
    steps = checked_steps(nn.Sequential(nn.GroupNorm(2, 6), nn.ELU()), torch.randn(2, 6, 5, 7))
    assert working(steps) == ["group_norm"]


def test_channels_moved_by_negative_axes_stay_last():
    module = Formula(
        lambda conv, norm, x: conv(norm(conv(x).movedim(1, -1)).movedim(-1, 1)),
        nn.Conv2d(6, 6, 3),
        nn.LayerNorm(6),
    )
    steps = checked_steps(module, torch.randn(2, 6, 7, 9), kernels="generated")
    launched = [step.op for step in steps if step.launches]
    assert launched == ["transpose", "conv", "layer_norm", "conv"]  # the input is channels-first


def standardised(x, axes):
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.pow(2).mean(axes, keepdim=True) + 1e-5).sqrt()


@pytest.mark.parametrize(
    ("norm", "op"),
    [
        (lambda x: standardised(x, (1, 2, 3)), "layer_norm"),
        (lambda x: standardised(x, (2, 3)), "group_norm"),
        (lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt(), "rms_norm"),
        (lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 0.1) ** -0.5, "rms_norm"),
    ],
)
def test_a_norm_is_one_step(norm, op):
    assert working(checked_steps(Formula(norm), torch.randn(2, 3, 5, 8))) == [op]


def test_a_norm_widens_its_own_input():
    module = Formula(lambda norm, x: norm(x.float()), nn.GroupNorm(2, 6))
    assert working(checked_steps(module, torch.randn(2, 6, 5, 7).half())) == ["group_norm"]


def rotated_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def rotated_pairs(x, cos, sin):
    real, imaginary = x.unflatten(-1, (4, 2)).unbind(-1)
    return torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).flatten(-2)


def swapped_pairs(x, cos, sin):
    real, imaginary = x.unflatten(-1, (4, 2)).unbind(-1)
    return x * cos[..., :1] + torch.stack([-imaginary, real], -1).flatten(-2) * sin[..., :1]


@pytest.mark.parametrize("rotate", [rotated_halves, rotated_pairs, swapped_pairs])
def test_rotary_embedding_is_one_step(rotate):
    module = Formula(lambda x, *angles: rotate(x[..., :24].view(2, 5, 3, 8), *angles))
    steps = checked_steps(module, torch.randn(2, 5, 72), *torch.randn(2, 5, 1, 4))
    assert working(steps) == ["elementwise"]


@pytest.mark.parametrize(
    "causal",
    [
        lambda x: functional.pad(x, (0, 0, 0, 0, 2, 0)),
        lambda x: functional.pad(x, (0, 0, 0, 0, 1, 1)),
        lambda x: functional.pad(x, (0, 0, 0, 0, 2, 0), "replicate"),
        lambda x: torch.cat([x[:, :, :1]] * 2 + [x], 2),
        lambda x: torch.cat([x[:, :, :1].repeat(1, 1, 2, 1, 1), x], 2),
    ],
)
@pytest.mark.parametrize("frames", [1, 2])
def test_a_single_frame_takes_one_tap_in_time(causal, frames):
    module = Formula(lambda conv, x: conv(causal(x)), nn.Conv3d(4, 5, 3, padding=(0, 1, 1)))
    steps = checked_steps(module, torch.randn(2, 4, frames, 5, 6), kernels="stock")
    taps = 9 if frames == 1 else 27
    assert sum(step.flops for step in steps) == 2 * (2 * 5 * frames * 5 * 6) * 4 * taps


@pytest.mark.parametrize(("size", "stride", "gap"), [(1, 1, 1), (2, 3, 1), (3, 1, 4), (4, 2, 3)])
def test_a_window_larger_than_the_image(size, stride, gap):
    conv = nn.Conv2d(3, 4, 7, stride, 3 * gap, gap)
    checked_steps(conv, torch.randn(2, 3, size, size + 1))
