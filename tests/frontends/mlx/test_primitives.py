"""Each primitive gives what MLX itself gives, whether it is converted or replayed."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_kiln as kiln
from tests.frontends.mlx.modules import assert_same, checked, normal, ops_of, seeded

ROWS, COLUMNS = mx.array([3, -1, 0]), mx.array([1, 1, 4])


def whole(x):
    return (5 * x).astype(mx.int32)


def assigned(x, index, value):
    y = x * 1
    y[index] = value
    return y


def positive_definite(x):
    return x[0] @ x[0].T + mx.eye(4)


UNARY = "abs ceil cos cosh erf exp expm1 floor negative round sigmoid sign sin sinh square tanh"
FUNCTIONS = {
    "unary": lambda x: [getattr(mx, name)(x) for name in UNARY.split()],
    "inverses": lambda x: [f(x.abs() / 9) for f in (mx.arcsin, mx.arccos, mx.arctanh, mx.erfinv)],
    "logarithms": lambda x: [f(x.abs()) for f in (mx.log, mx.log2, mx.log10, mx.log1p, mx.rsqrt)],
    "binary": lambda x: [x % 0.7, x // 0.3, x**3, mx.arctan2(x, x[0]), mx.logaddexp(x, x[1])],
    "comparisons": lambda x: [x > 0, x >= x[0], x != x[1], x == x[0], (x < 0) | ~(x <= 1)],
    "integers": lambda x: [whole(x) // 2, whole(x) % 3, whole(x) << 2, whole(x) ^ 5, whole(x) / 2],
    "divmod": lambda x: mx.divmod(whole(x), mx.array(3)),
    "booleans": lambda x: [((x > 0) + (x > 1)) * x, (x > 0) * (x < 1), (x > 0).sum(1)],
    "special": lambda x: [
        mx.nan_to_num(mx.log(x), 1.0),
        mx.isinf(1 / x),
        mx.array_equal(x, x, equal_nan=True),
    ],
    "reductions": lambda x: [x.max(1), x.min(), x.prod(-1), x.var((0, 2)), mx.std(x, 1, ddof=1)],
    "logic": lambda x: [(x > 0).all(0), (x > 2).any(), mx.any(whole(x), 1), whole(x).mean(1)],
    "scaled sums": lambda x: [x.sum(1) * 0.25, x.sum(1) * 0.2, x.sum(1) * x[:, 0]],
    "orders": lambda x: [
        x.argmax(1),
        x.argmin(),
        mx.sort(x, 1),
        mx.argsort(x),
        mx.topk(x, 2).sum(),
    ],
    "scans": lambda x: [x.cumsum(1), mx.cummax(x, 2, reverse=True), mx.logsumexp(x, -1)],
    "softmax": lambda x: [mx.softmax(x, -1), mx.softmax(x, 1), nn.log_softmax(x), nn.softplus(x)],
    "slices": lambda x: [x[::-1, 1:, ::2], x[0, -1:0:-2], x[:, 9:], x[..., -9:9:4], x[1, 2, 3]],
    "splits": lambda x: [*mx.split(x, 2, 1), *mx.split(x, [1, 3], -1), mx.stack([x, -x], 2)],
    "repeats": lambda x: [mx.repeat(x, 2, 1), mx.tile(x, (2, 1, 2)), mx.roll(x, 2, -1), mx.triu(x)],
    "pads": lambda x: [mx.pad(x, [(0, 1), (2, 0), (1, 2)], m) for m in ("constant", "edge")],
    "fills": lambda x: [
        mx.pad(x, 1, constant_values=x[0, 0, 0]),
        mx.pad(whole(x), 1, "constant", 7),
    ],
    "takes": lambda x: [x[:, ROWS], x[:, ROWS[:, None], COLUMNS], mx.take(x, ROWS[None], 2)],
    "gathers": lambda x: [x[:, ROWS, COLUMNS], x[:, ROWS[None], COLUMNS[:, None]], x[1:, ROWS, :2]],
    "by data": lambda x: [x[0, x.argmax(1)], mx.take_along_axis(x, mx.argsort(x, 1), 1)],
    "runs": lambda x: [assigned(x, np.s_[1, 1:3, 2:], 7.0), assigned(x, np.s_[:, ::-2], x[0, 0])],
    "writes": lambda x: [assigned(x, np.s_[:, ROWS[1:]], 1.0), x.at[:, ROWS, COLUMNS].add(2.0)],
    "windows": lambda x: [
        assigned(x, np.s_[:, ROWS[1:], :], x[:, :2]),
        x.at[1:, ROWS, 1:4].add(x[0, :3, :3]),
        x.at[ROWS[2:], :, :].maximum(x[1]),
    ],
    "masks": lambda x: [assigned(x, x > 0, 2.0), assigned(x, x[..., 0] > 0, -x.flatten(0, 1))],
    "searches": lambda x: [
        mx.searchsorted(mx.sort(x[0, 0]), x, side) for side in ("left", "right")
    ],
    "combines": lambda x: [x.at[1:, 1].multiply(x[0, 0]), x[0].at[ROWS].maximum(x[1, :3])],
    "along": lambda x: mx.put_along_axis(x, x.argmax(1, keepdims=True), mx.array(0.0), 1),
    "dynamic": lambda x: mx.slice(x, x.argmax(0)[0, :1], [1], [2, 2, 5]),
    "strided": lambda x: [mx.as_strided(x, (3, 4), (2, 5), 1) + 1, x.view(mx.uint8), mx.diag(x[0])],
    "products": lambda x: [x @ x[0].T, mx.addmm(x[0, :, :4], x, x.swapaxes(1, 2), 0.5, 2.0)],
    "einsum": lambda x: [mx.einsum("bij,bkj->bik", x, x), mx.outer(x[0, 0], x[1, 1]), x @ x[0, 0]],
    "spectra": lambda x: [mx.fft.irfft(mx.fft.rfft(x) * 1j, 5), mx.fft.fft2(x)[:, 1:].abs()],
    "phases": lambda x: mx.fft.irfft((mx.exp(1j * x) * x.abs()).transpose(0, 2, 1), axis=1),
    "algebra": lambda x: mx.linalg.inv(positive_definite(x), stream=mx.cpu),
    "hadamard": lambda x: mx.hadamard_transform(x[..., :4]),
    "constants": lambda x: [x + mx.linspace(0, 1, 5), mx.arange(2, 9, 3), mx.ones_like(x), x],
    "compiled parts": lambda x: [nn.silu(x) + nn.gelu(COLUMNS * 0.5)[0], nn.gelu_fast_approx(x)],
    "hints": lambda x: (mx.eval(x), mx.contiguous(x.T) * 2, mx.stop_gradient(x), mx.depends(x, -x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, tmp_path):
    x = normal(2, 4, 5)
    checked(FUNCTIONS[name], x).save(tmp_path / "saved.kiln")
    saved = kiln.compile(tmp_path / "saved.kiln", kernels="stock")
    assert_same(saved(x), FUNCTIONS[name](x))


def quantised(module, **layout):
    nn.quantize(module, **layout)
    return module


LAYERS = {
    "strided conv": (lambda: nn.Conv2d(8, 4, 3, (2, 1), (1, 2), (1, 2), groups=2), "conv"),
    "transposed": (lambda: nn.ConvTranspose2d(8, 4, (4, 3), 2, 1, output_padding=1), "conv"),
    "transposed, stride 1": (lambda: nn.ConvTranspose2d(8, 4, 3, 1, 1, dilation=2), "conv"),
    "nearest": (lambda: nn.Upsample(2), "upsample"),
    "nearest, by a fraction": (lambda: nn.Upsample((1.5, 2.0)), "take"),
    "linear": (lambda: nn.Upsample(2, "linear"), "take"),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1), "pool"),
    "mean pool": (lambda: nn.AvgPool2d((3, 2), 1), "pool"),
    "group norm": (lambda: nn.GroupNorm(2, 8), "group_norm"),
    "PyTorch's group norm": (lambda: nn.GroupNorm(2, 8, pytorch_compatible=True), "group_norm"),
    "instance norm": (lambda: nn.InstanceNorm(8, affine=True), "group_norm"),
    "layer norm": (lambda: nn.LayerNorm(8), "layer_norm"),
    "RMS norm": (lambda: nn.RMSNorm(8), "rms_norm"),
    "batch norm": (lambda: nn.BatchNorm(8), "mul"),
    "GELU": (nn.GELU, "gelu"),
    "precise GELU": (lambda: nn.GELU("precise"), "gelu_tanh"),
    "SiLU": (nn.SiLU, "silu"),
    "LSTM": (lambda: nn.LSTM(8, 4), "matmul"),
}


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=["float32", "float16"])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_reach_the_ops_that_the_passes_know(name, dtype):
    make, op = LAYERS[name]
    layer = seeded(make())
    layer.set_dtype(dtype)
    tolerance = 2e-5 if dtype == mx.float32 else 5e-3
    ops = ops_of(checked(layer, normal(2, 6, 5, 8, dtype=dtype), tolerance=tolerance))
    assert op in ops and "primitive" not in ops


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize(("padding", "extra"), [(0, 0), (2, 1), (7, 0), (0, 2)])
def test_transposed_convolutions_of_signals(groups, padding, extra):
    weight = normal(6, 5, 6 // groups, seed=1)
    checked(lambda x: mx.conv_transpose1d(x, weight, 3, padding, 1, extra, groups), normal(2, 9, 6))


@pytest.mark.parametrize(
    "layout",
    [{"bits": 4}, {"bits": 3, "group_size": 32}, {"mode": "mxfp4"}],
    ids=str,
)
def test_quantised_layers_stay_packed(layout):
    layers = nn.Sequential(nn.Embedding(9, 64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    compiled = checked(quantised(seeded(layers), **layout), mx.array([[1, 8, -2]]))
    assert ops_of(compiled).count("quantised_matmul") == 2


def test_draws_differ_from_call_to_call_and_follow_the_seed():
    def noisy(x):
        dropped = mx.random.bernoulli(0.5, (3, 3))
        return x + mx.random.normal(x.shape), dropped, mx.random.randint(0, 9, (7,))

    x, compiled = normal(4, 5), kiln.compile(noisy)
    runs = []
    for function in (noisy, compiled):
        mx.random.seed(3)
        runs.append([function(x), function(x), mx.random.uniform()])
    assert_same(runs[1], runs[0])
    assert not mx.array_equal(runs[1][0][0], runs[1][1][0])


def test_a_key_that_is_given_decides_the_draws():
    checked(lambda key: mx.random.normal((5, 3), key=key), mx.random.key(4))


def test_complex_arguments_and_results():
    def function(z):
        return mx.fft.fft(z * (1 + 2j)), z.real.sum() * 1j

    z = mx.fft.rfft(normal(2, 4, 6))
    for ours, theirs in zip(kiln.compile(function)(z), function(z), strict=True):
        assert ours.dtype == mx.complex64 and mx.allclose(ours, theirs, atol=1e-4)
