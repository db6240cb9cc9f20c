"""A first call runs as it would without us while it looks small, and gets a plan if it is large."""

import gc
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_map

import mlx_kiln as kiln
from mlx_kiln.cli.workloads import WORKLOADS
from mlx_kiln.codegen.devices.apple import Apple
from mlx_kiln.compiler import accounts
from mlx_kiln.frontends.mlx.stand_ins import current_listener
from mlx_kiln.frontends.mlx.tape import Tape, primitive_counts
from mlx_kiln.model import capture, first_look, policy, prospects
from mlx_kiln.model.appraisal import Appraisal, Glance, Tally
from tests.frontends.mlx.modules import assert_same, normal, seeded
from tests.support import without_a_gpu

mx.eval(X := normal(4, 8))


@pytest.fixture(autouse=True)
def choosing(monkeypatch, tmp_path):
    monkeypatch.setattr(accounts, "may_choose", lambda _: True)
    monkeypatch.setattr(accounts, "_SHELF", str(tmp_path / "accounts"))


@pytest.fixture
def prices(monkeypatch):
    """A plan costs 8 s. It saves `each` for an op of a glance, and `read` for a graph."""
    state = SimpleNamespace(each=1, read=9)
    monkeypatch.setattr(Tally, "appraised", lambda *_: Appraisal(99, state.read, 4, 4, 0))
    monkeypatch.setattr(Glance, "appraised", lambda x: Appraisal(99, state.each * x.ops, 4, 4, 0))
    return state


def layers(count):
    each = (layer for _ in range(count) for layer in (nn.Linear(8, 8), nn.SiLU()))
    return seeded(nn.Sequential(*each))


def products(graph):
    return sum(node.op == "mlx.AddMM" for node in graph.nodes)


@mx.compile
def swiglu(gate, x):
    return nn.silu(gate) * x


def test_a_small_first_call_builds_mlxs_own_graph_and_is_not_read(monkeypatch):
    def function(x):
        return swiglu(module(x), mx.contiguous(x.T).T), nn.gelu_approx(x)

    module = layers(2)
    monkeypatch.delattr(capture, "Tape")
    ours = primitive_counts(kiln.compile(function)(X))
    assert ours == primitive_counts(function(X))
    assert sum(n for name, n in ours.items() if name.startswith("Compiled")) >= 4
    assert ours["Contiguous"] == 1


def test_a_long_small_call_is_not_read_though_it_could_be(monkeypatch):
    module = seeded(nn.Sequential(*(nn.Linear(8, 8) for _ in range(40))))
    monkeypatch.delattr(capture, "Tape")
    assert_same(kiln.compile(module)(X), module(X))


def test_a_small_first_call_that_keeps_state_is_known_to(tmp_path):
    module, past = layers(1), {}
    model = kiln.compile(lambda x: past.update(rows=module(x)) or -x)
    model(X)
    with pytest.raises(kiln.UnsupportedError, match="keeps state"):
        model.save(tmp_path / "model.kiln")


def test_a_first_call_that_turns_out_large_has_the_rest_planned(prices, counts):
    prices.each, module = 0.4, layers(12)
    model = kiln.compile(module)
    assert_same(model(X), module(X))
    assert (list(map(products, counts.plans)), counts.runs) == ([10], 1)
    assert "layers.22/AddMM" in {name for step in model.plan().steps for name in step.nodes}
    assert_same(model(X), module(X))
    assert_same(kiln.compile(module)(X), module(X))  # a later process knows from the start
    assert (list(map(products, counts.plans)), counts.runs) == ([10, 12, 12], 3)


def test_another_model_of_that_name_does_not_inherit_its_runs(prices, counts):
    prices.each = 0.4
    kiln.compile(layers(12))(X)
    prices.read = 5
    kiln.compile(layers(1))(X)
    assert counts.runs == 1


def test_what_mlx_is_left_of_a_large_call_is_not_all_held_at_once(prices, monkeypatch):
    def count_held(_):
        held.append(sum(type(x) is mx.array and x.shape == (37, 8) for x in gc.get_objects()))

    held, prices.each, prices.read = [], 0.2, 0
    monkeypatch.setattr(first_look, "submit", count_held)
    kiln.compile(layers(6))(mx.ones((37, 8)))
    assert len(held) == 4 and held == sorted(set(held), reverse=True)


