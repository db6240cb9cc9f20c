"""The bit-exact mode, against PyTorch 2.13 on x86-64 and against a NumPy model of its rules."""

import hashlib
import io
import platform
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mlx_kiln as kiln
from mlx_kiln.codegen.kernels.exact.norm import ExactNormKernels
from mlx_kiln.compiler.checks.examples import examples
from mlx_kiln.compiler.excerpts import seeded_inputs
from mlx_kiln.ir import DType
from mlx_kiln.ir.parser import parse_graph
from tests import support, torch_rules

X86, ARM = "torch-x86_64", "torch-arm64"
HAS_THE_REFERENCE = (
    torch.__version__.startswith("2.13")
    and platform.machine() == "x86_64"
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
)


def assert_same_bits(result, expected):
    result, expected = np.array(result), np.array(expected)
    assert result.dtype == expected.dtype
    bits = f"u{result.itemsize}"
    np.testing.assert_array_equal(result.view(bits), expected.view(bits))


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module.half().eval().requires_grad_(False)


def noise(*shape, mean=0.0, deviation=1.0):
    return np.random.default_rng(0).normal(mean, deviation, shape).astype(np.float16)


def exported(module, x, **options):
    with io.BytesIO() as file, warnings.catch_warnings(action="ignore"):
        if options:
            return torch.onnx.export(
                module, (torch.tensor(x),), verbose=False, **options
            ).model_proto
        torch.onnx.export(module, (torch.tensor(x),), file, dynamo=False)
        return onnx.load_from_string(file.getvalue())


def check(module, x, by_rules, numerics=X86, **export_options):
    """Returns the variants that ran."""
    model = kiln.compile(exported(module, x, **export_options), numerics=numerics)
    assert_same_bits(model(x), by_rules)
    if numerics == X86 and HAS_THE_REFERENCE:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            assert_same_bits(model(x), module(torch.tensor(x)).numpy())
    return [step.variant for step in model.plan().steps if step.kind == "generated"]


def conv_by_rules(layer, x):
    bias = None if layer.bias is None else layer.bias.numpy()
    geometry = (layer.stride[0], layer.padding[0], layer.dilation[0], layer.groups)
    return torch_rules.conv(x, layer.weight.numpy(), bias, *geometry)


def norm_by_rules(layer, x, numerics):
    neutral = np.ones(x.shape[1]), np.zeros(x.shape[1])
    affine = (layer.weight.numpy(), layer.bias.numpy()) if layer.affine else neutral
    return torch_rules.group_norm(x, layer.num_groups, *affine, layer.eps, numerics)


@pytest.mark.parametrize(
    ("layer", "spatial"),
    [
        (nn.Conv3d(3, 70, 3, padding=1), (4, 5, 6)),  # 81 taps: one left over
        (nn.Conv3d(6, 8, 3, stride=2, padding=1, bias=False), (9, 10, 11)),  # two
        (nn.Conv3d(7, 20, (1, 3, 3)), (3, 9, 8)),  # three
        (nn.Conv3d(16, 32, 3, padding=1), (5, 5, 6)),  # staged as vectors
        (nn.Conv3d(37, 9, 1), (7, 8, 9)),
        (nn.Conv3d(3, 16, 2, stride=2), (8, 12, 14)),  # not made a matrix product
        (nn.Conv3d(8, 12, 3, padding=2, dilation=2), (6, 7, 8)),
        (nn.Conv3d(12, 18, 3, groups=3), (8, 8, 8)),
        (nn.Conv2d(5, 24, 5, padding=2), (15, 14)),
    ],
    ids=lambda value: str(value).replace(" ", ""),
)
def test_conv(layer, spatial):
    layer, x = randomised(layer), noise(2, layer.in_channels, *spatial)
    assert check(layer, x, conv_by_rules(layer, x)) == ["torch_order"]


NORMS = {
    "only a tail": ((1, 4, 1, 1, 3), 2, "torch_scalar"),
    "chunks and a tail": ((2, 6, 7, 11, 13), 2, "torch_scalar"),
    "a power of two": ((1, 8, 16, 16, 16), 4, "torch_vector"),
    "three cascades": ((1, 6, 35, 37, 41), 2, "torch_scalar"),
    "large and aligned": ((2, 8, 30, 30, 30), 2, "torch_vector"),
}


@pytest.mark.parametrize("numerics", [X86, ARM])
@pytest.mark.parametrize("case", NORMS)
def test_group_norm(case, numerics):
    shape, groups, variant = NORMS[case]
    layer, x = randomised(nn.GroupNorm(groups, shape[1])), noise(*shape, mean=3)
    assert check(layer, x, norm_by_rules(layer, x, numerics), numerics) == [variant]


@pytest.mark.parametrize("numerics", [X86, ARM])
@pytest.mark.parametrize("chunks", [1, 2, 3, 31, 32, 47, 119, 547])
def test_the_statistics_themselves(chunks, numerics, monkeypatch):
    """An ulp of error in them changes few outputs, so the last kernel is made to show them."""
    lanes, groups = torch_rules.LANES[numerics], 24
    deviations = np.geomspace(1e-4, 30, groups)  # on both sides of eps
    values = noise(1, 32 * lanes * chunks - 21, groups, mean=deviations, deviation=deviations)

    def keep_statistics(self, statistics, vectorised):
        return dict.fromkeys(self._body.outputs, statistics)

    monkeypatch.setattr(ExactNormKernels, "_apply", keep_statistics)
    sketch = support.Sketch(DType.f16)
    affine = (sketch.full((groups,), fill, DType.f16) for fill in (1, 0))
    eps = float(np.float32(1e-5))
    norm = sketch.emit("group_norm", sketch.given(values)[0], *affine, groups=groups, eps=eps)
    result = kiln.compile(sketch.graph(norm), numerics=numerics)(values)
    mean, variance = torch_rules.moments(np.float32(values[0].T), lanes)
    rstd = np.float32(1 / np.sqrt(np.float64(variance) + 1e-5))
    assert_same_bits(result, np.stack([mean, rstd], 1))


