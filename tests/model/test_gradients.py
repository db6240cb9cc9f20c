"""Gradients of MLX code, taken inside a compiled function and around one. They are MLX's own."""

import copy
import gc
import warnings

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn, optimizers
from mlx.utils import tree_flatten

import mlx_kiln as kiln
from mlx_kiln.frontends.mlx import spellings
from mlx_kiln.model import differentiated
from tests.frontends.mlx.modules import assert_same, normal, seeded
from tests.support import assert_close, without_a_gpu

IMAGE = mx.random.normal((2, 8, 6, 4), key=mx.random.key(0))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        mx.random.seed(0)
        self.first, self.down = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 3, 2, 1)
        self.norm = nn.GroupNorm(2, 8, pytorch_compatible=True)
        self.up, self.last = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(16, 2, 1)

    def __call__(self, x):
        skip = nn.silu(self.norm(self.first(x)))
        deep = self.up(nn.Upsample(2)(nn.relu(self.down(skip))))
        return self.last(mx.concatenate([skip, deep], -1))


def ops_of(model):
    return [op for step in model.plan().steps for op in step.ops]


def test_a_compiled_training_step_follows_the_plain_one(counts):
    labels, curves = (IMAGE[..., 0] > IMAGE[..., 1]).astype(mx.int32), []
    for compiler in (lambda step: kiln.compile(step, kernels="generated"), lambda step: step):
        model, optimiser = UNet(), optimizers.Adam(0.01)

        def step(x, model=model, optimiser=optimiser):
            loss, gradients = nn.value_and_grad(
                model, lambda: nn.losses.cross_entropy(model(x), labels, reduction="mean")
            )()
            optimiser.update(model, gradients)
            return loss

        curves.append([(run := compiler(step))(IMAGE).item()])
        curves[-1] += [run(IMAGE).item() for _ in range(49)]
        if run is not step:
            assert ops_of(run).count("weight_gradient") == 4
    assert curves[0] == pytest.approx(curves[1], rel=2e-2)
    assert curves[0][:10] == pytest.approx(curves[1][:10], rel=1e-4)
    assert curves[0][-1] < curves[0][0] / 4 and len(counts.plans) <= 3


def test_the_cross_entropy_that_a_gpu_fuses_is_compiled_and_sums_in_float32():
    logits, labels = 4 * normal(6, 300, dtype=mx.bfloat16), mx.arange(6) * 50
    step = kiln.compile(
        lambda x: mx.vjp(lambda x: mx.fast.cross_entropy(x, labels), [x], [mx.ones(6)])
    )
    (losses,), (slopes,) = step(logits)
    shares = np.exp(np.array(logits.astype(mx.float32), np.float64))
    shares /= shares.sum(-1, keepdims=True)
    assert (losses.dtype, slopes.dtype) == (mx.float32, mx.bfloat16)
    assert_close(losses, -np.log(shares[:, ::50].diagonal()), 1e-6)
    assert_close(slopes, shares - np.eye(300)[::50], 4e-3)


MASKS = {
    "none": {},
    "causal": {"mask": "causal"},
    "window": {"window_size": 40},
    "causal window": {"mask": "causal", "window_size": 40},
    "flags": {"mask": normal(128, 128) > -1},
    "added": {"mask": normal(128, 128, dtype=mx.float16)},
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_gradient_through_a_fused_attention_is_compiled(name, is_inside, monkeypatch):
    def attend(q, k, v):
        named = {"scale": 0.125, **MASKS[name]}
        return mx.fast.scaled_dot_product_attention(q, k, v, **named).astype(mx.float32).sin().sum()

    if not mx.is_available(mx.gpu):  # where MLX fuses none
        monkeypatch.setattr(spellings, "has_a_fused_gradient", lambda *_, **__: True)
    operands = [normal(1, n, 128, 64, seed=i, dtype=mx.float16) for i, n in enumerate((4, 2, 2))]
    with mx.stream(mx.cpu):
        mx.eval(expected := mx.grad(attend, (0, 1, 2))(*(x.astype(mx.float32) for x in operands)))
    model = kiln.compile(mx.grad(attend, (0, 1, 2)) if is_inside else attend, kernels="stock")
    found = (model if is_inside else mx.grad(lambda *x: model(*x), (0, 1, 2)))(*operands)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 4e-3)
    assert ops_of(model).count("matmul") >= 6


