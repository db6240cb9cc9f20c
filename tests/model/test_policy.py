"""Who runs an MLX call: MLX until a plan is repaid, and then whichever is timed to be faster.

The simulator stands in for a GPU, with made-up prices and a clock that the tests move.
"""

import gc
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx import nn

import mlx_kiln as kiln
from mlx_kiln.codegen.devices.apple import Apple
from mlx_kiln.compiler import accounts
from mlx_kiln.frontends.mlx.stand_ins import current_listener
from mlx_kiln.frontends.mlx.tape import Tape
from mlx_kiln.model import capture, policy, prospects
from mlx_kiln.model.appraisal import Appraisal, Tally
from mlx_kiln.model.segment_ports import SegmentPort
from tests.support import assert_close


@pytest.fixture
def world(monkeypatch, tmp_path, counts):
    """A plan costs 4.5 of its savings, and 1 from the disk. `log` says who ran each call."""
    state = SimpleNamespace(plan_seconds=0.01, plain_seconds=0.02, now=0, reads=0, counts=counts)
    state.price = Appraisal(seconds=2, saving=1, planning=2, building=2.5, peak_bytes=0)

    def function(x, *_):
        state.reads += current_listener() is not None
        return mx.tanh(x @ x.T) * 2

    def log(model, *sizes):
        letters = ""
        for size in sizes:
            x, runs = mx.ones((size, 8)) / 4, counts.runs
            assert_close(model(x), mx.tanh(x @ x.T) * 2, 1e-5)
            letters += "P" if counts.runs > runs else "m"
        return letters

    def clock():
        has_plan_run, state.runs = counts.runs > getattr(state, "runs", 0), counts.runs
        state.now += state.plan_seconds if has_plan_run else state.plain_seconds
        return state.now

    state.function, state.log = function, log
    monkeypatch.setattr(accounts, "may_choose", lambda _: True)
    monkeypatch.setattr(accounts, "_SHELF", str(tmp_path / "accounts"))
    monkeypatch.setattr(Tally, "appraised", lambda *_: state.price)
    monkeypatch.setattr(policy, "perf_counter", clock)
    return state


def test_mlx_runs_a_call_until_its_savings_would_repay_a_plan(world):
    model = kiln.compile(world.function)
    assert world.log(model, *[8] * 4) == "mmmm"
    assert (world.reads, world.counts.plans) == (1, [])
    assert world.log(model, *[8] * 10) == "P" + "PPP" + "mmm" + "PPP"
    plan = model.plan()
    assert plan.runs
    assert "The plan runs: a call took 10 ms with it, and 20 ms on MLX." in str(plan)


def test_a_first_call_that_repays_its_plan_gets_one(world):
    world.price = world.price._replace(saving=5, seconds=9)
    assert world.log(kiln.compile(world.function), *[8] * 8) == "P" * 8  # and no race is needed


def test_sizes_that_are_seen_once_are_neither_planned_nor_read(world):
    assert world.log(kiln.compile(world.function), *range(20, 40)) == "m" * 20
    assert (world.reads, world.counts.plans) == (1, [])


def test_a_call_that_is_far_from_repaying_a_plan_gets_no_outline(world, monkeypatch):
    monkeypatch.delattr(capture, "outline_of")
    assert world.log(kiln.compile(world.function), 8) == "m"


def test_a_first_call_that_mlx_runs_keeps_no_intermediate_value(world, monkeypatch):
    def count_held(_):
        held.append(sum(type(x) is mx.array and x.shape == (37, 8) for x in gc.get_objects()))

    held = []
    monkeypatch.setattr(capture, "submit", count_held)
    kiln.compile(nn.Sequential(*[nn.RMSNorm(8) for _ in range(16)]))(mx.ones((37, 8)))
    assert 2 <= max(held) <= 4  # the argument and the result, and a second handle on each


def test_a_far_larger_call_is_read_and_a_recurring_size_keeps_its_count(world):
    model = kiln.compile(world.function)
    assert (world.log(model, 8, 64), world.reads) == ("mm", 2)
    assert world.log(model, *[65] * 5) == "mmmmP"


