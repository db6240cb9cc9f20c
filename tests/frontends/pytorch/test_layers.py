"""Layers and expressions, with generated kernels where there are any, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import mlx_kiln as kiln
from tests.frontends.pytorch.modules import Applying, noise, stock
from tests.support import assert_close

INDEX, NAN = torch.tensor([0, 1, 0]), torch.nan
HIDDEN = torch.tensor([[1, 1, 1], [1, 0, 1], [1, 0, 0]]).bool()


def written(x):
    y = x.clone()
    y[1:, ::2] = 0
    y[INDEX[:2], :1] += x[:2, 1:2]
    y[x > 1] = -1
    return y


EXPRESSIONS = {
    "scatter's mean": (lambda x: x[:2].scatter_reduce(0, INDEX, x, "mean"), noise(3)),
    "antialias by a factor": (
        lambda x: functional.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
        noise(1, 1, 7, 9),
    ),
    "antialias at the corners": (
        lambda x: functional.interpolate(
            x, (4, 5), mode="bilinear", antialias=True, align_corners=True
        ),
        noise(1, 1, 9, 11),
    ),
    "logaddexp": (lambda x: torch.logaddexp(x, x - 1), torch.tensor([100.0, -200.0, 1.0])),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), torch.tensor([-60.0, -59.0, 60.0])),
    "logsigmoid": (functional.logsigmoid, torch.tensor([-200.0, -20.0, 20.0])),
    "log1p and expm1": (lambda x: x.log1p() * x.expm1(), torch.tensor([1e-8, 1e-6, 1e-4])),
    "erfc": (torch.erfc, torch.linspace(-3, 8, 23)),
    "log2 of powers": (lambda x: x.log2().floor(), 2.0 ** torch.arange(-20, 20)),
    "floor division of int64": (lambda x: x // -3, torch.tensor([123456789, 2**53 + 5, -7])),
    "floor division of floats": (lambda x: x // 0.1, torch.tensor([1.0, 2.0, 6.0, -1.0])),
    "numbers beyond float16": (
        lambda x: x / 1e5 + x * 1e-8 * 1e3,
        torch.tensor([1000.0, 30000.0]).half(),
    ),
    "a wider tensor with no axes": (lambda x: x[1:].half() / x[0], torch.tensor([1e5, 30000.0])),
    "integers against a float": (lambda x: (x > 1.5) * 2.5 + x / 2, torch.arange(4)),
    "unread NaN": (lambda x: torch.baddbmm(x * NAN, x, x, beta=0), noise(1, 2, 2)),
    "NaN among extremes": (
        lambda x: (*x.max(0), x.argmin(), *x.sort(descending=True), x.sign()),
        torch.tensor([1, NAN, torch.inf, 1, NAN]),
    ),
    "label smoothing": (
        lambda x: functional.cross_entropy(x, INDEX, label_smoothing=0.1),
        noise(3, 4),
    ),
    "a pool's divisor": (
        lambda x: functional.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3),
        noise(1, 2, 3, 3),
    ),
    "a hidden row": (
        lambda x: functional.scaled_dot_product_attention(x, x, x, ~HIDDEN),
        noise(1, 2, 3, 4),
    ),
    "attention without heads": (
        lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
        noise(2, 3, 4),
    ),
    "writes through views": (written, noise(3, 4)),
    "indices apart": (lambda x: x[INDEX, :, INDEX[:, None] - 1], noise(2, 3, 4)),
    "a table that PyTorch makes": (lambda x: x * torch.arange(1, 5).lgamma().roll(1), noise(4)),
}


@pytest.mark.parametrize(("function", "x"), EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_each_element_of_an_expression_is_eagers(function, x):
    model = kiln.compile(Applying(lambda _, x: function(x)))
    tolerance = 2e-3 if x.dtype is torch.float16 else 1e-4
    torch.testing.assert_close(model(x), function(x), rtol=tolerance, atol=0, equal_nan=True)
    assert model.left_to_pytorch == {}


@pytest.mark.parametrize("head", [8, 64])
@pytest.mark.parametrize(
    ("dtype", "fill"), [(torch.float16, -65504), (torch.bfloat16, -1e4), (torch.bfloat16, -3e38)]
)
def test_a_half_mask_is_added_in_float32_also_where_it_fills_a_row(dtype, fill, head):
    x, mask = noise(1, 2, 20, head).to(dtype), torch.zeros(20, 20, dtype=dtype)
    mask[:3], mask[:, -2:] = fill, fill
    module = Applying(lambda _, x, mask: functional.scaled_dot_product_attention(x, x, x, mask))
    assert_close(kiln.compile(module)(x, mask).float(), module(x, mask).float(), 2e-2)


def test_as_strided_reads_the_storage_as_pytorch_lays_it_out():
    def function(_, x):
        return x.t().as_strided((2, 2), (1, 2)) + (x.t() * 2).as_strided((2, 2), (1, 2), 1)

    assert_close(stock(Applying(function))(x := noise(3, 4)), function(None, x), 1e-6)


LAYERS = {
    "Conv3d without a bias": (lambda: nn.Conv3d(1, 4, 3, bias=False), (1, 1, 4, 4, 4)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (1, 4, 3, 4)),
    "InstanceNorm": (lambda: nn.InstanceNorm2d(4, affine=True), (2, 4, 3, 3)),
    "RMSNorm": (lambda: nn.RMSNorm(8), (2, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 3, 8)),
    "LSTM": (
        lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, dropout=0.5),
        (2, 5, 4),
    ),
    "GRU": (lambda: nn.GRU(4, 6, bidirectional=True), (5, 2, 4)),
    "RNN": (lambda: nn.RNN(4, 6, nonlinearity="relu", bias=False), (5, 4)),
}


@pytest.mark.filterwarnings("error:the module changes")
@pytest.mark.parametrize(("make", "shape"), LAYERS.values(), ids=LAYERS)
@torch.no_grad()
def test_a_layer_is_compiled_whole_and_can_be_saved(make, shape, tmp_path, counts):
    module, x = make().eval(), noise(*shape)
    model, expected = kiln.compile(module), module(x)
    torch.testing.assert_close(model(x), expected)
    assert model.left_to_pytorch == {} and counts["runs"] == 1
    model.save(tmp_path / "layer.kiln")
    assert_close(kiln.compile(tmp_path / "layer.kiln")(x)[0], expected[0], 1e-5)


def test_what_the_author_casts_to_float32_stays_so():
    module = Applying(
        lambda m, x: m.last((m.first(x).float() * 300 * 300 * 300).tanh().type_as(x)),
        first=nn.Linear(32, 32),
        last=nn.Linear(32, 32),
    )
    steps = stock(module, precision="float16").plan((2, 32)).steps
    assert any("the model casts it to float32" in step.reason for step in steps)


MASKS = {
    "none": {},
    "by key": {"key_padding_mask": HIDDEN[1:].flip(1).logical_not()},
    "by query": {"attn_mask": ~HIDDEN},
}


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
@torch.no_grad()
def test_the_fused_paths_of_pytorchs_attention_layers(masks):
    def function(module, x):
        layer = module.layer
        encoded = layer(x, masks.get("attn_mask"), masks.get("key_padding_mask"))
        alone = layer.self_attn(x, x, x, need_weights=False, **masks)
        return encoded, layer.self_attn(x, x, x, **masks), alone

    layer = nn.TransformerEncoderLayer(
        8, 2, 16, activation="gelu", batch_first=True, norm_first=True
    )
    module, x = Applying(function, layer=layer), noise(2, 3, 8)
    model = stock(module)
    torch.testing.assert_close(model(x), module(x))
    assert model.left_to_pytorch == {}
