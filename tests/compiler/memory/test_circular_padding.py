"""Rows that come from the far side of an image do not keep it from being made in strips."""

import numpy as np
import pytest

import mlx_kiln as kiln
from tests.frontends.onnx.support import Sketch, assert_same, onnxruntime_outputs
from tests.support import NO_WINOGRAD

SIZE, CHANNELS = 128, 16
IMAGE_BYTES = SIZE * SIZE * CHANNELS * 4


def by_pad(s, x, width):
    return s.op("Pad", x, np.array([0, 0, width, width] * 2), mode="wrap")


def by_slices(s, x, width):
    for axis in (3, 2):
        ends = (s.op("Slice", x, [a], [b], [axis]) for a, b in ((-width, SIZE), (0, width)))
        x = s.op("Concat", next(ends), x, next(ends), axis=axis)
    return x


def by_gather(s, x, width):
    for axis in (2, 3):
        x = s.op("Gather", x, np.arange(-width, SIZE + width) % SIZE, axis=axis)
    return x


def by_roll(s, x, width):
    halves = s.op("Split", x, [SIZE - 5, 5], axis=2, outputs=2)
    return s.op("Pad", s.op("Concat", *halves[::-1], axis=2), np.array([0, 0, width, width] * 2))


@pytest.mark.parametrize(
    ("padded", "width"), [(by_pad, 1), (by_slices, 1), (by_slices, 2), (by_gather, 2), (by_roll, 1)]
)
def test_a_limit_below_one_activation_is_met(padded, width):
    s, random, taps = Sketch(), np.random.default_rng(0), 2 * width + 1
    x = s.input(random.normal(size=(1, 1, SIZE, SIZE)).astype(np.float32))
    for outputs, inputs in ((CHANNELS, 1), (CHANNELS, CHANNELS), (1, CHANNELS)):
        weight = random.normal(size=(outputs, inputs, taps, taps)).astype(np.float32)
        x = s.op("Conv", padded(s, x, width), weight)
        x = s.op("Relu", x) if outputs > 1 else x
    model = kiln.compile(s.model(), memory_limit=IMAGE_BYTES, thresholds=NO_WINOGRAD)
    assert model.plan().peak_bytes <= IMAGE_BYTES
    results = [np.array(y) for y in model.run(s.feeds).values()]
    assert_same(results, onnxruntime_outputs(s.model(), s.feeds))