def test_a_plan_that_loses_is_let_go_and_later_processes_know(world):
    world.price, world.plan_seconds = world.price._replace(seconds=0.04), 0.03
    model = kiln.compile(world.function)
    model.plan(mx.ones((8, 8)))
    assert world.log(model, *[8] * 10) == "P" + "PPP" + "m" * 6
    assert not model._runner.source_graphs()
    plan = model.plan()
    assert not plan.runs
    assert "MLX runs in its place: a call took 30 ms with it, and 20 ms on MLX" in str(plan)
    assert world.log(model, 8) + world.log(kiln.compile(world.function), *[8] * 9) == "m" * 10


def test_a_plan_that_lost_on_a_busy_machine_gets_another_race(world, monkeypatch):
    monkeypatch.setattr(prospects, "_RETRIAL", 1)
    model, world.plan_seconds, world.plain_seconds = kiln.compile(world.function), 3, 2
    assert world.log(model, *[8] * 9) == "mmmm" + "P" + "Pm" + "mm"
    world.plan_seconds = 1
    assert world.log(model, *[8] * 8) == "mm" + "P" + "Pm" + "PPP"


@pytest.fixture
def ports(world, monkeypatch):
    """Half of a plan's saving is `mx.compile`'s too. `log` has a "c" for a call that it ran."""
    world.price, run, log = world.price._replace(chained=0.5), SegmentPort.run, world.log
    ported = []

    def porting(*arguments):
        ported.append(True)
        world.now += world.port_seconds - world.plain_seconds
        return run(*arguments)

    def with_ports(model, *sizes):
        letters = ""
        for size in sizes:
            letter = log(model, size)
            letters += "c" if ported else letter
            ported.clear()
        return letters

    monkeypatch.setattr(SegmentPort, "run", porting)
    world.log, world.plan_seconds = with_ports, 0.015


@pytest.mark.usefixtures("ports")
def test_mx_compile_takes_a_graph_that_it_runs_fastest(world):
    model, world.port_seconds = kiln.compile(world.function), 0.012
    assert world.log(model, *[8] * 18) == "mmmm" + "PPPP" + "mmm" + "cccc" + "ccc"
    assert not model._runner.source_graphs()
    plan = model.plan()
    assert not plan.runs
    assert plan.why == "a call took 15 ms with it, and 20 ms on MLX and 12 ms under mx.compile"
    world.counts.plans.clear()
    assert world.log(kiln.compile(world.function), *[8] * 4) == "mccc"  # a later process
    assert not world.counts.plans


@pytest.mark.usefixtures("ports")
def test_a_plan_that_lost_to_mx_compile_is_made_before_it_is_timed_again(world, monkeypatch):
    model, world.port_seconds = kiln.compile(world.function), 0.012
    assert world.log(model, *[8] * 16).endswith("ccccc")
    monkeypatch.setattr(prospects, "_RETRIAL", 0.1)
    assert world.log(model, *[8] * 5) == "P" + "PPP" + "m"


@pytest.mark.usefixtures("ports")
def test_a_plan_that_beats_mx_compile_stays(world):
    model, world.port_seconds = kiln.compile(world.function), 0.017
    assert world.log(model, *[8] * 18) == "mmmm" + "PPPP" + "mmm" + "cccc" + "PPP"


@pytest.mark.usefixtures("ports")
def test_mx_compile_is_not_raced_if_it_cannot_come_near(world):
    world.plan_seconds = 0.005
    assert "c" not in world.log(kiln.compile(world.function), *[8] * 18)


def test_a_saving_that_reading_the_graph_would_eat_is_none(world):
    world.price = world.price._replace(saving=9, reading=9)
    assert world.log(kiln.compile(world.function), *[8] * 6) == "m" * 6


@pytest.mark.usefixtures("ports")
def test_mx_compile_is_not_raced_if_reading_would_eat_its_gain(world):
    world.price = world.price._replace(reading=0.006)
    assert world.log(kiln.compile(world.function), *[8] * 14) == "mmmm" + "PPPP" + "mmm" + "PPP"


def test_inside_a_gradient_sizes_must_recur_after_the_first_two(world):
    model = kiln.compile(world.function)
    for size in (3, 4, 5, 6, 7):
        x = mx.ones((size, 8)) / 4
        ours, own = (mx.grad(lambda x, f=f: f(x).sum())(x) for f in (model, world.function))
        assert_close(ours, own, 1e-5)
    assert len(model._runner._differentiated.segments.graphs()) == 2


def test_long_calls_are_timed_once_each(world):
    world.plan_seconds, world.plain_seconds = 1, 2
    assert world.log(kiln.compile(world.function), *[8] * 10) == "mmmm" + "P" + "Pm" + "PPP"