def test_small_calls_add_up_until_one_is_read_and_their_runs_count(prices, counts):
    def function(x):
        heard.append(current_listener() is not None)
        return module(x)

    heard, module, prices.each, prices.read = [], layers(2), 0.3, 1.3
    model = kiln.compile(function)
    for _ in range(7):  # with its result a call has five ops, so six would repay a plan
        assert_same(model(X), module(X))
    assert (heard, counts.runs) == ([True, *[False] * 4, True, True], 1)


def test_a_loop_of_small_segments_is_read_once_they_add_up(prices, counts):
    def sample(x):
        for _ in range(16):
            mx.eval(x := module(x))
        return x

    module, prices.each = layers(1), 0.25
    assert_same(kiln.compile(sample)(X), sample(X))
    assert (len(counts.plans), counts.runs) == (1, 6)


@pytest.mark.parametrize("ops", [2, 6, 9, 13])
@pytest.mark.usefixtures("prices")
def test_results_are_right_wherever_a_call_turns_large(ops, counts, monkeypatch):
    def steps(x):
        side = nn.silu(x * 2)  # which stays lazy through a read and a yield
        y = module(x * module(x).max().item())
        yield y
        y[:2] = side[:2]
        yield module(mx.contiguous(y[::2])), mx.grad(lambda x: module(x).sum())(y)

    module = layers(2)
    monkeypatch.setattr(first_look.FirstLook, "_looks_large", lambda x: x.glance.ops >= ops)
    assert_same(list(kiln.compile(steps)(X)), list(steps(X)))
    assert counts.runs


def distances(x):
    return (x[:, None] - x).square().sum(-1)[:, :8]


BROAD = seeded(nn.Sequential(nn.Linear(8, 512), nn.Linear(512, 8)))
LARGE = {
    "a product": BROAD,
    "a reduction": distances,
    "a result": lambda x: x[:, None] * x,
    "compiled weights": mx.compile(lambda x: BROAD(x)),
    "a compiled reduction": mx.compile(distances),
    "a compiled broadcast": lambda x: swiglu(x[:, None], x)[:, 0],
}


@pytest.mark.parametrize("name", LARGE)
def test_a_first_call_that_would_pass_the_working_set_is_planned(name, counts, monkeypatch):
    def function(x):
        y = LARGE[name](nn.silu(x))
        return y if name == "a result" else nn.silu(y)

    for module in (prospects, first_look):
        monkeypatch.setattr(module, "room_on", lambda _: 2**17)
    x = normal(64, 8)
    result = kiln.compile(function)(x)
    mx.disable_compile()  # as each new kernel would take the CPU a second to build
    try:
        assert_same(result, function(x), 1e-4)
    finally:
        mx.enable_compile()
    assert counts.runs == 1


@pytest.mark.parametrize("name", ["vae-1024", "unet3d-64"])
@without_a_gpu
def test_a_glance_sees_a_plan_due_somewhat_sooner_than_a_tally(name, monkeypatch):
    def keep(device):
        looks.append(first_look.FirstLook(device))
        return looks[-1]

    def spread(shape):
        return mx.broadcast_to(mx.array(0, mx.float16), shape)

    module, x, looks = WORKLOADS[name].build(), spread(WORKLOADS[name].shape), []
    module.update(tree_map(lambda weight: spread(weight.shape), module.parameters()))
    mx.eval(module.parameters(), x)
    device = Apple.under({}, Apple.chips["M4 Max"])
    monkeypatch.setattr(policy, "FirstLook", keep)
    monkeypatch.setattr(policy.Policy, "device", device)
    monkeypatch.setattr(first_look, "_HIDDEN_SHARE", 1)
    monkeypatch.setattr(first_look, "room_on", lambda _: 2**40)
    kiln.compile(module)(x)
    mx.disable_compile()
    try:
        read = Tally(Tape([module(x)])).appraised(device)
    finally:
        mx.enable_compile()
    seen = looks[0].glance.appraised()
    assert 1 < seen.saving / read.saving < 2 and 1 < seen.peak_bytes / read.peak_bytes < 3
    assert 0.6 < (seen.planning + seen.building) / (read.planning + read.building) < 1
