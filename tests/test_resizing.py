"""`kiln.resize`, forward and backward, against PyTorch in float64."""

from typing import get_args

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

import mlx_kiln as kiln
from mlx_kiln.compiler.options import Options
from mlx_kiln.frontends.interpolate import Interpolation, Mode
from mlx_kiln.ir import DType
from mlx_kiln.resizing import resampler
from mlx_kiln.runtime import executor

THRESHOLDS = {"fused": {}, "separable": {"resize.fused_elements": 0}}
UNSET = dict.fromkeys(("size", "scale_factor", "align_corners", "recompute_scale_factor"))
BICUBIC = {"mode": "bicubic", "antialias": True}
MODES = [
    mode
    for mode in get_args(Mode)
    if mode != "lanczos" or hasattr(torch._C._nn, "_upsample_lanczos2d_aa")
]


def request_for(shape, options):
    return Interpolation.checked(shape, **{**UNSET, "antialias": False, **options})


def by_torch(x, options):
    """PyTorch's CPU antialiasing repeats its first row in an output one pixel wide, so such a
    resize is taken an axis at a time, each as the width."""
    request = request_for(tuple(x.shape), options)
    if not request.antialias or request.sizes[1] > 1:
        return interpolate(x, **options)
    key = "size" if "size" in options else "scale_factor"
    for along in options[key][::-1]:
        kept = x.shape[2] if key == "size" else 1.0
        x = interpolate(x, **{**options, key: (kept, along)}).mT
    return x


def jacobian(shape, options):
    """Of PyTorch's forward pass: its backward one is not always the adjoint."""
    count = int(np.prod(shape[2:]))
    basis = torch.eye(count, dtype=torch.float64).reshape(count, 1, *shape[2:])
    if options["mode"].startswith("nearest"):
        basis = basis.float()  # it breaks ties by the element type
    return by_torch(basis, options).double().reshape(count, -1).numpy()


def draw(seed):
    rng = np.random.default_rng(seed)
    mode = (*MODES, "bicubic", "bicubic")[seed % (len(MODES) + 2)]
    rank = {"linear": 1, "bilinear": 2, "bicubic": 2, "lanczos": 2, "trilinear": 3}.get(mode)
    rank = rank or int(rng.integers(1, 4))
    largest = (0, 40, 21, 8)[rank]
    options = {"mode": mode}
    if rng.random() < 0.5:
        spatial = rng.integers(1, largest, rank)
        options["size"] = tuple(rng.integers(1, largest, rank).tolist())
    else:
        spatial = rng.integers(4, largest, rank)
        options["scale_factor"] = tuple(rng.choice([0.3, 0.75, 1, 1.1, 2, 2.1], rank).tolist())
        options["recompute_scale_factor"] = bool(rng.random() < 0.2)
    if mode.endswith(("linear", "cubic")):
        options["align_corners"] = bool(rng.random() < 0.5)
    if mode in ("bilinear", "bicubic", "lanczos"):
        options["antialias"] = mode == "lanczos" or bool(rng.random() < 0.7)
    return (*rng.integers(1, 4, 2).tolist(), *spatial.tolist()), options


def check(shape, options, variant, dtype=DType.f32, tolerance=1e-5):
    request = request_for(shape, options)
    resize = resampler(request, dtype, Options(thresholds=THRESHOLDS[variant]).device)
    rng = np.random.default_rng(0)
    x, g = (
        mx.array(rng.normal(size=(*shape[:2], *sizes))).astype(dtype.mlx)
        for sizes in (shape[2:], request.sizes)
    )
    (y,), (gradient,) = mx.vjp(resize, [x], [g])
    assert (y.shape, y.dtype, gradient.shape, gradient.dtype) == (g.shape, g.dtype, shape, x.dtype)
    x, g, y, gradient = (
        np.array(a.astype(mx.float32), np.float64).reshape(shape[0] * shape[1], -1)
        for a in (x, g, y, gradient)
    )
    matrix = jacobian(shape, options)
    for result, expected in ((y, x @ matrix), (gradient, g @ matrix.T)):
        assert np.abs(result - expected).max() <= tolerance * np.abs(expected).max()
    assert abs(np.vdot(y, g) - np.vdot(x, gradient)) <= tolerance * np.abs(y * g).sum()
    for direction in (resize, resize.adjoint) if request.taps() else ():
        (step,) = (step for step in direction.program.steps if step.launches)
        assert step.node.choice.variant == variant
        assert len(step.launches) == (1 if variant == "fused" else len(request.taps()))


def test_the_tables_are_pytorchs():
    for seed in range(400):
        shape, options = draw(seed)
        tables = request_for(shape, options).taps()
        forward, backward = np.ones((1, 1)), np.ones((1, 1))
        for axis, size in enumerate(shape[2:], 2):
            taps = tables.get(axis)
            forward = np.kron(forward, dense(taps) if taps else np.eye(size))
            backward = np.kron(backward, dense(taps.transposed()) if taps else np.eye(size))
        expected = jacobian(shape, options)
        np.testing.assert_allclose(forward, expected, atol=1e-12, err_msg=f"{shape} {options}")
        np.testing.assert_allclose(backward, expected.T, atol=1e-12, err_msg=f"{shape} {options}")


