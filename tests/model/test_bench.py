"""`Model.bench`. Its times are real, so only what they are times of is tested."""

import mlx.core as mx
import pytest
import torch

import mlx_kiln as kiln
from mlx_kiln.model import benchmark
from tests.support import Sketch


@pytest.fixture(autouse=True)
def few_calls(monkeypatch):
    monkeypatch.setattr(benchmark, "_MOST_CALLS", 3)


def test_a_function_stands_beside_itself_plain_and_compiled():
    def function(x, *, scale):
        return {"y": (x + mx.random.normal(x.shape)) @ x.T, "scale": scale}

    x = mx.linspace(0, 1, 64 * 64).reshape(64, 64)
    mx.random.seed(0)
    found = kiln.compile(function, precision="bfloat16").bench(x, scale=2)
    assert list(found.rows) == ["mlx-kiln", "plain", "mx.compile"]
    assert 1e-4 < found.rows["mlx-kiln"].error < 2e-2
    assert (found.rows["plain"].error, found.rows["mx.compile"].error < 1e-5) == (0, True)
    assert all(row.peak_bytes >= 2 * x.nbytes for row in found.rows.values())
    assert all(name in str(found) for name in found.rows)
    assert mx.array_equal(mx.random.normal((4,)), (mx.random.seed(0), mx.random.normal((4,)))[1])


def test_what_mx_compile_cannot_take_is_skipped_with_the_reason():
    def reading(x):
        return x @ x if x.sum().item() > 0 else x

    def counting(x):
        state[0] = state[0] + 1
        return x @ x

    state, x = [mx.array(0)], mx.ones((8, 8))
    reasons = [kiln.compile(f).bench(x).skipped["mx.compile"] for f in (reading, counting)]
    assert "eval" in reasons[0]
    assert "state" in reasons[1]
    assert state[0].item() > 3


def test_a_file_stands_beside_mlxs_own_ops():
    g = Sketch()
    y = g.emit("softmax", g.emit("matmul", g.input(9, 8)[0], g.weight(8, 8)[0]))
    found = kiln.compile(g.graph(y), kernels="generated").bench(**g.arrays)
    assert list(found.rows) == ["mlx-kiln", "plain", "mx.compile"]
    assert max(row.error for row in found.rows.values()) < 1e-5


def test_a_files_norms_stand_beside_the_layers_that_a_port_would_use(monkeypatch):
    g, used = Sketch(), []
    x, scale, shift = g.input(2, 5, 3, 8)[0], g.weight(8)[0], g.weight(8)[0]
    y = g.emit("group_norm", x, scale, shift, groups=2, eps=1e-5)
    y = g.emit("rms_norm", g.emit("layer_norm", y, shift, scale, eps=1e-3), scale, eps=1e-2)
    model, evaluate = kiln.compile(g.graph(y), kernels="generated"), mx.fast.layer_norm
    monkeypatch.setattr(mx.fast, "layer_norm", lambda *a: used.append(a[0].shape) or evaluate(*a))
    assert max(row.error for row in model.bench(**g.arrays).rows.values()) < 1e-5
    assert (2, 2, 60) in used


def test_a_pytorch_module_stands_beside_pytorch():
    found = kiln.compile(torch.nn.Linear(8, 4)).bench(torch.ones(3, 8))
    assert [(name, x.peak_bytes is None) for name, x in found.rows.items()] == [
        ("mlx-kiln", False),
        ("PyTorch", True),
    ]
    assert found.rows["mlx-kiln"].error < 1e-5