def test_attention_stays_fused_once_its_scores_would_crowd_memory(monkeypatch):
    spelt, q = [], normal(1, 1, 128, 64)
    monkeypatch.setattr(spellings, "has_a_fused_gradient", lambda *_, **__: True)
    monkeypatch.setattr(spellings, "attention", lambda q, *_, **__: spelt.append(q) or q)
    monkeypatch.setattr(spellings, "score_bytes", lambda *_: mx.get_memory_limit() // 80)

    def loss(x):
        for _ in range(4):
            x = mx.fast.scaled_dot_product_attention(x, x, x, scale=0.125)
        return x.sum()

    with warnings.catch_warnings(action="ignore", category=kiln.FallbackWarning):
        kiln.compile(mx.grad(loss), kernels="stock")(q)
    assert len(spelt) == 2


LAYERS = {
    "strided": lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0)),
    "dilated": lambda: nn.Conv2d(4, 6, 2, 1, 1, 2),
    "grouped": lambda: nn.Conv2d(4, 6, 2, 2, 1, groups=2),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_spelling_of_a_weight_gradient_is_one_op(name):
    layer = LAYERS[name]()

    def gradients(x):
        return mx.grad(lambda w, x: layer.update(w)(x).square().sum(), (0, 1))(
            layer.parameters(), x
        )

    compiled = kiln.compile(gradients, kernels="stock")
    assert_same(compiled(IMAGE), gradients(IMAGE), 1e-5)
    assert ops_of(compiled).count("weight_gradient") == 1


def test_the_gradient_of_a_compiled_module_is_compiled():
    module = UNet()
    compiled, twin = kiln.compile(module, kernels="stock"), copy.deepcopy(module)
    for x in (IMAGE, IMAGE * 2):
        slopes = (mx.grad(lambda x, f=f: f(mx.tanh(x)).square().sum())(x) for f in (compiled, twin))
        assert_same(*slopes, 1e-4)
    assert ops_of(compiled).count("conv") == 8 and "weight_gradient" not in ops_of(compiled)
    pairs = ((compiled, module), (twin, twin))
    assert_same(*(nn.value_and_grad(m, lambda f=f: f(IMAGE).sum())() for f, m in pairs), 1e-4)
    assert ops_of(compiled).count("weight_gradient") == 4


def test_the_code_runs_once_and_a_result_that_is_not_read_gives_no_nan():
    calls, x = [], mx.array([0.0, 1.0, 2.0])
    compiled = kiln.compile(lambda x: calls.append(0) or (x * x, mx.log(x), x.argmax()))
    assert mx.grad(lambda x: compiled(x)[0].sum())(x).tolist() == [0, 2, 4]
    assert mx.grad(lambda x: compiled(x)[1].sum())(x + 1)[:2].tolist() == [1, 0.5]
    assert len(calls) == 2 and "div" in ops_of(compiled)


def hidden_state():
    """A feature that a hook keeps where no walk from the function leads."""
    features = iter([found := []])

    def function(x):
        next(features).append(x.sin())
        return x * x

    return function, lambda: found[0].sum()


def collecting(x):
    y = x.exp()
    gc.collect()
    return y * x


def assigning(x):
    x *= 3
    return x.square()


@pytest.mark.parametrize(
    "make",
    [
        hidden_state,
        lambda: (collecting, lambda: 0),
        lambda: (assigning, lambda: 0),
        lambda: (lambda x: x + mx.stop_gradient(x.round() - x), lambda: 0),
        lambda: (lambda x: mx.maximum(x, 1) * (x.sum().item() > 0), lambda: 0),
    ],
)
def test_whatever_the_code_does_the_gradient_is_mlxs(make):
    def gradient(compiler):
        function, extra = make()
        function = compiler(function)
        return mx.grad(lambda x: function(x).sum() + x.sum() + extra())(mx.array([0.3, 1.0, 2.0]))

    assert_same(gradient(kiln.compile), gradient(lambda function: function))


def test_a_traced_array_that_no_walk_finds_keeps_its_gradient():
    def loss(x, scale, compiler):
        hidden = iter([scale])
        return compiler(lambda x: x.square() * next(hidden))(x).sum()

    mx.eval(x := mx.array([1.0, 2.0]))
    for scale in (x, x * 3):
        found = mx.grad(loss, (0, 1))(x, scale, kiln.compile)
        assert_same(found, mx.grad(loss, (0, 1))(x, scale, lambda function: function))


