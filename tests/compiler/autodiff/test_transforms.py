"""MLX's function transforms on compiled models and on `kiln.resize`."""

import io
import warnings

import mlx.core as mx
import numpy as np
import onnx
import pytest
import torch
from diffusers.models.autoencoders.vae import Decoder
from torch.nn.functional import interpolate

import mlx_kiln as kiln
from mlx_kiln.runtime import targets
from tests.support import assert_close

TARGET = targets.available()[0]
BICUBIC = {"mode": "bicubic", "antialias": True}
SHAPE = (1, 2, 6, 8)


@pytest.fixture(autouse=True)
def full_float32():
    """Under `mx.compile` it is the caller who evaluates, with MLX's own choice of precision."""
    with targets.running_on(TARGET):
        yield


def parsed(signature, body):
    return onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 19]> g {signature} {{ {body} }}'
    )


def resize_then_tanh(attributes='mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5'):
    return parsed(
        "(float[1,2,6,8] x) => (float[1,2,9,4] y) <int64[4] sizes = {1, 2, 9, 4}>",
        f'r = Resize<{attributes}>(x, "", "", sizes)  y = Tanh(r)',
    )


def by_torch(x):
    return interpolate(x, (9, 4), **BICUBIC).tanh()


def noise(shape=SHAPE, seed=0):
    """The same values for MLX, and in float64 for PyTorch."""
    values = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    return mx.array(values), torch.tensor(values, dtype=torch.float64, requires_grad=True)


def torch_gradient(y, x, cotangent=None):
    return torch.autograd.grad(y, x, cotangent)[0].numpy()


@pytest.fixture(scope="module", params=["model", "resize"])
def function(request):
    if request.param == "model":
        return kiln.compile(resize_then_tanh())
    return lambda x: mx.tanh(kiln.resize(x, (9, 4), **BICUBIC))


def test_vjp(function):
    (x, x64), (g, g64) = noise(), noise((1, 2, 9, 4), 1)
    (y,), (gradient,) = mx.vjp(function, [x], [g])
    assert_close(y, by_torch(x64).detach(), 1e-5)
    assert_close(gradient, torch_gradient(by_torch(x64), x64, g64), 1e-5)


def test_one_value_may_be_several_inputs_and_outputs():
    ends = "(float[1,2,6,8] a, float[1,2,6,8] b) => (float[1,2,6,8] y, z, float[1,2,6,8] w)"
    model = kiln.compile(parsed(ends, "y = Mul(a, b)  z = Identity(y)  w = Identity(a)"))
    (x, x64), cotangents = noise(), [noise(seed=seed) for seed in (1, 2, 3)]
    _, (gradient,) = mx.vjp(lambda x: list(model(x, x)), [x], [g for g, _ in cotangents])
    expected = torch_gradient([x64 * x64, x64 * x64, x64 + 0], x64, [g for _, g in cotangents])
    assert_close(gradient, expected, 1e-5)


def test_second_order(function):
    x, x64 = noise()
    gradient = mx.grad(lambda x: function(x).square().sum())
    (first,) = torch.autograd.grad(by_torch(x64).square().sum(), x64, create_graph=True)
    expected = torch_gradient(first.square().sum(), x64)
    assert_close(mx.grad(lambda x: gradient(x).square().sum())(x), expected, 1e-5)


def test_jvp(function):
    (x, x64), (t, t64) = noise(), noise(seed=1)
    expected = torch.autograd.functional.jvp(by_torch, x64, t64)[1]
    assert_close(mx.jvp(function, [x], [t])[1][0], expected, 1e-5)
    expected = torch.autograd.functional.hvp(lambda x: by_torch(x).sum(), x64, t64)[1]
    assert_close(mx.jvp(mx.grad(lambda x: function(x).sum()), [x], [t])[1][0], expected, 1e-5)


def test_the_callers_compile(function):
    compiled = mx.compile(mx.value_and_grad(lambda x: function(x).square().sum()))
    if TARGET == "host":
        for traced in (compiled, mx.compile(lambda x: function(x))):
            with pytest.raises(kiln.KilnError, match=r"mx\.compile"):
                traced(noise()[0])
        return
    for seed in range(2):
        x, x64 = noise(seed=seed)
        loss, (value, gradient) = by_torch(x64).square().sum(), compiled(x)
        assert_close(value, loss.detach(), 1e-5)
        assert_close(gradient, torch_gradient(loss, x64), 1e-5)


