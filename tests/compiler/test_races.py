"""A file's doubtful kernels are raced against MLX's own, once its runs would have repaid that."""

import pytest

import mlx_kiln as kiln
from mlx_kiln.compiler import accounts, races
from tests import support
from tests.support import SAME, Sketch, assert_close, without_a_gpu


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """A race costs about as much as four runs stand to lose. It returns the rivals of each."""
    raced = []

    def times_of(region, chooser, rivals):
        raced.append([x.is_generated for x in rivals])
        return list(times_of.times)

    monkeypatch.setattr(accounts, "may_choose", lambda _: True)
    monkeypatch.setattr(accounts, "_SHELF", str(tmp_path))
    monkeypatch.setattr(races, "times_of", times_of)
    for name, value in {"_RACE_SECONDS": 0, "_STEP_SECONDS": 0, "_RACE_RUNS": 1.9}.items():
        monkeypatch.setattr(races, name, value)
    times_of.raced = raced
    return times_of


def kinds_of_runs(count, **options):
    g = Sketch()
    (x, x64), (w, w64) = g.input(1, 9, 9, 16), g.weight(16, 3, 3, 16)
    model, kinds = (
        kiln.compile(g.graph(g.emit("abs", g.conv(x, w, strides=(2, 2), **SAME))), **options),
        "",
    )
    for _ in range(count):
        assert_close(model(**g.arrays), abs(support.conv(x64, w64, strides=(2, 2), **SAME)), 1e-5)
        kinds += next(step.kind[0] for step in model.plan().steps if step.op == "conv")
    return kinds


@without_a_gpu
def test_a_kernel_that_loses_gives_way_for_good(timings):
    timings.times = 2, 1
    assert [kinds_of_runs(6), kinds_of_runs(2)] == ["gggsss", "ss"]
    assert timings.raced == [[True, False]]


@without_a_gpu
def test_a_kernel_that_wins_or_ties_is_raced_once(timings):
    timings.times = 1.02, 1
    assert [kinds_of_runs(6), kinds_of_runs(6)] == ["g" * 6] * 2
    assert len(timings.raced) == 1


@pytest.mark.parametrize("option", [{"kernels": "generated"}, {"memory_limit": "1GiB"}])
def test_the_users_wish_is_not_raced(timings, option):
    assert kinds_of_runs(6, **option) == "g" * 6
    assert not timings.raced