def dense(taps):
    return (np.eye(taps.inputs)[:, taps.indices] * taps.weights).sum(1)


@pytest.mark.parametrize("variant", THRESHOLDS)
@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_modes(seed, variant):
    check(*draw(seed), variant)


@pytest.mark.parametrize("variant", THRESHOLDS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 37, 16), {"size": (8, 28), "align_corners": True}),
        ((1, 2, 5, 12), {"scale_factor": (1.1, 0.7)}),
        ((1, 1, 9, 30), {"size": (1, 1), "align_corners": True}),
        ((1, 1, 1, 1), {"size": (3, 4)}),
    ],
)
def test_corners_of_antialiased_bicubic(shape, options, variant):
    check(shape, {**BICUBIC, **options}, variant)


@pytest.mark.parametrize("variant", THRESHOLDS)
@pytest.mark.parametrize(("dtype", "rounding"), [(DType.f16, 2**-11), (DType.bf16, 2**-8)])
def test_halves_are_rounded_once(dtype, rounding, variant):
    check((1, 3, 20, 24), {**BICUBIC, "size": (9, 16)}, variant, dtype, rounding + 1e-6)


def test_the_public_function_has_pytorchs_value_and_gradient():
    x = torch.randn(1, 3, 20, 24, dtype=torch.float64, generator=torch.manual_seed(0))
    expected = interpolate(x.requires_grad_(), 9, **BICUBIC)
    expected.square().sum().backward()
    values = x.detach().numpy()
    gradient = mx.grad(lambda x: kiln.resize(x, 9, **BICUBIC).square().sum())
    first, second = (np.array(gradient(mx.array(values))) for _ in range(2))
    np.testing.assert_allclose(first, x.grad, atol=1e-5)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(kiln.resize(values, 9, **BICUBIC), expected.detach(), atol=1e-12)


def test_a_vjp_does_not_force_the_forward_pass(monkeypatch):
    monkeypatch.setattr(executor, "dispatch", lambda arrays: pytest.fail("it waited for a kernel"))
    x, g = mx.zeros((1, 3, 20, 24)), mx.ones((1, 3, 9, 9))
    _, (gradient,) = mx.vjp(lambda x: kiln.resize(x, 9, **BICUBIC), [x], [g])
    assert gradient.sum().item() == pytest.approx(g.size)


def test_views_are_read_as_they_are_indexed():
    whole = np.random.default_rng(0).normal(size=(1, 3, 24, 41)).astype(np.float32)
    result = kiln.resize(mx.array(whole)[..., ::-1, 1::2].swapaxes(2, 3), 9, **BICUBIC)
    view = torch.tensor(whole[..., ::-1, 1::2].swapaxes(2, 3).copy())
    np.testing.assert_allclose(result, interpolate(view, 9, **BICUBIC), atol=1e-5)


def test_a_nan_reaches_only_the_outputs_that_read_it():
    x = np.ones((1, 3, 20, 24), np.float32)
    x[0, 0, 0, 0] = np.nan
    expected = interpolate(torch.tensor(x), 9, **BICUBIC)
    np.testing.assert_allclose(kiln.resize(x, 9, **BICUBIC), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 0, 4, 5)])
def test_an_empty_batch(shape):
    x, g = mx.zeros(shape), mx.zeros((*shape[:2], 7, 2))
    (y,), (gradient,) = mx.vjp(lambda x: kiln.resize(x, (7, 2), **BICUBIC), [x], [g])
    assert (np.array(y).shape, np.array(gradient).shape) == (g.shape, shape)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either size or scale_factor"),
        ({"size": 2, "scale_factor": 2}, "either size or scale_factor"),
        ({"size": (2, 3, 4)}, "2 of them"),
        ({"size": 2.5}, "whole number"),
        ({"size": (0, 3)}, "positive"),
        ({"size": 10**9}, "the limit is"),
        ({"size": 2, "recompute_scale_factor": True}, "needs a scale_factor"),
        ({"scale_factor": float("nan")}, "positive and finite"),
        ({"scale_factor": 0.1}, "an axis is empty"),
        ({"size": 2, "mode": "cubic"}, "mode must be one of"),
        ({"size": 2, "mode": "trilinear"}, "3 spatial axes"),
        ({"size": 2, "align_corners": False}, "takes no align_corners"),
        ({"size": 2, "antialias": True}, "antialias needs"),
        ({"size": 2, "mode": "lanczos"}, "needs antialias"),
        ({"size": 2, "x": np.zeros((1, 1, 4, 4), np.uint8)}, "takes floats"),
        ({"size": 2, "x": [[[1.0]]]}, "MLX or NumPy array"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(kiln.InputError, match=message):
        kiln.resize(**{"x": mx.zeros((1, 1, 4, 4)), **options})
