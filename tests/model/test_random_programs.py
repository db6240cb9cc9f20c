"""Random programs that keep state give the same results and state, compiled and plain."""

import queue
import threading
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_kiln as kiln
from tests.frontends.mlx.modules import assert_same, normal, seeded


def on_another_thread(work):
    (thread := threading.Thread(target=work)).start()
    thread.join()


def layer(s, x):
    return mx.tanh(s.layer(x))


def cache(s, x):
    joined = mx.concatenate([s.cache[0], x])
    s.cache[0] = joined[-2:] * 0.5
    return joined[: len(x)]


def ring(s, x):
    s.ring[s.count % 4] = x[0]
    return x + s.ring.mean(0)


def total(s, x):
    s.layer.bias += x.mean(0) * 0.1
    return x


def counter(s, x):
    s.count += 1
    return x * (s.count % 3) + 0.25 * s.count


def phase(s, x):
    s.phase += 0.5
    return x + mx.array(np.sin(s.phase), mx.float32)


def branch(s, x):
    s.log.append(is_high := bool(x.mean() > 0.123))
    return x - 1 if is_high else x * 0.5


def evaluate(s, x):
    mx.eval(x := x + 1)
    return x


def noise(s, x):
    return x + 0.1 * mx.random.normal(x.shape)


def window(s, x):
    return x * s.table[s.count % 5 : s.count % 5 + 3]


def alias(s, x):
    s.kept = y = x * 2
    y += 1
    return y


def loader(s, x):
    def load():
        mx.eval(weight := mx.full((4, 4), 0.1 * (len(s.log) % 3)))
        s.layer.weight = weight
        s.jobs.put(s.count)

    before = s.layer(x)
    on_another_thread(load)
    return before + s.layer(x)


STATEMENTS = [layer, cache, ring, total, counter, phase, branch, evaluate, noise, window]
STATEMENTS += [alias, loader]


def outcome(program, where, wrap):
    mx.random.seed(0)
    state = SimpleNamespace(layer=seeded(nn.Linear(4, 4)), count=0, log=[], jobs=queue.Queue())
    state.cache, state.ring, state.table = [mx.zeros((2, 4))], mx.zeros((4, 4)), normal(8, 4)
    state.phase, state.kept = np.zeros(4), None
    mx.eval(state.layer.parameters())

    def function(x, s=None):
        for statement in program:
            x = statement(s or state, x)
        return x

    step, arguments = wrap(function), [state] * (where == "argument")
    results = [step(normal(3, 4, seed=i % 3), *arguments) for i in range(5)]
    arrays = [state.layer.parameters(), state.cache, state.ring, state.kept, mx.random.uniform()]
    return results, arrays, [state.count, state.log, state.phase.tolist(), list(state.jobs.queue)]


@settings(max_examples=40 * settings().max_examples)
@given(
    st.lists(st.sampled_from(STATEMENTS), min_size=2, max_size=7),
    st.sampled_from(["argument", "closure"]),
)
def test_results_and_state_are_those_of_plain_mlx(program, where):
    compiled = outcome(program, where, lambda f: kiln.compile(f, kernels="stock"))
    assert_same(compiled, outcome(program, where, lambda f: f), 1e-4)
