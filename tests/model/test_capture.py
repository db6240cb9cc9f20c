"""A compiled MLX function runs its own code on every call, and few plans serve its segments."""

import contextvars
import cProfile
import gc
import threading
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.frontends.mlx.tape import Tape
from mlx_kiln.model.setup import Setup
from tests.frontends.mlx.modules import (
    Block,
    assert_same,
    checked,
    held_bytes,
    mlp,
    normal,
    ops_of,
    seeded,
)

X, ROWS = normal(1, 4, 8), normal(3, 64)
mx.eval(ZEROS := mx.zeros_like(X))
STOCK = {"kernels": "stock"}


def convolutions(graph):
    return sum(node.op == "mlx.Convolution" for node in graph.nodes)


class Stream(nn.Module):
    """A causal layer, whose last two rows are the next chunk's past."""

    def __init__(self):
        super().__init__()
        self.stem, self.layer = nn.Linear(8, 8), nn.Conv1d(8, 64, 3)
        self.head, self._past = nn.Conv1d(64, 8, 9, padding=4), None

    def __call__(self, x, past):
        x = nn.silu(x)
        x = mx.concatenate([past.get("rows", mx.zeros_like(x[:, :2])), x], 1)
        past["rows"] = x[:, -2:]
        return self.head(self.layer(x))

    def chunks(self, clip):
        past = {}
        for start in range(0, clip.shape[1], 32):
            yield self(clip[:, start : start + 32], past)

    def decode(self, clip):
        clip, past, parts = -clip, {}, []
        for start in range(0, clip.shape[1], 32):
            parts.append(self(clip[:, start : start + 32], past))
            mx.async_eval(parts[-1])
            gc.collect(0)
        return mx.tanh(mx.concatenate(parts, 1))


def test_a_loop_over_chunks_has_two_plans_for_every_length(counts):
    module = seeded(Stream())
    compiled = kiln.compile(module.decode, **STOCK)
    for chunks in (3, 5, 4):
        clip = normal(1, 32 * chunks, 8)
        assert_same(compiled(clip), module.decode(clip))
    assert list(map(convolutions, counts.plans)) == [2, 2] and counts.runs == 12


def test_no_graph_is_read_while_one_of_its_scalars_is_being_computed(monkeypatch):
    """That can crash the exporter. Only a scalar that is ready gets merged with an equal one."""
    counted, make, state = [], Tape.__init__, {}

    def count(tape, *arguments, **named):
        make(tape, *arguments, **named)
        counted.append(sum(not leaf.ndim for leaf in tape.leaves.values()))

    def function(x):
        return mx.tanh(x * state.pop("factor")) * 2

    large, x = normal(1500, 1500), normal(8, 8)
    compiled = kiln.compile(function, **STOCK)
    monkeypatch.setattr(Tape, "__init__", count)
    for _ in range(2):  # the second call knows its graph, and so reads it at once
        counted.clear()
        state["factor"] = mx.maximum((large @ large @ large).sum() * 0, 2)
        mx.async_eval(state)
        assert_same(compiled(x), mx.tanh(x * 2) * 2)
    assert counted == [1]


def test_a_generator_is_compiled_up_to_each_yield_and_keeps_its_protocol(counts):
    module, clip, events = seeded(Stream()), normal(1, 128, 8), []
    assert_same(list(kiln.compile(module.chunks, **STOCK)(clip)), list(module.chunks(clip)))
    assert (len(counts.plans), counts.runs) == (2, 4)

    def scaling(x):
        try:
            factor = yield x + 1
            try:
                yield x * factor
            except KeyError:
                return (yield x - 1)
        finally:
            events.append("closed")

    generator = kiln.compile(scaling)(X)
    steps = [next(generator), generator.send(3.0), generator.throw(KeyError())]
    assert_same(steps, [X + 1, X * 3, X - 1])
    with pytest.raises(StopIteration, match="done"):
        generator.send("done")
    next(generator := kiln.compile(scaling)(X)), generator.close()
    assert events == ["closed"] * 2


