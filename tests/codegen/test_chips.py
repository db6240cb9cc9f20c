"""Which chip a plan is made for, and how well the cost model knows Apple's."""

import platform
import statistics
from itertools import pairwise

import mlx.core as mx
import pytest

import mlx_kiln as kiln
from benchmarks import mac_timings
from mlx_kiln.codegen.devices.apple import Apple
from mlx_kiln.codegen.devices.apple_chips import Shares
from mlx_kiln.codegen.work import Unit
from mlx_kiln.ir import DType
from tests.support import Sketch


def product():
    g = Sketch(DType.f16)
    return g.graph(g.emit("matmul", g.input(2048, 512)[0], g.input(512, 2048)[0]))


def mac(monkeypatch, name, architecture, macos):
    info = {"device_name": f"Apple {name}", "architecture": architecture}
    monkeypatch.setattr(mx, "device_info", lambda _: info)
    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, (), "arm64"))
    return Apple.chip_at_hand()


def test_a_plan_is_priced_for_the_chip_that_is_named():
    names = ("M2", "M2 Pro", "M2 Max 30c", "M2 Max", "M2 Ultra")
    plans = [kiln.compile(product(), chip=name).plan() for name in names]
    times = [sum(step.seconds for step in plan.steps) for plan in plans]
    assert tuple(plan.chip for plan in plans) == names
    assert all(slower > 1.2 * faster for slower, faster in pairwise(times))


def test_a_chip_picks_its_target():
    assert kiln.compile(product(), chip="H200").plan().target == "cuda"
    with pytest.raises(kiln.InputError, match=r"chip must be one of M1, .*M5 Pro.*; not 'H200'"):
        kiln.compile(product(), target="metal", chip="H200")


@pytest.mark.parametrize(
    ("name", "architecture", "macos", "reaches"),
    [
        ("M5 Pro", "applegpu_g17s", "26.2", True),
        ("M5", "applegpu_g17g", "27.0.1", True),
        ("M5", "applegpu_g17g", "26.1", False),
        ("M4 Max", "applegpu_g16s", "26.3", False),
        ("A18 Pro", "applegpu_g17p", "26.2", False),
        ("M7 Ultra", "applegpu_g19d", "28", True),
        ("Paravirtual device", "air64_v27", "26.2", False),
    ],
)
def test_tensor_units_follow_the_generation_and_the_system(
    monkeypatch, name, architecture, macos, reaches
):
    chip = mac(monkeypatch, name, architecture, macos)
    half, wide = chip.teraflops[Unit.STOCK_MATMUL]
    assert chip.name == name
    assert (chip.has_tensor_tile, half > 2 * wide, bool(chip.tf32_teraflops)) == (reaches,) * 3


def test_the_model_predicts_timings_that_it_was_not_fitted_to():
    errors = [abs(x.error(Shares(), mac_timings.WAIT_MS)) for x in mac_timings.HELD_OUT]
    assert len(errors) > 25
    assert statistics.median(errors) < 0.2


@pytest.mark.slow
def test_the_shares_are_those_that_the_timings_give():
    shares, wait_ms = mac_timings.fit(mac_timings.FITTED)
    assert (*shares, wait_ms) == pytest.approx((*Shares(), mac_timings.WAIT_MS), abs=0.02)
