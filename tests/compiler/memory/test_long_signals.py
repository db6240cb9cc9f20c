"""An STFT and its inverse are made some frames at a time, and need no table of indices."""

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_kiln as kiln
from tests.frontends.onnx.support import Sketch, assert_same, onnxruntime_outputs
from tests.support import assert_close

LENGTH, HOP = 512, 128


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(LENGTH))
        self.register_buffer("gains", torch.linspace(2, 0, LENGTH // 2 + 1)[:, None, None])

    def forward(self, x):
        spectrum = torch.stft(x, LENGTH, HOP, window=self.window, return_complex=True)
        spectrum = torch.view_as_complex(torch.view_as_real(spectrum) * self.gains)
        return torch.istft(spectrum, LENGTH, HOP, window=self.window)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("signals") / "filter.onnx"
    shapes = ({1: torch.export.Dim.AUTO},)
    torch.onnx.export(
        Filter().eval(), (torch.zeros(1, 4096),), path, dynamo=True, dynamic_shapes=shapes
    )
    return path


def test_strips_of_frames_match_pytorch(exported):
    x, limit = np.random.default_rng(0).normal(size=(1, 200_000)).astype(np.float32), 12 * 2**20
    assert kiln.compile(exported).plan({"x": x.shape}).peak_bytes > 2 * limit
    y = kiln.compile(exported, memory_limit=limit)(x)
    assert_close(y, Filter().double()(torch.from_numpy(x).double()).numpy(), 1e-5)


def test_ten_minutes_are_planned_within_512_mib(exported):
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    plan = kiln.compile(exported, memory_limit="512MiB").plan({"x": (1, 600 * 16_000)})
    assert plan.peak_bytes <= 2**29
    assert mx.get_peak_memory() - before < 2**25  # the indices alone would take 300 MB


def windows(start, frames, hop, length):
    return start + hop * np.arange(frames)[:, None] + np.arange(length)


def swapped(table):
    table[[3, 4]] = table[[4, 3]]
    return table


TABLES = {
    "overlapping": (windows(0, 80, 16, 64), True),
    "ragged, and late": (windows(7, 90, 20, 50), True),
    "with gaps": (windows(3, 130, 40, 32), True),
    "out of order": (swapped(windows(0, 80, 16, 64)), False),
    "dilated": (2 * windows(0, 80, 16, 64), False),
}


def ops_run(s):
    """The ops of the plan, once its results have matched onnxruntime's."""
    model = kiln.compile(s.model())
    results = [np.array(y) for y in model.run(s.feeds).values()]
    assert_same(results, onnxruntime_outputs(s.model(), s.feeds))
    return {step["op"] for step in model.plan().to_dict()["steps"]}


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("name", TABLES)
def test_only_a_scatter_through_windows_is_an_overlap_add(name):
    s, (table, slides) = Sketch(), TABLES[name]
    x, updates = s.input(noise(5300, 2, 3)), s.input(noise(*table.shape, 2, 3))
    s.op("ScatterND", x, table[..., None], updates, reduction="add")
    assert ("overlap_add" in ops_run(s)) == slides


@pytest.mark.parametrize("name", TABLES)
def test_only_a_gather_through_windows_is_frames(name):
    s, (table, slides) = Sketch(), TABLES[name]
    s.op("Gather", s.input(noise(2, 5300, 3)), table, axis=1)
    assert ("frames" in ops_run(s)) == slides


def test_the_gradient_matches_pytorch(exported):
    given = noise(1, 4096)
    x = torch.from_numpy(given).double().requires_grad_()
    Filter().double()(x).square().sum().backward()
    model = kiln.compile(exported)
    assert_close(mx.grad(lambda x: model(x).square().sum())(mx.array(given)), x.grad.numpy(), 1e-5)