GLOBAL_PAST = {}


@pytest.mark.parametrize("where", ["argument", "module", "closure", "global", "in place"])
def test_state_is_a_result_of_one_plan_and_an_input_of_the_next(where, counts):
    def stepper():
        module, past, ring = seeded(Stream()), {}, mx.zeros((1, 2, 8))
        module._past = {}
        GLOBAL_PAST.clear()

        def in_place(x):
            y = module(x, held := {"rows": ring * 1})
            ring[:] = held["rows"]
            return y

        return {
            "argument": lambda x, given: module(x, given),
            "module": lambda x, _: module(x, module._past),
            "closure": lambda x, _: module(x, past),
            "global": lambda x, _: module(x, GLOBAL_PAST),
            "in place": lambda x, _: in_place(x),
        }[where]

    runs = []
    for wrap in (lambda f: f, lambda f: kiln.compile(f, **STOCK)):
        mx.random.seed(0)
        step, given = wrap(stepper()), {}
        runs.append([step(normal(1, 4, 8, seed=i), given) for i in range(8)])
    assert_same(*runs)
    assert len(counts.plans) <= 2 and counts.runs == 8


def test_state_that_cannot_be_found_drags_a_short_history(counts):
    def stepper():
        hidden = contextvars.ContextVar("state", default=X)
        return lambda x: hidden.set(mx.tanh(hidden.get() + x)) and hidden.get() * 2

    plain, compiled = stepper(), kiln.compile(stepper(), **STOCK)
    for _ in range(30):
        assert_same(compiled(X), plain(X))
    assert len(counts.plans) <= 6