def test_mlxs_first_call_is_not_taken_for_its_speed(world):
    model, world.plan_seconds = kiln.compile(world.function), 1.5
    model.plan(mx.ones((8, 8)))
    world.plain_seconds = 9  # it builds its kernels
    assert world.log(model, 8, 8, 8) == "PPm"
    world.plain_seconds = 1
    assert world.log(model, 8, 8, 8) == "mmm"


def test_earlier_processes_count(world):
    runs = [world.log(kiln.compile(world.function), 8, 8) for _ in range(4)]
    assert runs == ["mm", "mm", "PP", "PP"]


def test_processes_too_short_to_repay_loading_a_plan_never_make_one(world):
    world.price = world.price._replace(saving=0.6)
    assert {world.log(kiln.compile(world.function), 8) for _ in range(12)} == {"m"}


def test_a_graph_that_keeps_changing_is_never_planned(world):
    cache = [mx.ones((1, 8))]

    def step(x):
        world.reads += current_listener() is not None
        cache[0] = mx.concatenate([cache[0], x])
        return mx.softmax(x @ cache[0].T)

    model = kiln.compile(step)
    for length in range(2, 22):
        assert_close(model(mx.ones((1, 8))), mx.full((1, length), 1 / length), 1e-6)
    assert (world.reads, world.counts.plans) == (5, [])


def test_a_loop_within_one_call_repays_as_it_goes(world):
    def sample(x):
        for _ in range(8):
            mx.eval(x := mx.tanh(x @ x))
            yield x

    x = mx.eye(8) / 2
    assert_close(list(kiln.compile(sample)(x))[-1], list(sample(x))[-1], 1e-5)
    assert world.counts.runs == 4


def test_memory_needs_the_plan_at_once_and_allows_no_race(world):
    world.price, world.plan_seconds = world.price._replace(peak_bytes=2**60, seconds=0), 1
    model = kiln.compile(world.function)
    assert world.log(model, *[8] * 6) == "P" * 6
    assert "MLX would take about" in model.plan().why


@pytest.mark.parametrize(
    "option",
    [
        {"precision": "mixed"},
        {"kernels": "generated"},
        {"numerics": "torch-arm64"},
        {"memory_limit": "1GiB"},
        {"progress": lambda done, total: None},
        {"dump_dir": "dump"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_is_never_left_to_mlx(world, option, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    model = kiln.compile(world.function, **option)
    mx.eval(model(mx.ones((8, 8))))
    assert world.counts.runs == 1
    assert model.plan().why == f"`{next(iter(option))}` asks for it"


@pytest.mark.filterwarnings("ignore:.*cannot run under mx.compile")
@pytest.mark.parametrize(("saving", "plans"), [(0.5, 0), (1, 1)])
def test_under_mx_compile_only_a_sure_gain_is_planned(world, saving, plans, tmp_path):
    world.price, x = world.price._replace(saving=saving), mx.ones((8, 8)) / 4
    mx.export_function(str(tmp_path / "f.mlxfn"), kiln.compile(world.function), x)  # a trace
    assert len(world.counts.plans) == plans


def test_a_call_that_mlx_ran_can_be_saved(world, tmp_path):
    model = kiln.compile(layer := nn.Linear(8, 4))
    model(mx.ones((2, 8)))
    model(x := mx.ones((3, 8)))
    model.save(tmp_path / "layer.kiln")
    assert world.counts.runs == 0
    assert_close(kiln.compile(tmp_path / "layer.kiln")(x), layer(x), 1e-5)


def appraisal_of(function, *shape):
    x = mx.broadcast_to(mx.array(1, mx.float16), shape)
    mx.eval(x)
    return Tally(Tape([function(x)])).appraised(Apple.under({}, Apple.chips["M4 Max"]))


def test_an_appraisal_prices_products_passes_and_memory():
    product = appraisal_of(lambda x: x @ x, 4096, 4096)
    assert product.seconds == pytest.approx(2 * 4096**3 / 12e12, rel=0.2)
    assert product.saving == 0
    passes = appraisal_of(lambda x: mx.softmax(mx.exp(x) * 2, -1), 4096, 4096)
    assert passes.seconds == pytest.approx(2.5 * 2**26 / 400e9, rel=0.2)
    assert 0.5 < passes.saving / passes.seconds < 1
    assert 2**26 <= passes.peak_bytes <= 2**28
