"""A plan that starts before the call's graph has been read never changes a result."""

import mlx.core as mx
import pytest
from mlx import nn

import mlx_kiln as kiln
from tests.support import assert_close


def draws(count):
    return [mx.random.normal((4, 4), key=mx.random.key(seed)) for seed in range(count)]


def test_a_recurring_plan_runs_once_and_before_the_code(counts):
    runs_so_far = []

    def function(x, y):
        runs_so_far.append(counts.runs)
        return y @ mx.tanh(x)

    model = kiln.compile(function)
    for x, y in zip(draws(5), draws(5)[::-1], strict=True):
        assert_close(model(x, y), y @ mx.tanh(x), 1e-5)
    assert (runs_so_far, counts.runs) == ([0, 1, 3, 4, 5], 5)


def swapped(state, x, y):
    return y, x


def assigned(state, x, y):
    mx.eval(other := y * 3)
    x[()] = other
    return x, y


def reweighted(state, x, y):
    state.layer.bias = state.layer.bias + 1
    mx.eval(state.layer.bias)
    return x, y


def rescaled(state, x, y):
    state.scale = 3.0
    return x, y


def extended(state, x, y):
    return mx.exp(x), y


@pytest.mark.parametrize("change", [swapped, assigned, reweighted, rescaled, extended])
def test_a_call_that_breaks_the_habit_is_still_right(change):
    class State:
        def __init__(self):
            mx.random.seed(0)
            self.layer, self.scale, self.is_changed = nn.Linear(4, 4), 2.0, False

        def function(self, x, y):
            x, y = change(self, x, y) if self.is_changed else (x, y)
            return self.layer(x) @ y * self.scale

    ours, own = State(), State()
    model = kiln.compile(ours.function)
    for ours.is_changed in (False, False, False, True, False, True):
        own.is_changed = ours.is_changed
        assert_close(model(*draws(2)), own.function(*draws(2)), 1e-5)


def test_wrong_guesses_become_rare(counts):
    model, (x,) = kiln.compile(lambda x, is_odd: x @ x if is_odd else x @ x.T), draws(1)
    for call in range(30):
        is_odd = bool(call // 3 % 2)
        assert_close(model(x, is_odd), x @ x if is_odd else x @ x.T, 1e-5)
    assert counts.runs == 31


def test_progress_is_told_only_of_runs_that_are_used():
    told = []
    model = kiln.compile(
        lambda x, n: x @ x if n < 3 else x @ x.T, progress=lambda *x: told.append(x)
    )
    for number in range(4):
        model(*draws(1), number)
    assert told == [(1, 1)] * 4
