"""The ways in which apps spell a video network reach one form, and keep plain MLX's values."""

import mlx.core as mx
import numpy as np
import pytest
from mlx import nn

import mlx_kiln as kiln
from tests.support import Sketch, assert_close, conv

CHANNELS = 4
RANDOM = np.random.default_rng(0)
CLIP, WEIGHT, BIAS = (
    mx.array(RANDOM.normal(size=shape), mx.float32)
    for shape in ((2, 7, 5, 6, CHANNELS), (CHANNELS, 3, 3, 3, CHANNELS), (CHANNELS,))
)


def steps_of(function, *arguments):
    """The steps that do work, once the values have matched."""
    model = kiln.compile(function, kernels="stock")
    for result, expected in zip(model(*arguments), function(*arguments), strict=True):
        assert_close(result, expected, 1e-5)
    return [x for x in kiln.compile(function, "metal").plan(*arguments).steps if x.launches]


def by_taps(x, t):
    return sum(mx.conv2d(x[:, t + d], WEIGHT[:, d], padding=1) for d in range(3))


def by_windows(x, t):
    window = x[:, t : t + 3].transpose(0, 2, 3, 1, 4).flatten(3)
    return mx.conv2d(window, WEIGHT.transpose(0, 2, 3, 1, 4).flatten(3), padding=1)


@pytest.mark.parametrize("frame", [by_taps, by_windows])
@pytest.mark.parametrize(
    ("starts", "layers"), [(range(5), 1), (range(1, 5, 2), 1), ((0, 1, 3), None), ((2, 1), None)]
)
def test_evenly_spaced_frames_are_one_conv3d(frame, starts, layers):
    steps = steps_of(lambda x: [mx.stack([nn.relu(frame(x, t) + BIAS) for t in starts], 1)], CLIP)
    found = sum(step.op == "conv" for step in steps)
    assert found == layers if layers else found >= len(starts)


def test_frames_of_a_channels_first_clip_are_too():
    def layer(x):
        x = mx.concatenate([mx.zeros_like(x[:, :, :2]), x], 2).transpose(0, 2, 3, 4, 1)
        return [mx.stack([by_windows(x, t).transpose(0, 3, 1, 2) for t in range(7)], 2)]

    steps = steps_of(layer, CLIP.transpose(0, 4, 1, 2, 3))
    assert [step.op for step in steps].count("conv") == 1
    assert not any("concat" in step.ops for step in steps)


PADDINGS = {
    "zeros": (lambda x: [mx.zeros_like(x[:, :2]), x], set()),
    "zeros on both sides": (lambda x: [mx.zeros_like(x[:, :1]), x, mx.zeros_like(x[:, :1])], set()),
    "ones": (lambda x: [mx.ones_like(x[:, :2]), x], {"concat"}),
    "the first frame": (lambda x: [mx.repeat(x[:, :1], 2, 1), x], {"pad"}),
    "both ends": (lambda x: [x[:, :1], x, x[:, -1:]], {"pad"}),
    "the other ends": (lambda x: [x[:, -1:], x, x[:, :1]], {"concat"}),
}


@pytest.mark.parametrize("name", PADDINGS)
def test_frames_that_are_joined_on_may_be_padding(name):
    parts, left = PADDINGS[name]
    steps = steps_of(lambda x: [mx.conv3d(mx.concatenate(parts(mx.tanh(x)), 1), WEIGHT)], CLIP)
    assert {op for step in steps for op in step.ops} & {"concat", "pad"} == left


def test_results_that_are_joined_one_by_one_are_copied_once():
    def joined(x):
        out = mx.tanh(x)
        for turn in range(2, 6):
            out = mx.concatenate([out, mx.tanh(turn * x)], 1)
        return [out]

    assert sum(step.ops.count("concat") for step in steps_of(joined, CLIP)) == 1


@pytest.mark.parametrize("is_stacked", [True, False])
def test_a_shuffle_of_frames_is_an_index_map(is_stacked):
    def upsampler(x):
        pairs = mx.conv3d(x, mx.concatenate([WEIGHT, -WEIGHT])).transpose(0, 4, 1, 2, 3)
        pairs = pairs.reshape(2, 2, CHANNELS, 5, 3, 4)
        y = mx.stack([pairs[:, 0], pairs[:, 1]], 3) if is_stacked else mx.moveaxis(pairs, 1, 3)
        y = y.reshape(2, CHANNELS, 10, 3, 4).transpose(0, 2, 3, 4, 1).flatten(0, 1)
        return [mx.conv2d(mx.repeat(mx.repeat(y, 2, 1), 2, 2), WEIGHT[:, 0], padding=1)]

    steps_of(upsampler, CLIP)
    plan = kiln.compile(upsampler, "metal", kernels="generated").plan(CLIP)
    first, second = (step for step in plan.steps if step.launches)
    assert (first.op, second.op) == ("conv", "conv") and "by phases" in second.reason


@pytest.mark.parametrize("divides", [True, False])
def test_a_cache_is_normalised_once_into_its_own_buffer(divides):
    def chunk(x, cache):
        squares = mx.maximum((x * x).sum(-1, keepdims=True), 2.0)
        x = nn.silu((x / mx.sqrt(squares) if divides else x * mx.rsqrt(squares)) * BIAS)
        return [mx.conv3d(mx.concatenate([cache, x], 1), WEIGHT), x[:, -2:]]

    steps = steps_of(chunk, CLIP, mx.tanh(CLIP[:, :2]))
    norms = sorted(step.results for step in steps if "l2_norm" in step.ops)
    assert norms == [("f32[2,2,5,6,4]",), ("f32[2,5,5,6,4]",)]