NUMBERS = {
    "a scale": lambda x, t: x * (t / 2) + 1,
    "a scale that meets a constant": lambda x, t: mx.maximum(x, 0) * t + 2,
    "an entry of a table": lambda x, t: x * mx.linspace(1, 2, 9)[t],
    "a window": lambda x, t: mx.exp(x)[:, :, t : t + 2] + x[:, :, :2],
    "a frame": lambda x, t: mx.exp(x[:, :, -t]),
    "a range": lambda x, t: x + mx.arange(t, t + 8),
    "a fill": lambda x, t: mx.pad(x, 1, constant_values=t),
    "a write": lambda x, t: (y := x + 1).__setitem__(np.s_[..., t : t + 1], x[..., :1]) or y,
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_becomes_an_input(name, counts):
    compiled = kiln.compile(NUMBERS[name], **STOCK)
    for t in (2, 0, 1, 3, 2, 6, 5, 0):
        assert_same(compiled(X, t), NUMBERS[name](X, t))
    assert len(counts.plans) <= 3 and counts.runs == 8


def test_a_step_that_is_embedded_is_an_input_from_the_start(counts):
    def denoise(x, t, config):
        step = mx.broadcast_to(config.guidance, (1,))[:, None] * config.sigmas[t]
        return x * mx.sin(step * mx.arange(8))

    compiled = kiln.compile(denoise, **STOCK)
    for guidance in (1.0, 3.5):
        config = SimpleNamespace(guidance=guidance, sigmas=mx.linspace(1, 0, 4))
        for t in range(4):
            assert_same(compiled(X, t, config), denoise(X, t, config))
    assert len(counts.plans) == 1


def test_numbers_that_are_equal_by_chance_are_not_tied_and_zeros_keep_their_sign():
    compiled = kiln.compile(function := lambda x, a, b: x * a + b / (x * a), **STOCK)
    for a, b in [(2.0, 2.0), (3.0, 3.0), (3.0, 2.0), (0.0, 1.0), (-0.0, 1.0), (4.0, 4.0)]:
        np.testing.assert_allclose(compiled(X, a, b), function(X, a, b), 1e-6)


READS = {
    "item": lambda y: y.max().item(),
    "list": lambda y: y.tolist()[0][0],
    "bool": lambda y: 2.0 if y.sum() > 0 else 3.0,
    "loop": lambda y: max(map(float, y[0, :3])),
    "numpy": lambda y: float(np.asarray(y).max()),
    "text": lambda y: float(f"{y.max():.2f}"),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_ends_a_segment(name, counts):
    module = mlp()
    checked(lambda x: module(x * READS[name](module(x))), ROWS, tolerance=1e-4, **STOCK)
    assert counts.runs == 2


def test_a_read_that_cannot_be_caught_is_still_right():
    module = mlp()
    checked(lambda x: module(x * memoryview(module(x))[0, 0]), ROWS, **STOCK)


def test_reading_sizes_does_not_cut_the_work_around_it(counts):
    def tower(x, grid):
        for _ in range(3):
            x = mx.concatenate(mx.split(module(x), (grid[:1] + 0).tolist())[::-1])
        return x

    module = mlp()
    checked(tower, ROWS, mx.array([1, 2]), **STOCK)
    assert counts.runs == 1


def test_layers_that_are_evaluated_in_turn_share_their_plans(counts):
    def forward(x):
        for layer in layers:
            mx.eval(x := x + layer(x))
        return x

    layers = [seeded(nn.Linear(64, 64), seed) for seed in range(6)]
    compiled = checked(forward, ROWS, **STOCK)
    assert_same(compiled(ROWS), forward(ROWS))
    assert (len(counts.plans), counts.runs) == (2, 12)


@pytest.mark.parametrize("steps", [0, 5])
def test_earlier_draws_are_no_part_of_a_segment(steps, counts):
    def sample(x):
        for _ in range(steps):
            mx.eval(x := noisy(x))
        return noisy(x)

    def noisy(x):
        return module(x) + mx.random.uniform(shape=x.shape)

    module, runs = mlp(), []
    for function in (sample, kiln.compile(sample, **STOCK)):
        mx.random.seed(0)
        for unused_layers in range(4):
            for _ in range(unused_layers):
                nn.Linear(4, 4)
            runs.append(function(ROWS))
    assert_same(runs[4:], runs[:4])
    assert len(counts.plans) == 1


def test_a_training_step_follows_plain_mlx_with_few_plans(counts):
    def trainer():
        mx.random.seed(0)
        module, optimiser = mlp(), mlx.optimizers.Adam(1e-2)
        gradient = nn.value_and_grad(module, lambda x: module(x).square().mean())

        def step(x):
            loss, slopes = gradient(x)
            optimiser.update(module, slopes)
            return loss

        return step

    plain, compiled = trainer(), kiln.compile(trainer(), **STOCK)
    assert_same([compiled(ROWS) for _ in range(8)], [plain(ROWS) for _ in range(8)], 1e-3)
    assert len(counts.plans) <= 4 and counts.runs == 8


def with_own_gradient(function):
    custom = mx.custom_function(function)
    custom.vjp(lambda primal, cotangent, output: cotangent)
    return custom


doubled = with_own_gradient(lambda x: 2 * x)


class Opaque(nn.Module):
    def __call__(self, x):
        return (~(x * 9).astype(mx.int32)).astype(x.dtype)


@pytest.mark.parametrize(
    "middle",
    [doubled, Opaque(), lambda x: x + mx.linalg.eigvalsh(x @ x.T, stream=mx.cpu)[:, None]],
    ids=["own gradient", "in a module", "no converter"],
)
@pytest.mark.filterwarnings("ignore::mlx_kiln.FallbackWarning")
def test_the_work_around_what_cannot_be_imported_is_compiled(middle, counts):
    module = nn.Sequential(mlp(), middle, nn.Sequential(nn.Linear(64, 32)))
    compiled = checked(module, ROWS, **STOCK)
    assert_same(compiled(ROWS), module(ROWS))
    nodes = {name for step in compiled.plan().steps for name in step.nodes}
    assert {"layers.0.layers.0/AddMM", "layers.2.layers.0/AddMM"} <= nodes


def test_one_warning_names_a_real_share_that_is_left_to_mlx_and_a_slight_one_has_none():
    module = mlp()
    compiled = kiln.compile(lambda x: with_own_gradient(module)(x) + 1, **STOCK)
    with pytest.warns(kiln.FallbackWarning, match="CustomTransforms.*test_capture.py") as caught:
        for x in (ROWS, ROWS + 1, ROWS[:2]):
            assert_same(compiled(x), module(x) + 1)
    assert len(caught) == 1
    checked(lambda x: module(x) * doubled(x[0, :1]), ROWS, **STOCK)


def test_weights_that_are_still_on_disk_are_loaded_and_unused_ones_are_not(tmp_path, counts):
    module = nn.Module()
    module.used, module.idle = mlp(), nn.Linear(1024, 1024)
    module.save_weights(path := str(tmp_path / "weights.safetensors"))
    module.load_weights(path)
    before = held_bytes()
    checked(lambda x: module.used(x), ROWS, **STOCK)
    assert counts.runs == 1 and held_bytes() - before < 2**20


def test_a_dropped_argument_and_an_old_checkpoint_are_not_held():
    class Request:
        def __init__(self):
            self.picture = normal(512, 512)

    mx.eval((layer := nn.Linear(512, 512)).parameters())
    compiled, before = kiln.compile(lambda r: layer(r.picture), **STOCK), held_bytes()
    for _ in range(3):
        mx.eval(compiled(Request()))
    layer.weight = -layer.weight
    mx.eval(layer.weight)
    assert held_bytes() - before < 2**18


def test_what_the_code_drops_is_gone_when_it_next_evaluates():
    def function(x):
        held.append(held_bytes())
        parts.pop("encoder")
        mx.eval(X)
        held.append(held_bytes())
        return -x

    parts, held = {"encoder": [normal(512, 512)]}, []
    mx.eval(parts)
    kiln.compile(function, **STOCK)(X)
    assert held[0] - held[1] >= 2**20


def test_another_threads_changes_and_arrays_are_left_alone(monkeypatch):
    """It assigns to the state while the plan that computes that state is being made."""
    state, theirs, compiled = {}, [], Setup.compiled

    def other():
        state["total"][()] = ZEROS
        theirs.append(mx.arange(3) + 1)
        assert theirs[0].tolist() == [1, 2, 3]

    def planning(*arguments):
        (thread := threading.Thread(target=other)).start()
        thread.join()
        return compiled(*arguments)

    def step(x):
        state["total"] = x + 1
        return state["total"] * 2

    monkeypatch.setattr(Setup, "compiled", planning)
    assert_same(kiln.compile(step, **STOCK)(X), 2 * X + 2)
    assert not state["total"].any() and theirs


@pytest.mark.parametrize("is_on", [True, False])
def test_mlx_is_left_as_it_was_also_after_an_error(is_on):
    def state():
        traces = []
        function = mx.compile(lambda x: traces.append(1) or -x)
        function(X), function(X)
        return len(traces), dict(vars(mx)), dict(vars(mx.array)), dict(vars(Block)), np.array

    block = seeded(Block())
    (mx.enable_compile if is_on else mx.disable_compile)()
    try:
        before = state()
        with pytest.raises(ZeroDivisionError):
            kiln.compile(lambda x: block(x) + 1 / 0)(normal(1, 2, 2, 8))
        assert state() == before
    finally:
        mx.enable_compile()


def test_names_do_not_depend_on_a_profiler():
    with cProfile.Profile():
        compiled = checked(nn.Sequential(mlp(), nn.Softmax()), ROWS, **STOCK)
    assert any(x.startswith("layers.1/") for step in compiled.plan().steps for x in step.nodes)


def test_a_contiguous_copy_costs_a_plan_nothing():
    assert "pad" not in ops_of(checked(lambda x: mx.exp(mx.contiguous(x.T)), X))


def test_a_checkpoint_is_compiled_as_its_function():
    assert "exp" in ops_of(checked(lambda x: mx.checkpoint(mx.exp)(x) + 1, X))


def test_reading_a_very_long_chain_does_not_overflow_the_stack():
    x = X
    for _ in range(80_000):
        x = -x
    assert len(Tape([x]).primitives) >= 80_000
