"""Builds small IR graphs, runs them compiled, and measures them against float64 references."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.ir import Builder, DType, Graph, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.types import to_numpy
from mlx_kiln.ir.verify import verify
from mlx_kiln.passes.pipeline import NORMALISING, run_passes
from mlx_kiln.runtime import targets

ROUNDING = {DType.f32: 1e-5, DType.f16: 1e-3, DType.bf16: 8e-3}
"""Of the largest value: half an ulp of the result, and as much again for what precedes it."""

without_a_gpu = pytest.mark.skipif(
    targets.available() != ["host"], reason="it expects the primitives or the plan of `host`"
)
KERNELS = "generated" if targets.available()[0] == "cuda" else "auto"
"""For toy sizes that Metal's plans generate, and NVIDIA's may leave to a library."""
SAME = {"low": (1, 1), "high": (1, 1)}
"""The padding with which a 3x3 convolution keeps an image's size."""

EVERYTHING = 2**40
FUSED = {"group_norm.fused_elements": EVERYTHING}
TWO_PASS = {"group_norm.fused_elements": 0}
NO_WINOGRAD = {"conv.winograd_channels": EVERYTHING}
"""For tests of memory on small graphs, which on CUDA its product's workspace would dwarf."""


class Sketch(Builder):
    """A graph under construction, with a seeded value for each input."""

    def __init__(self, dtype=DType.f32, seed=0):
        super().__init__()
        self.dtype, self.random = dtype, np.random.default_rng(seed)
        self.inputs, self.arrays = [], {}

    def draw(self, shape, mean=0.0, deviation=1.0):
        return self.random.normal(mean, deviation, shape).astype(self.dtype.numpy)

    def given(self, array):
        """A new input, and its value in float64."""
        name = f"x{len(self.inputs)}"
        self.inputs.append(input_node(name, TensorType(DType.of(array), array.shape)))
        self.arrays[name] = array
        return self.inputs[-1], array.astype(np.float64)

    def input(self, *shape, **distribution):
        return self.given(self.draw(shape, **distribution))

    def weight(self, *shape, **distribution):
        array = self.draw(shape, **distribution)
        return self.constant(array, self.dtype), array.astype(np.float64)

    def conv(self, x, weight, **attrs):
        ones, zeros = (1,) * (x.rank - 2), (0,) * (x.rank - 2)
        plain = {"strides": ones, "dilations": ones, "low": zeros, "high": zeros, "groups": 1}
        return self.emit("conv", x, weight, **{**plain, "dtype": x.dtype, **attrs})

    def graph(self, *outputs):
        graph = Graph(tuple(self.inputs), outputs, tuple(f"y{i}" for i in range(len(outputs))))
        verify(graph)
        return graph

    def run(self, *outputs, kernels="generated", prefer=None, **options):
        """The outputs in float64, and the steps that do work. `prefer` names a variant by op."""
        model = kiln.compile(self.graph(*outputs), kernels=kernels, **options)
        model._runner.setup.experience.pinned.update(prefer or {})
        results = [as_float64(array) for array in model.run(self.arrays).values()]
        return results, [step for step in model.plan().steps if step.launches]


def optimise(graph, device, disable=(), observe=lambda record: None):
    """Every pass, with no splitting between them."""
    normalised = run_passes(NORMALISING, graph, device.settings, disable, observe)
    return Chooser(device, disable).steps(normalised, observe)


def interpreted(graph, inputs):
    """By the ops' meanings, in full float32 on any device."""
    with targets.running_on(targets.available()[0]):
        outputs = evaluate(graph, inputs)
        mx.eval(outputs)
    return outputs


def gradient_of_squares(graph, first, *others):
    """Of the first output's sum of squares by the first input, in the same way."""
    with targets.running_on(targets.available()[0]):
        gradient = mx.grad(lambda x: mx.square(evaluate(graph, [x, *others])[0]).sum())(first)
        mx.eval(gradient)
    return gradient


def as_float64(array):
    return (to_numpy(array) if isinstance(array, mx.array) else np.asarray(array)).astype(
        np.float64
    )


def assert_close(result, expected, tolerance):
    """The largest error is at most `tolerance` of the largest value."""
    result, expected = as_float64(result), as_float64(expected)
    assert result.shape == expected.shape
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * largest)


def silu(x):
    return x / (1 + np.exp(-x))


def group_norm(x, scale, shift, groups, eps):
    grouped = x.reshape(x.shape[0], -1, groups, x.shape[-1] // groups)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    normal = centred / np.sqrt(np.square(centred).mean((1, 3), keepdims=True) + eps)
    return normal.reshape(x.shape) * scale + shift


def conv(x, weight, strides=None, dilations=None, low=None, high=None):
    """Channels-last, tap by tap."""
    rank = x.ndim - 2
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    x = np.pad(x, [(0, 0), *zip(low or (0,) * rank, high or (0,) * rank, strict=True), (0, 0)])
    spans = np.array(x.shape[1:-1], int) - (np.array(weight.shape[1:-1], int) - 1) * dilations
    total = 0
    for tap in np.ndindex(weight.shape[1:-1]):
        along = zip(tap, dilations, spans, strides, strict=True)
        window = [slice(int(t * gap), int(t * gap + span), step) for t, gap, span, step in along]
        total = total + x[:, *window] @ weight[:, *tap].T
    return total
