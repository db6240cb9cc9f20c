import itertools

import mlx.core as mx
import pytest

import mlx_kiln as kiln
from mlx_kiln.compiler import tuning
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.runtime import stepping
from tests import support
from tests.codegen.test_attention import reference
from tests.support import SAME, Sketch, assert_close


def block():
    g = Sketch()
    (x, x64), (w, w64), (affine, affine64) = g.input(1, 5, 6, 8), g.weight(8, 3, 3, 8), g.weight(8)
    y = g.emit(
        "silu", g.emit("group_norm", g.conv(x, w, **SAME), affine, affine, groups=2, eps=1e-5)
    )
    normal = support.group_norm(support.conv(x64, w64, **SAME), affine64, affine64, 2, 1e-5)
    return g, y, support.silu(normal)


@pytest.mark.parametrize(
    "variants",
    [
        ["stock", "stock"],
        ["implicit_gemm", "fused"],
        ["halo", "fused"],
        ["stock", "two_pass"],
        ["fused_winograd", "fused"],
    ],
)
def test_the_fastest_candidate_wins_and_is_remembered(remembered, monkeypatch, variants):
    def noting(chooser, region, variant):
        names.append(variant.name)
        return program(chooser, region, variant)

    def race(*runs):
        winner = next(winners)
        return [
            run() and name != winner for run, name in zip(runs, names[-len(runs) :], strict=True)
        ]

    names, winners = [], iter(variants)
    program = Chooser.program
    monkeypatch.setattr(Chooser, "program", noting)
    monkeypatch.setattr(tuning, "race", race)
    g, y, expected = block()
    for _ in range(2):  # a second round of races would find no winners
        (result,), steps = g.run(y, kernels="auto", tune=True)
        assert_close(result, expected, 1e-5)
        assert [step.variant for step in steps] == variants
        assert all("timed" in step.reason for step in steps)


@pytest.mark.parametrize(
    ("options", "variant"),
    [
        ({}, "stock"),
        ({"memory_limit": "1GiB"}, "stock"),
        ({"thresholds": {"attention.score_bytes": 128}}, "chunked"),
    ],
)
def test_mlxs_attention_competes_where_its_scores_have_room(
    remembered, monkeypatch, options, variant
):
    monkeypatch.setattr(tuning, "race", lambda *runs: [3, 2, 1][: len(runs)])
    g = Sketch()
    operands, values = zip(*(g.input(1, 16, 1, 320) for _ in "qkv"), strict=True)
    y = g.emit("attention", *operands, scale=0.1, scores=g.dtype, masked_rows="nan")
    (result,), steps = g.run(y, kernels="auto", tune=True, **options)
    assert_close(result, reference(*values, 0, 0.1), 1e-5)
    assert [step.variant for step in steps] == [variant]


def test_real_timings_are_kept_by_device_and_version(remembered, capsys):
    g, y, expected = block()
    model = kiln.compile(g.graph(y), tune=True)
    assert_close(model(**g.arrays), expected, 1e-5)
    assert len(model._runner.setup.tuning) == len(remembered) == 2
    assert all("MLX 0." in key for key in remembered)
    assert "tuning step" in capsys.readouterr().err


def test_late_waits_and_a_slow_start_do_not_decide_a_race(monkeypatch):
    now, waits = [0.0], itertools.count()

    def taking(cost):
        def submit():
            now[0] += cost * (2 if now[0] < 0.05 else 1)  # the device is still speeding up

        return submit

    def wait(_):
        now[0] += 0.01 * (next(waits) % 3 > 0)

    monkeypatch.setattr(stepping.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(mx, "eval", wait)
    assert stepping.race(taking(0.001), taking(0.0011)) == pytest.approx([0.001, 0.0011])
