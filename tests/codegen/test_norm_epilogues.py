"""A norm over channels in the step of the convolution before it, against float64 NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_kiln.ir import DType
from tests import support
from tests.support import TWO_PASS, Sketch, assert_close

VARIANTS = ["fused_winograd", "fused_winograd_shallow", "fused_winograd_deep"]


def layer(g, x, x64, outputs=None):
    pads, channels = dict.fromkeys(("low", "high"), (1,) * (x.rank - 2)), x.shape[-1]
    shape = (outputs or channels, *(3,) * (x.rank - 2), channels)
    w, w64 = g.weight(*shape, deviation=np.prod(shape[1:]) ** -0.5)
    return g.conv(x, w, **pads), support.conv(x64, w64, **pads)


def activated(g, x, x64, norm="rms_norm", eps=0.5):
    gain, gain64 = g.weight(x.shape[-1])
    squares = np.square(x64).sum(-1, keepdims=True)
    is_rms = norm == "rms_norm"
    divisor = np.sqrt(squares / x.shape[-1] + eps) if is_rms else np.maximum(np.sqrt(squares), eps)
    return g.emit("silu", g.emit(norm, x, gain, eps=eps)), support.silu(x64 / divisor * gain64)


def checked_steps(g, pairs, variant="fused_winograd", tolerance=2e-5, thresholds=None):
    outputs, expected = zip(*pairs, strict=True)
    results, steps = g.run(*outputs, prefer={"conv": variant}, thresholds=thresholds or TWO_PASS)
    for result, values in zip(results, expected, strict=True):
        assert_close(result, values, tolerance)
    return steps


@pytest.mark.parametrize("norm", ["rms_norm", "l2_norm"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_one_step_stores_the_residual_the_next_operand_and_the_cache(variant, norm):
    g = Sketch()
    x, x64 = g.input(2, 5, 6, 9, 12)
    y, y64 = layer(g, x, x64)
    y, y64 = g.emit("add", y, x), y64 + x64
    h, h64 = activated(g, y, y64, norm, eps=4.0)
    pairs = [(y, y64), (g.slice(h, 1, 3, 2), h64[:, 3:]), layer(g, h, h64)]
    first, second = checked_steps(g, pairs, variant)
    assert first.variant == variant and "silu" in first.ops
    assert (len(first.results), len(second.results)) == (3, 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(DType.f16, 4e-3), (DType.bf16, 1e-2)], ids=str)
def test_an_operand_that_only_the_norm_reads_is_never_stored(dtype, tolerance):
    g = Sketch(dtype)
    pair = activated(g, *layer(g, *g.input(1, 9, 10, 16, deviation=300), outputs=96))
    (step,) = checked_steps(g, [pair], tolerance=tolerance)
    assert len(step.results) == 1


@settings(max_examples=8)
@given(data=st.data())
def test_any_sizes_and_slices(data):
    g, sizes = Sketch(), data.draw(st.lists(st.integers(2, 7), min_size=1, max_size=3))
    variant = data.draw(st.sampled_from(VARIANTS[: 3 if len(sizes) == 3 else 1]))
    outputs = data.draw(st.sampled_from([1, 3, 10, 66, 130, 520]))
    y, y64 = layer(g, *g.input(data.draw(st.integers(1, 2)), *sizes, 4), outputs)
    pairs = []
    for _ in range(2):
        axis = data.draw(st.integers(0, y.rank - 2))
        start = data.draw(st.integers(0, y.shape[axis] - 1))
        count = data.draw(st.integers(1, y.shape[axis] - start))
        part64 = np.take(y64, range(start, start + count), axis)
        pairs.append(activated(g, g.slice(y, axis, start, count), part64))
    checked_steps(g, pairs, variant)


def test_norms_that_differ_share_no_factor():
    g = Sketch()
    y = layer(g, *g.input(1, 6, 7, 8))
    checked_steps(g, [activated(g, *y, eps=eps) for eps in (0.1, 3.0)])


def test_a_gate_that_comes_from_the_layer_makes_no_cycle():
    g = Sketch()
    y = layer(g, *g.input(1, 6, 7, 8))
    (h, h64), (gate, gate64) = activated(g, *y), layer(g, *y)
    checked_steps(g, [(g.emit("mul", h, gate), h64 * gate64)])


def test_a_group_norm_after_it_gets_the_moments_of_the_right_value():
    g = Sketch()
    h, h64 = activated(g, *layer(g, *g.input(1, 6, 7, 8)))
    gain, gain64 = g.weight(8)
    y = g.emit("group_norm", h, gain, gain, groups=2, eps=0.1)
    checked_steps(g, [(y, support.group_norm(h64, gain64, gain64, 2, 0.1))])


def test_a_stream_carries_the_activation_and_takes_no_pass_for_the_norm():
    g = Sketch()
    pair = layer(g, *activated(g, *layer(g, *g.input(1, 40, 4, 4, 2), outputs=16)), outputs=2)
    steps = checked_steps(g, [pair], thresholds={"memory.slab_bytes": 2**13})
    assert max(step.turns for step in steps) > 1
    assert {step.op for step in steps if "silu" in step.ops} == {"conv"}
