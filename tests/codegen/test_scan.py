"""Recurrent layers as one product and one scan, against onnxruntime and PyTorch."""

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_kiln as kiln
from mlx_kiln.codegen.emit.writer import emit
from mlx_kiln.codegen.scheduling import scheduled
from mlx_kiln.compiler.checks.first_use import measured_error, trial_graph
from mlx_kiln.compiler.driver import compile_graph
from mlx_kiln.compiler.options import Options
from mlx_kiln.frontends.onnx import load_onnx
from mlx_kiln.ir import DType
from mlx_kiln.runtime import targets
from tests.frontends.onnx.support import Sketch, assert_same, first_stage, onnxruntime_outputs
from tests.support import ROUNDING, assert_close

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, given="", steps=7, size=5, batch=3, dtype=np.float32, **attrs):
    """`given` has a letter for each optional input: bias, lengths, h, c and peepholes."""
    s, random = Sketch(), np.random.default_rng(0)
    ways, width = 1 + (attrs.get("direction") == "bidirectional"), GATES[op] * size

    def draw(*shape, deviation=0.5):  # halves, so that every type holds the same values
        return random.normal(0, deviation, shape).astype(np.float16).astype(dtype)

    def sequences(x):
        return s.input(np.ascontiguousarray(x.swapaxes(0, 1)) if attrs.get("layout") else x)

    x = sequences(draw(steps, batch, 4))
    weights = draw(ways, width, 4), draw(ways, width, size, deviation=0.7 * size**-0.5)
    optional = {
        "b": lambda: draw(ways, 2 * width),
        "l": lambda: s.input(np.array([steps, 1, steps // 2], np.int32)),
        "h": lambda: sequences(draw(ways, batch, size)),
        "c": lambda: sequences(draw(ways, batch, size)),
        "p": lambda: draw(ways, 3 * size),
    }
    rest = [make() if key in given else None for key, make in optional.items()]
    rest = rest if op == "LSTM" else rest[:3]
    s.op(op, x, *weights, *rest, hidden_size=size, outputs=2 + (op == "LSTM"), **attrs)
    return s.model(), s.feeds


def run(model, feeds, **options):
    compiled = kiln.compile(model, **options)
    return [np.array(y) for y in compiled.run(feeds).values()], compiled.plan().to_dict()["steps"]


def scan_of(steps):
    (step,) = (step for step in steps if step["op"] == "recur")
    return step


BOTH = {"direction": "bidirectional"}
LAYERS = {
    "plain LSTM": ("LSTM", "", {}),
    "full LSTM": ("LSTM", "blhcp", {**BOTH, "clip": 0.7}),
    "coupled LSTM": ("LSTM", "bc", {"input_forget": 1, "direction": "reverse"}),
    "one unit": ("LSTM", "bh", {"size": 1, "batch": 1, "steps": 1}),
    "more units than threads": ("GRU", "bh", {"size": 260, "steps": 3, "batch": 1}),
    "GRU": ("GRU", "blh", BOTH),
    "GRU that resets last": ("GRU", "blh", {**BOTH, "linear_before_reset": 1}),
    "the same with no bias": ("GRU", "h", {"linear_before_reset": 1}),
    "RNN": ("RNN", "blh", {**BOTH, "activations": ["Relu", "Tanh"]}),
    "activations": (
        "LSTM",
        "b",
        {
            **BOTH,
            "activations": ["HardSigmoid", "Elu", "Softsign", "Sigmoid", "LeakyRelu", "ScaledTanh"],
            "activation_alpha": [0.3, 0.8, 0.1, 1.5],
            "activation_beta": [0.4, 0.6],
        },
    ),
    "more activations": (
        "GRU",
        "b",
        {
            **BOTH,
            "activations": ["Affine", "Softplus", "Sigmoid", "ThresholdedRelu"],
            "activation_alpha": [0.1, 0.2],
            "activation_beta": [0.5],
        },
    ),
}


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_onnxruntime(name, kernels):
    op, given, attrs = LAYERS[name]
    model, feeds = layer(op, given, **attrs)
    results, steps = run(model, feeds, kernels=kernels)
    assert scan_of(steps)["variant"] == ("scan" if kernels == "auto" else "stock")
    assert_same(results, onnxruntime_outputs(model, feeds), 2e-5)


def test_batch_first_is_time_first_transposed():
    y, *finals = onnxruntime_outputs(*layer("LSTM", "blhc", **BOTH))
    results, _ = run(*layer("LSTM", "blhc", layout=1, **BOTH))
    assert_same(results, [y.transpose(2, 0, 1, 3), *(z.swapaxes(0, 1) for z in finals)], 2e-5)


@pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float16, "source"), (np.float32, "float16"), (np.float32, "mixed")]
)
def test_half_operands_leave_the_state_in_float32(dtype, precision):
    """The cell counts the steps. In float16 it would stop at 2,048."""
    s, steps = Sketch(), 3000
    x, zeros = s.input(np.ones((steps, 1, 1), dtype)), np.zeros((1, 4, 1), dtype)
    s.op("LSTM", x, zeros + 20, zeros, hidden_size=1, outputs=3)
    (_, _, cell), _ = run(s.model(), s.feeds, precision=precision)
    assert cell.dtype == dtype
    assert_close(cell, np.full((1, 1, 1), steps), 1e-6)