@pytest.mark.parametrize(("variant", "limit", "kernels"), [("fused", 999, 1), ("separable", 0, 2)])
def test_dumps_show_the_backward_kernels(tmp_path, variant, limit, kernels):
    thresholds = {"resize.fused_elements": limit}
    model = kiln.compile(resize_then_tanh(), thresholds=thresholds, dump_dir=tmp_path)
    x, x64 = noise()
    gradient = mx.grad(lambda x: model(x).sum())(x)
    assert_close(gradient, torch_gradient(by_torch(x64).sum(), x64), 1e-5)
    (chosen,) = tmp_path.glob("backward_1_*_select_variants.kir")
    assert f"using {variant}" in chosen.read_text()
    assert len(list(tmp_path.glob("backward_1_kiln_resample_*.metal"))) == kernels


def test_nearest_has_a_generated_backward_kernel_too(tmp_path):
    attributes = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
    model = kiln.compile(resize_then_tanh(attributes), dump_dir=tmp_path)
    x, x64 = noise()
    expected = torch_gradient(interpolate(x64, (9, 4)).tanh().sum(), x64)
    assert_close(mx.grad(lambda x: model(x).sum())(x), expected, 1e-5)
    assert list(tmp_path.glob("backward_*.metal"))


def test_whole_numbers_among_the_inputs_and_outputs():
    source = parsed(
        "(float[4] x, int64[3] picks, float[2] idle) => (int64[1] best, float[3] y, float[4] same)",
        "best = ArgMax(x)  top = Gather(x, best)  p = Gather(x, picks)  y = Mul(p, top)"
        "  same = Identity(x)",
    )
    model = kiln.compile(source, kernels="stock")

    def loss(x, idle):
        _, y, same = model(x, np.array([0, 0, 1]), idle)
        return y.sum() + 100 * same.sum()

    gradients = mx.grad(loss, (0, 1))(mx.array([1.0, 2.0, 7.0, 3.0]), mx.ones(2))
    assert [gradient.tolist() for gradient in gradients] == [[114, 107, 104, 100], [0, 0]]


def test_a_model_of_several_stages():
    source = parsed(
        "(float[1,2,6,8] x, float[4] scales) => (float[?,?,?,?] y)",
        'y = Resize<mode="linear">(x, "", scales)',
    )
    model, scales = kiln.compile(source), mx.array([1, 1, 1.5, 0.5])
    x, x64 = noise()
    loss = interpolate(x64, (9, 4), mode="bilinear").square().sum()
    gradient = mx.grad(lambda x: model(x, scales).square().sum())(x)
    assert_close(gradient, torch_gradient(loss, x64), 1e-5)
    with pytest.raises(kiln.UnsupportedError, match="no gradient through"):
        mx.grad(lambda scales: model(x, scales).sum())(scales)
    with pytest.raises(kiln.KilnError, match=r"mx\.compile"):
        mx.compile(lambda x, scales: model(x, scales))(x, scales)


def test_a_shape_that_depends_on_the_differentiated_input():
    model = kiln.compile(parsed("(float[3] x) => (float[?] y)", "y = Unique(x)"))
    gradient = mx.grad(lambda x: model(x).square().sum())(mx.array([3.0, 1.0, 3.0]))
    assert gradient.tolist() == [6, 2, 0]


def test_a_vae_decoder_followed_by_an_antialiased_resize():
    torch.manual_seed(0)
    blocks = {"up_block_types": ("UpDecoderBlock2D",) * 2, "block_out_channels": (16, 16)}
    decoder = Decoder(4, 3, layers_per_block=1, norm_num_groups=4, **blocks).eval()
    (z, z64), (picture, picture64) = noise((1, 4, 8, 8)), noise((1, 3, 7, 7), 1)
    with io.BytesIO() as file, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(decoder, (z64.detach().float(),), file, dynamo=False)
        model = kiln.compile(onnx.load_from_string(file.getvalue()))
    gradient = mx.grad(lambda z: (kiln.resize(model(z), 7, **BICUBIC) - picture).square().mean())
    loss = (interpolate(decoder.double()(z64), 7, **BICUBIC) - picture64).square().mean()
    assert_close(gradient(z), torch_gradient(loss, z64), 1e-3)
