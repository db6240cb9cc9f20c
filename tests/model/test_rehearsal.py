"""`plan` runs an MLX function's code to find its segments, and runs none of them."""

import mlx.core as mx
import mlx.nn as nn

import mlx_kiln as kiln
from mlx_kiln.frontends.mlx.tape import Tape
from tests.frontends.mlx.modules import (
    assert_same,
    normal,
    seeded,
)
from tests.model.test_capture import STOCK, Stream


def test_plan_shows_each_segment_and_a_call_then_needs_no_other(counts):
    module, clip = seeded(Stream()), normal(1, 96, 8)
    compiled = kiln.compile(module.decode, **STOCK)
    plan = compiled.plan(clip.shape)
    assert (plan.stages, len(counts.plans), counts.runs) == (3, 2, 0)
    assert plan.weight_bytes < 1.1 * sum(x.nbytes for _, x in nn.utils.tree_flatten(module))
    assert_same(compiled(clip), module.decode(clip))
    assert (len(counts.plans), counts.runs) == (2, 3)


def test_plan_reads_a_long_loop_in_linear_time(counts, monkeypatch):
    read, make = [], Tape.__init__
    monkeypatch.setattr(Tape, "__init__", lambda *x: make(*x) or read.append(len(x[0].primitives)))
    module, totals = seeded(Stream()), []
    for chunks in (20, 200):
        compiled, clip = kiln.compile(module.decode, **STOCK), normal(1, 32 * chunks, 8)
        assert compiled.plan(clip).stages >= chunks
        totals.append(sum(read) - sum(totals))
    assert totals[1] < 10 * totals[0]
    planned = len(counts.plans)
    assert_same(compiled(clip), module.decode(clip))
    assert len(counts.plans) == planned


def test_plan_sees_a_late_turn_that_differs_and_leaves_the_right_state(counts):
    early, late, kept = normal(64, 64) / 8, normal(64, 2, 64, seed=1) / 8, []

    def sample(x):
        for turn in range(16):
            x = mx.tanh(x @ early if turn < 14 else (x @ late.flatten(1))[:, ::2])
            mx.eval(x)
        kept.append(x)

    compiled, x = kiln.compile(sample, **STOCK), normal(64, 64, seed=2)
    assert (compiled.plan(x).stages, len(counts.plans)) == (16, 2)
    sample(x)
    assert_same(*kept)


def test_plan_reads_a_loop_whose_turns_each_hold_a_slight_result(counts):
    layer, kept = seeded(nn.Linear(64, 64)), []

    def loop(x):
        for _ in range(20):
            scaled = x * 0.5
            x = mx.tile(mx.tanh(layer(scaled[:32])), (2, 1))
            mx.eval(x)
            kept.append(scaled)

    x = normal(64, 64)
    assert kiln.compile(loop, **STOCK).plan(x).stages == 20
    loop(x)
    assert_same(kept[:20], kept[20:])


def test_plan_counts_the_weights_of_a_loops_late_turns():
    filters = [normal(96, 3, 3, 96, seed=seed) / 30 for seed in range(11)]

    def loop(x):
        for weight in filters:
            mx.eval(x := mx.tanh(mx.conv2d(x, weight, padding=1)))
        return x

    plan = kiln.compile(loop, **STOCK).plan(normal(1, 4, 4, 96))
    assert plan.weight_bytes >= sum(x.nbytes for x in filters)