def test_a_half_model_is_near_the_float32_one():
    results, _ = run(*layer("GRU", "blh", dtype=np.float16, **BOTH))
    expected = onnxruntime_outputs(*layer("GRU", "blh", **BOTH))
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs, 2 * ROUNDING[DType.f16])


def test_a_long_scan_is_cut_into_launches_for_the_watchdog():
    model, feeds = layer("LSTM", "blhcp", steps=11, **BOTH)
    results, steps = run(model, feeds, thresholds={"launch.flops": 2 * 10**7})
    assert scan_of(steps)["launches"] >= 4
    assert_same(results, onnxruntime_outputs(model, feeds), 2e-5)


def test_a_wide_layer_takes_the_whole_device_for_each_step():
    model, feeds = layer("LSTM", size=520, steps=2)
    results, steps = run(model, feeds)
    assert scan_of(steps)["variant"] == "stock"
    assert_same(results, onnxruntime_outputs(model, feeds), 2e-5)


def test_the_plan_does_not_grow_with_the_steps():
    plans = [kiln.compile(layer("LSTM", "b", steps=n)[0]).plan().to_dict() for n in (9, 100_000)]
    short, long = ([step["launches"] for step in plan["steps"]] for plan in plans)
    assert short == long


def test_the_first_use_check_takes_a_few_steps_of_a_long_scan():
    model, feeds = layer("LSTM", "blhcp", steps=100_000, size=48, **BOTH)
    target = targets.available()[0]
    best = compile_graph(first_stage(load_onnx(model), feeds).graph, Options(target=target))
    (step,) = (step for step in best.program.steps if step.node.op == "recur")
    trial = trial_graph([step], best.device)
    assert trial.outputs[0].shape[0] < 32
    assert measured_error(trial, emit(scheduled(trial, best.device)), target, 1e-4) <= 1e-4


def test_the_gradient_matches_pytorch():
    torch.manual_seed(0)
    gru, x = torch.nn.GRU(4, 5).double(), torch.randn(9, 2, 4).double().requires_grad_()
    gru(x)[0].square().sum().backward()

    def reordered(parameter):  # PyTorch has the reset gate first
        reset, update, new = parameter.detach().float().chunk(3)
        return torch.cat([update, reset, new])[None].numpy()

    s, (w, r, *biases) = Sketch(), map(reordered, gru.parameters())
    given = x.detach().float().numpy()
    s.op("GRU", s.input(given), w, r, np.hstack(biases), hidden_size=5, linear_before_reset=1)
    model = kiln.compile(s.model())
    assert_close(mx.grad(lambda x: model(x).square().sum())(mx.array(given)), x.grad.numpy(), 1e-5)


def test_an_operand_of_the_wrong_shape_is_named():
    s, weight = Sketch(), np.ones((1, 2, 2), np.float32)
    s.op("RNN", s.input(np.ones((3, 1, 2), np.float32)), weight, weight, weight[0], hidden_size=2)
    with pytest.raises(kiln.ModelError, match=r"its bias is f32\[2,2\], and should be \[1, 4\]"):
        kiln.compile(s.model()).plan()
