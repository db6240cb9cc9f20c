"""Plans come from the rates that probes show. Here a made-up chip says how long each takes."""

from dataclasses import replace

import pytest

import mlx_kiln as kiln
from mlx_kiln.codegen.devices import DEVICES
from mlx_kiln.codegen.devices.apple_chips import Peak, Shares, apple_chip
from mlx_kiln.codegen.devices.simulator import Simulator
from mlx_kiln.codegen.work import Unit
from mlx_kiln.compiler import probes, rates
from mlx_kiln.compiler.options import Options
from mlx_kiln.errors import KernelError
from mlx_kiln.ir import DType
from mlx_kiln.runtime import targets
from tests.support import Sketch

IS_FOR_THIS_GPU = rates.is_for_this_gpu
GUESS = apple_chip("M9", Peak(40, 16.4, 546, True), Shares())
TRUTH = replace(
    apple_chip("M9", Peak(16, 6.56, 900, True), Shares(tensor_product=0.5, conv=0.4)),
    launch_seconds=4e-6,
)


def timer_of(chip, spread=1, broken=None):
    def timer(program):
        if any(work.unit is broken for step in program.steps for work in step.work):
            raise KernelError("it does not compile")
        seconds = sum(chip.seconds(step.work) for step in program.steps)
        return [seconds, *[seconds * spread] * 4]

    return lambda target, programs: timer


def figures(chip):
    products = [x for pair in chip.teraflops.values() for x in pair]
    passes = chip.gigabytes, chip.stock_gigabytes, chip.instructions, chip.launch_seconds
    return *products, *chip.tf32_teraflops.values(), *passes, *chip.host_seconds.values()


@pytest.mark.parametrize(
    ("target", "guess", "truth"),
    [
        ("metal", GUESS, TRUTH),
        ("metal", DEVICES["metal"].chips["M4 Max"], DEVICES["metal"].chips["M1 7c"]),
        ("cuda", DEVICES["cuda"].chips["H100"], DEVICES["cuda"].chips["H200"]),
    ],
)
def test_the_probes_recover_a_chips_rates(target, guess, truth):
    chip = rates.measured(DEVICES[target].under({}, guess), timer_of(truth))
    assert figures(chip) == pytest.approx(figures(truth), rel=0.05)
    assert chip.cores == pytest.approx(truth.cores, abs=1)
    assert (chip.name, chip.is_measured) == (guess.name, True)


@pytest.mark.parametrize(("slowness", "taken"), [(0.5, 1), (2, 2)])
def test_a_chain_of_launches_shows_a_slow_host_but_no_quick_one(slowness, taken):
    guess = DEVICES["cuda"].chips["H200"]
    host = {unit: slowness * x for unit, x in guess.host_seconds.items()}
    truth = replace(guess, host_seconds=host, launch_seconds=slowness * guess.launch_seconds)
    chip = rates.measured(DEVICES["cuda"].under({}, guess), timer_of(truth))
    expected = {unit: taken * x for unit, x in guess.host_seconds.items()}
    assert chip.host_seconds == pytest.approx(expected, rel=0.01)


def test_a_tensor_tile_that_does_not_build_is_not_planned_for():
    timer = timer_of(TRUTH, broken=Unit.TENSOR_TILE)
    chip = rates.measured(DEVICES["metal"].under({}, GUESS), timer)
    assert chip.is_measured
    assert not chip.has_tensor_tile


@pytest.fixture
def new_mac(monkeypatch, tmp_path):
    """The simulator as a GPU that no table has. It returns the timer of each measurement so far."""
    made = []

    def stopwatch(*arguments, spread=1):
        made.append(timer_of(TRUTH, spread)(*arguments))
        return made[-1]

    monkeypatch.setattr(rates, "is_for_this_gpu", IS_FOR_THIS_GPU)
    monkeypatch.setattr(rates, "_SHELF", str(tmp_path))
    monkeypatch.setattr(rates, "_known", {})
    monkeypatch.setattr(probes, "Stopwatch", stopwatch)
    monkeypatch.setattr(Simulator, "is_present", classmethod(lambda _: True))
    monkeypatch.setattr(Simulator, "chip_at_hand", classmethod(lambda _: GUESS))
    return made


def seconds_of_a_product(**options):
    g = Sketch(DType.f16)
    y = g.emit("matmul", g.input(1024, 1024)[0], g.input(1024, 1024)[0])
    return kiln.compile(g.graph(y), "host", **options).plan().steps[0].seconds


def expected_on(chip):
    return pytest.approx(
        chip.launch_seconds + 2**31 / chip.teraflops[Unit.STOCK_MATMUL][0] / 1e12, rel=0.01
    )


def test_the_first_plan_measures_and_later_processes_remember(new_mac):
    assert not rates.as_known(Options("host")).chip.is_measured
    assert not new_mac
    assert seconds_of_a_product() == expected_on(TRUTH)
    first = rates.as_known(Options("host"))
    rates._known.clear()
    assert seconds_of_a_product() == expected_on(TRUTH)
    assert rates.as_known(Options("host")).identity == first.identity
    assert len(new_mac) == 1


def test_nothing_is_measured_for_another_chip_or_under_a_tight_limit(new_mac):
    assert seconds_of_a_product(chip="M1") == expected_on(Simulator.chips["M1"])
    assert seconds_of_a_product(memory_limit="100MB") == expected_on(GUESS)
    assert not new_mac


def test_the_rates_of_a_busy_gpu_are_not_kept(new_mac, monkeypatch, tmp_path):
    monkeypatch.setattr(probes, "Stopwatch", timer_of(TRUTH, spread=2))
    assert seconds_of_a_product() == expected_on(GUESS)
    assert not list(tmp_path.iterdir())


def test_the_stopwatch_runs_each_kind_of_probe(monkeypatch):
    for name, value in {"_COPIED_BYTES": 2**12, "_LAUNCHES": 2, "_WARMING_SECONDS": 0}.items():
        monkeypatch.setattr(probes, name, value)
    device = DEVICES[targets.available()[0]].under({})
    programs = [
        probes.launches(device),
        *(probes.one_pass(device, x) for x in ("generated", "stock")),
    ]
    stopwatch = probes.Stopwatch(device.name, programs)
    assert [len(program.launches) for program in programs] == [2, 1, 0]
    assert [len(stopwatch(program)) for program in programs] == [probes._ROUNDS] * 3