@pytest.mark.parametrize("frames", [(2, 0), (0, 3)])
@pytest.mark.parametrize(("cut", "is_first_apart"), [(0, False), (1, False), (1, True), (2, False)])
def test_an_upsampler_that_repeats_its_edges_runs_on_the_small_clip(cut, is_first_apart, frames):
    g = Sketch()
    (x, x64), (w, w64) = g.input(*CLIP.shape), g.weight(*WEIGHT.shape)
    large = g.slice(g.emit("upsample", x, factors=(1, 2, 1, 1, 1)), 1, cut, 14 - cut)
    if is_first_apart:
        rest = g.emit("upsample", g.slice(x, 1, 1, 6), factors=(1, 2, 1, 1, 1))
        large = g.emit("concat", g.slice(x, 1, 0, 1), rest, axis=1)
    large, pads = g.emit("upsample", large, factors=(1, 1, 2, 3, 1)), [frames, (1, 1), (1, 1)]
    low, high = zip((0, 0), *pads, (0, 0), strict=True)
    padded = g.emit("pad", large, low=low, high=high, mode="edge", fill=0.0)
    (result,), (step,) = g.run(g.conv(padded, w), prefer={"conv": "implicit_gemm"})
    large64 = x64.repeat(2, 1).repeat(2, 2).repeat(3, 3)[:, cut:]
    assert_close(result, conv(np.pad(large64, [(0, 0), *pads, (0, 0)], "edge"), w64), 1e-5)
    assert "interleave" in step.ops


@pytest.mark.parametrize(
    ("stride", "second", "convs"), [(1, 2, 1), (2, 2, 1), (1, 3, 2), (2, 1, 2), (1, 0, 2)]
)
def test_a_layer_in_chunks_is_joined_if_they_meet(stride, second, convs):
    def layer(x):
        head = x[:, :4]
        chunks = [head, mx.concatenate([head[:, second:], x[:, 4:]], 1)]
        results = (mx.conv3d(y, WEIGHT, (stride, 1, 1), (0, 1, 1)) + BIAS for y in chunks)
        return [mx.concatenate(list(results), 1)]

    assert [step.op for step in steps_of(layer, CLIP)].count("conv") == convs


@pytest.mark.parametrize(("axis", "norms"), [(0, 1), (1, 2)])
def test_a_group_norm_in_chunks_is_joined_along_the_batch_alone(axis, norms):
    def layer(x, norm=nn.GroupNorm(2, CHANNELS, pytorch_compatible=True)):  # noqa: B008
        return [mx.concatenate([mx.tanh(norm(y)) for y in mx.split(x, [1], axis)], axis)]

    assert sum("group_norm" in step.ops for step in steps_of(layer, CLIP)) == norms


@pytest.mark.parametrize(("stride", "overlap", "convs"), [(1, 2, 1), (2, 2, 1), (1, 0, 2)])
def test_padded_chunks_are_joined_if_their_overlap_hides_the_padding(stride, overlap, convs):
    def layer(x):
        chunks = x[:, : 4 + overlap], x[:, 4 - overlap :]
        a, b = (mx.conv3d(y, WEIGHT, (stride, 1, 1), 1) + BIAS for y in chunks)
        return [mx.concatenate([a[:, : 4 // stride], b[:, overlap // stride :]], 1)]

    assert [step.op for step in steps_of(layer, CLIP)].count("conv") == convs


@pytest.mark.parametrize(("order", "norms"), [((0, 1), 1), ((1, 0), 2)])
def test_a_loop_over_groups_is_one_norm(order, norms):
    def standard(x, axes=(2, 3, 4, 5)):
        centred = x - x.mean(axes, keepdims=True)
        return centred / mx.sqrt((centred * centred).mean(axes, keepdims=True) + 0.1)

    def layer(x):
        first = x.transpose(0, 4, 1, 2, 3)
        groups = first.reshape(len(x), 2, -1, *first.shape[2:])
        normal = mx.concatenate([standard(groups[:, i : i + 1]) for i in order], 1)
        return [mx.conv3d(normal.reshape(first.shape).transpose(0, 2, 3, 4, 1), WEIGHT)]

    steps = steps_of(layer, CLIP)
    assert sum("group_norm" in step.ops for step in steps) == norms
    assert norms > 1 or len(steps) == 2


def test_a_cache_keeps_no_more_than_its_own_frames_alive():
    def chunk(x, cache):
        both = mx.concatenate([cache, mx.tanh(x)], 1)
        return [mx.conv3d(both, WEIGHT), both[:, -2:]]

    clip = mx.tile(CLIP, (1, 1, 16, 10, 1))
    results = [step.results for step in steps_of(chunk, clip, clip[:, :2])]
    assert ("f32[2,2,80,60,4]",) in results and ("f32[2,9,80,60,4]",) not in results


def test_a_tile_of_shuffled_channels_stays_channels_last():
    def layer(x):
        first = x.transpose(0, 4, 1, 2, 3)
        return [mx.conv3d(mx.tile(first[:, :2], (1, 2, 1, 1, 1)).transpose(0, 2, 3, 4, 1), WEIGHT)]

    assert [step.op for step in steps_of(layer, CLIP)] == ["conv"]
