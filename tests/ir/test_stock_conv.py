"""MLX's convolution is kept off the routes that are wrong, inexact or crash on a GPU."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from monai.networks.nets import UNet

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from mlx_kiln.ir.buffers import byte_offset
from mlx_kiln.ir.ops import conv
from tests import metal_routes, support
from tests.models.test_spellings import checked_steps
from tests.support import ROUNDING, SAME, Sketch, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
WAYS = {"prepared": {}, "as written": {"disable": ["select_conv"]}}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture
def on_metal(monkeypatch):
    monkeypatch.setattr(mx, "conv_general", metal_routes.as_on_metal)
    monkeypatch.setattr(conv, "gpu_in_use", lambda: "metal")


def grouped(x, weight, groups, **attrs):
    pairs = zip(np.split(x, groups, -1), np.split(weight, groups), strict=True)
    return np.concatenate([support.conv(*pair, **attrs) for pair in pairs], -1)


@pytest.mark.parametrize("kernels", ["auto", "generated", "stock"])
def test_a_monai_unet_is_right_with_metals_routes(on_metal, untried, kernels):
    torch.manual_seed(0)
    unet = UNet(3, 1, 2, channels=(16, 16, 32), strides=(2, 2), num_res_units=1)
    steps = checked_steps(unet, torch.randn(1, 1, 8, 8, 12), kernels=kernels)
    assert not any(untried.values())
    assert kernels != "generated" or {x.kind for x in steps if x.op == "conv"} == {"generated"}


@ways
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize(("low", "high"), [((0, 2), (1, 0)), ((3, 0), (1, 4)), ((0, 0), (1, 1))])
def test_unequal_padding_and_its_gradient(on_metal, low, high, stride, way):
    g, attrs = Sketch(), {"low": low, "high": high, "strides": (stride, stride)}
    (x, x64), (w, w64) = g.input(2, 6, 7, 4), g.weight(5, 3, 2, 4)
    model = kiln.compile(g.graph(g.conv(x, w, **attrs)), kernels="stock", **way)
    assert_close(model(x64), support.conv(x64, w64, **attrs), 1e-5)
    # The sum is linear, so its gradient times any input is the sum for that input.
    gradient = mx.grad(lambda x: model(x).sum())(mx.array(g.arrays["x0"]))
    other = g.draw(x.shape)
    total = support.conv(other, w64, **attrs).sum()
    assert (np.array(gradient) * other).sum() == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("dtype", [DType.f16, DType.bf16])
@pytest.mark.parametrize("rank", [2, 3])
def test_half_operands_never_reach_mlxs_winograd(on_metal, dtype, rank):
    g, ones = Sketch(dtype), (1,) * (rank - 2)
    (x, x64), (w, w64) = g.input(1, *ones, 64, 64, 224), g.weight(32, *ones, 3, 3, 224)
    attrs = {side: (0,) * (rank - 2) + pads for side, pads in SAME.items()}
    (y,), _ = g.run(g.conv(x, w, **attrs), kernels="stock", disable=["select_conv"])
    assert_close(y, support.conv(x64, w64, **attrs), ROUNDING[dtype])


@ways
@pytest.mark.parametrize(
    ("sizes", "groups", "gap"),
    [
        ((19,), 1, 1),
        ((19,), 2, 2),
        ((15, 6), 1, 2),
        ((15, 6), 2, 1),
        ((4, 3, 5), 1, 1),
        ((5, 3, 4), 2, 2),
    ],
)
def test_float32_reaches_cudnn_in_small_parts_with_a_stride(monkeypatch, sizes, groups, gap, way):
    def without_fft(x, weight, strides, *others, **keywords):
        assert max(strides) > 1
        assert x.ndim < 5 or x.shape[1] == 1
        y = metal_routes.REAL(x, weight, strides, *others, **keywords)
        return y if x.nbytes + y.nbytes <= whole else y * np.nan  # harmless unless it is used

    monkeypatch.setattr(mx, "conv_general", without_fft)
    monkeypatch.setattr(conv, "gpu_in_use", lambda: "cuda")
    whole = 2 * np.prod(sizes) * 32 * groups
    monkeypatch.setattr(conv, "CUDNN_BYTES", whole)
    g, attrs = Sketch(), dict.fromkeys(("low", "high", "dilations"), (gap,) * len(sizes))
    (x, x64), (w, w64) = g.input(2, *sizes, 32 * groups), g.weight(6, *(3,) * len(sizes), 32)
    (y,), _ = g.run(g.conv(x, w, groups=groups, **attrs), kernels="stock", **way)
    assert_close(y, grouped(x64, w64, groups, **attrs), 1e-5)


@pytest.mark.parametrize("dtype", [DType.f16, DType.f32])
@pytest.mark.parametrize("sizes", [(9,), (7, 5), (6, 3, 5)])
def test_cudnn_is_given_no_slice_at_an_odd_address(monkeypatch, sizes, dtype):
    def aligned(x, weight, *others, **keywords):
        mx.eval(x, weight)
        assert not any(byte_offset(y) % 16 for y in (x, weight) if memoryview(y).c_contiguous)
        return metal_routes.REAL(x, weight, *others, **keywords)

    monkeypatch.setattr(mx, "conv_general", aligned)
    monkeypatch.setattr(conv, "gpu_in_use", lambda: "cuda")
    g, (rows, *rest) = Sketch(dtype), sizes
    (x, x64), (w, w64) = g.input(1, rows + 1, *rest, 3), g.weight(1, *(3,) * len(sizes), 3)
    (y,), _ = g.run(g.conv(g.slice(x, 1, 1, rows), w), kernels="stock")
    assert_close(y, support.conv(x64[:, 1:], w64), 8 * ROUNDING[dtype])


def test_an_empty_product_of_constants_is_folded_without_mlx(monkeypatch):
    monkeypatch.setattr(mx.array, "__matmul__", None)
    g = Sketch()
    factors = (g.constant(np.empty(shape), DType.f32) for shape in ((4, 0, 16), (4, 16, 0)))
    assert g.emit("matmul", *factors).constant.numpy().shape == (4, 0, 0)