def test_silu_of_every_finite_half():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)]
    check(nn.SiLU().eval(), x, torch_rules.silu(x))


class Block(nn.Module):
    """Each op after a norm or a convolution is one that the fast mode would fold into it."""

    def __init__(self):
        super().__init__()
        self.norm, self.plain_norm = nn.GroupNorm(2, 6, 1e-6), nn.GroupNorm(3, 6, affine=False)
        self.conv, self.up = nn.Conv3d(6, 6, 3, padding=1), nn.Conv3d(12, 6, 3, bias=False)
        self.gain, self.shift = (nn.Parameter(torch.empty(6, 1, 1, 1)) for _ in range(2))

    def forward(self, x):
        h = x + self.conv(F.silu(self.norm(x)))
        h = self.plain_norm(h) * self.gain + self.shift
        return self.up(F.interpolate(torch.cat([h, x], 1), scale_factor=2.0)) + self.shift

    def by_rules(self, x, numerics):
        gain, shift = self.gain.numpy(), self.shift.numpy()
        h = x + conv_by_rules(self.conv, torch_rules.silu(norm_by_rules(self.norm, x, numerics)))
        h = norm_by_rules(self.plain_norm, h, numerics) * gain + shift
        large = np.concatenate([h, x], 1).repeat(2, 2).repeat(2, 3).repeat(2, 4)
        return conv_by_rules(self.up, large) + shift


@pytest.mark.parametrize(("numerics", "opset"), [(X86, None), (ARM, None), (X86, 18), (X86, 21)])
def test_a_residual_block(numerics, opset):
    if opset:
        pytest.importorskip("onnxscript")
    block, x = randomised(Block()), noise(1, 6, 5, 6, 7)
    options = {"dynamo": True, "opset_version": opset} if opset else {}
    variants = check(block, x, block.by_rules(x, numerics), numerics, **options)
    assert variants == ["torch_scalar", "torch_order"] * 2


@pytest.mark.parametrize(
    "layer", [nn.ConvTranspose2d(4, 4, 3, 2, 1), nn.ConvTranspose3d(4, 6, 2, 2, bias=False)]
)
def test_a_transposed_convolution_is_close_though_not_exact(layer):
    layer = randomised(layer)
    x = torch.randn(1, 4, *[5] * (layer.weight.ndim - 2)).half()
    result = kiln.compile(exported(layer, x.numpy()), numerics=X86)(x)
    support.assert_close(result, layer.double()(x.double()).numpy(), 2e-3)


def test_wide_offsets():
    block, x = randomised(Block()), noise(1, 6, 5, 6, 7)
    thresholds = {"index.narrow_elements": 0}
    model = kiln.compile(exported(block, x), numerics=X86, thresholds=thresholds)
    assert_same_bits(model(x), block.by_rules(x, X86))


def test_strips_keep_the_bits():
    block, x = randomised(Block()), noise(1, 6, 16, 6, 7)
    thresholds = {"memory.buffer_bytes": x.nbytes // 2}
    model = kiln.compile(exported(block, x), numerics=X86, thresholds=thresholds)
    variants = [step.variant for step in model.plan().steps]
    assert variants.count("torch_order") > variants.count("torch_scalar") == 2
    assert_same_bits(model(x), block.by_rules(x, X86))


def test_the_fast_mode_differs_and_other_types_are_warned_of():
    block, x = randomised(Block()), noise(1, 6, 5, 6, 7)
    fast = kiln.compile(exported(block, x), kernels="stock")(x)
    assert (np.array(fast) != block.by_rules(x, X86)).any()
    with pytest.warns(RuntimeWarning, match="only in float16"):
        kiln.compile(exported(block.float(), np.float32(x)), numerics=X86).plan()


@pytest.mark.parametrize(
    "options", [{"numerics": "torch"}, {"kernels": "stock"}, {"precision": "mixed"}]
)
def test_options_that_cannot_be_exact(options):
    sketch = support.Sketch(DType.f16)
    with pytest.raises(kiln.InputError, match="numerics"):
        kiln.compile(sketch.graph(sketch.input(4)[0]), **{"numerics": X86, **options})


@pytest.mark.parametrize("example", [x for _, x, _ in examples() if x.digest], ids=lambda x: x.name)
def test_the_doctors_digests_are_of_pytorchs_bits(example):
    graph = parse_graph(example.text.replace("FLOAT", "f16"))
    x, *weights, affine = map(np.array, seeded_inputs(graph))
    x = np.moveaxis(x, -1, 1)
    for weight in weights:
        x = torch_rules.conv(x, np.moveaxis(weight, -1, 1), padding=1)
    (groups,) = (node.attrs["groups"] for node in graph.nodes if node.op == "group_norm")
    y = torch_rules.silu(torch_rules.group_norm(x, groups, affine, affine, 1e-5, example.numerics))
    assert hashlib.sha256(np.moveaxis(y, 1, -1).tobytes()).hexdigest().startswith(example.digest)