def test_higher_orders_and_jvp():
    compiled, x = kiln.compile(lambda x: x**3), mx.array([1.0, 2.0])
    slope = mx.grad(lambda x: compiled(x).sum())
    assert_same(mx.grad(lambda x: slope(x).sum())(x), 6 * x)
    assert_same(mx.jvp(compiled, [x], [x])[1][0], 3 * x**3)


def test_a_gradient_that_cannot_be_compiled_runs_on_mlx(monkeypatch):
    monkeypatch.setattr(differentiated, "obstacle_in", lambda *_: "Unheard")
    compiled, x = kiln.compile(lambda x: (x.sin(), (x * x).sum())), mx.array([1.0, 2.0])
    slope = mx.grad(lambda x: (3 * compiled(x)[0]).sum() + compiled(x)[1])
    with pytest.warns(kiln.FallbackWarning, match="Unheard"):
        assert_same(slope(x), 3 * x.cos() + 2 * x)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_small_gradient_survives_float16(is_inside):
    module = UNet()

    def gradient(model):
        return mx.grad(lambda x: 1e-9 * model(x).square().sum())

    def compiled(function):
        return kiln.compile(function, precision="float16", kernels="stock")

    found = (compiled(gradient(module)) if is_inside else gradient(compiled(module)))(IMAGE)
    expected = gradient(module)(IMAGE)
    assert mx.linalg.norm(found - expected) < 0.1 * mx.linalg.norm(expected)


NORMS = {
    "layer": lambda: nn.LayerNorm(8),
    "plain layer": lambda: nn.LayerNorm(8, affine=False),
    "rms": lambda: nn.RMSNorm(8),
    "group": lambda: nn.GroupNorm(2, 8, pytorch_compatible=True),
    "interleaved group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm(8, affine=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_each_norms_gradient_is_mlxs(name):
    """On a GPU these arrive as whole primitives, and on the CPU in pieces."""
    layers = seeded(nn.Sequential(nn.Conv2d(8, 8, 1), NORMS[name](), nn.SiLU()))
    x = normal(2, 5, 3, 8)
    step = nn.value_and_grad(layers, lambda x: mx.square(layers(x) - x).sum())
    with mx.stream(mx.cpu):  # MLX's own CUDA kernel is off for the instance norm's rows of 15
        mx.eval(expected := tree_flatten(step(x)))
    found = tree_flatten(kiln.compile(step)(x))
    scale = max(mx.abs(value).max() for _, value in expected[1:])
    for (path, ours), (_, theirs) in zip(found, expected, strict=True):
        assert mx.allclose(ours, theirs, rtol=1e-4, atol=1e-4 * scale), path


@pytest.mark.parametrize("axes", [(0, None), (1, 0)])
def test_vmap_maps_the_plan(axes):
    layer = seeded(nn.Linear(4, 4))

    def plain(x, y):
        return mx.tanh(layer(x)) * y, x.sum(-1)

    compiled, x = kiln.compile(plain, kernels="stock"), normal(3, 3, 4)
    y = normal(4) if axes[1] is None else normal(3, 4)
    assert_same(*(mx.vmap(f, axes)(x, y) for f in (compiled, plain)))
    slopes = (mx.grad(lambda x, f=f: mx.vmap(f, axes)(x, y)[0].sum()) for f in (compiled, plain))
    assert_same(*(each(x) for each in slopes), 1e-4)


@without_a_gpu
def test_a_whole_step_meets_a_limit_by_computing_again():
    def block():
        return nn.Conv2d(8, 8, 1), nn.BatchNorm(8, track_running_stats=False), nn.ReLU()

    layers = seeded(nn.Sequential(*(layer for _ in range(8) for layer in block())))
    step, x = (
        nn.value_and_grad(layers, lambda x: mx.square(layers(x) - x).mean()),
        normal(4, 64, 64, 8),
    )
    free = kiln.compile(step, kernels="generated").plan(x)
    limited = kiln.compile(step, kernels="generated", memory_limit=int(0.8 * free.peak_bytes))
    found, expected = (dict(tree_flatten(f(x))) for f in (limited, step))
    assert all(mx.allclose(found[key], y, rtol=1e-3, atol=1e-4) for key, y in expected.items())
    assert ops_of(limited).count("conv") > [each.op for each in free.steps].count("conv")
