"""Spellings that would each store a copy, and what is left of them."""

import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.ir import DType
from tests import support
from tests.support import SAME, Sketch, assert_close


def gathered_by_grid(rows, columns):
    """As GatherND is given a grid that is too large to fold: broadcast, stacked and checked."""
    g, shape = Sketch(), (len(rows), len(columns), 1)
    x, x64 = g.input(rows.max() + 1, columns.max() + 1, 2)
    grids = (
        g.constant(v.reshape(s), DType.i64) for v, s in ((rows, (-1, 1, 1)), (columns, (-1, 1)))
    )
    stack = g.emit("concat", *(g.emit("broadcast", grid, shape=shape) for grid in grids), axis=2)
    row, column = (
        g.emit(
            "checked_index", g.reshape(g.slice(stack, 2, i, 1), shape[:2]), size=x.shape[i], user=""
        )
        for i in range(2)
    )
    flat = g.emit("add", g.emit("mul", row, g.scalar(x.shape[1], row)), column)
    return g, g.emit("take", g.reshape(x, (x.size // 2, 2)), flat, axis=0), x64[rows][:, columns]


@pytest.mark.parametrize("repeats", [True, False])
def test_a_grid_that_only_repeats_is_an_upsample(repeats):
    rows, columns = np.arange(540) // 3, np.arange(500) // 2
    columns[7] += not repeats
    g, y, expected = gathered_by_grid(rows, columns)
    (result,), (step,) = g.run(y)
    assert_close(result, expected, 0)
    assert step.ops[-1] == ("upsample" if repeats else "take")


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("split", "perm"),
    [((4, 2, 3), (0, 1, 4, 2, 5, 3)), ((2, 3, 4), (0, 3, 4, 1, 5, 2))],
    ids=["channels outermost", "phases outermost"],
)
def test_a_pixel_shuffle_is_gathered_by_the_next_convolution(split, perm, is_shared):
    g = Sketch()
    (x, x64), (first, first64) = g.input(2, 5, 7, 4), g.weight(24, 3, 3, 4)
    (bias, bias64), (second, second64) = g.weight(24), g.weight(8, 3, 3, 4)
    h = g.emit("silu", g.emit("add", g.conv(x, first, **SAME), bias))
    moved = g.transpose(g.reshape(g.channels_first(h), (2, *split, 5, 7)), perm)
    y = g.conv(g.channels_last(g.reshape(moved, (2, 4, 10, 21))), second, **SAME)
    (result, *_), steps = g.run(y, *[h] * is_shared)

    h64 = support.silu(support.conv(x64, first64, **SAME) + bias64)
    moved64 = np.moveaxis(h64, 3, 1).reshape(2, *split, 5, 7).transpose(perm).reshape(2, 4, 10, 21)
    assert_close(result, support.conv(np.moveaxis(moved64, 1, 3), second64, **SAME), 1e-5)
    copies = is_shared and split[0] == 4  # the channels are wanted in both orders
    assert [step.op for step in steps] == ["conv", *["transpose"] * copies, "conv"]


def test_a_roll_and_a_partition_into_windows_are_one_pass():
    g = Sketch(DType.f16)
    x, x64 = g.input(2, 28, 42, 120)
    rolled = g.emit("concat", g.slice(x, 1, 3, 25), g.slice(x, 1, 0, 3), axis=1)
    split, perm, windows = (2, 4, 7, 6, 7, 120), (0, 1, 3, 2, 4, 5), (48, 49, 120)
    y = g.reshape(g.transpose(g.reshape(rolled, split), perm), windows)
    (result,), (step,) = g.run(y, kernels="auto")
    assert_close(result, np.roll(x64, -3, 1).reshape(split).transpose(perm).reshape(windows), 0)
    assert (step.kind, step.launches) == ("generated", 1)


def test_a_picture_is_narrowed_and_made_channels_last_in_one_pass():
    g = Sketch()
    (x, x64), (w, w64) = g.input(1, 3, 300, 300), g.weight(8, 3, 3, 3)
    y = g.conv(g.channels_last(x), w, strides=(8, 8))
    (result,), (first, *_) = g.run(y, kernels="auto", precision="mixed")
    assert_close(result, support.conv(np.moveaxis(x64, 1, 3), w64, strides=(8, 8)), 2e-3)
    assert (first.kind, first.ops) == ("generated", ("transpose", "cast"))


@pytest.mark.parametrize(("reader", "copies"), [("conv", 1), ("matmul", 0)])
def test_a_plan_counts_the_copy_of_a_transposed_operand(reader, copies):
    g = Sketch()
    x = g.channels_last(g.input(1, 16, 20, 20)[0])
    y = (
        g.conv(x, g.weight(8, 3, 3, 16)[0])
        if reader == "conv"
        else g.emit("matmul", x, g.weight(16, 8)[0])
    )
    moved, _ = kiln.compile(g.graph(y)).plan().steps
    assert (moved.op, moved.launches) == ("transpose", copies)
    assert moved.bytes_moved == 2 * copies * x.type.nbytes


def test_a_norm_between_casts_stays_in_half():
    g = Sketch(DType.f16)
    (x, x64), (gain, gain64) = g.input(5, 24, deviation=3000), g.weight(24)
    normal = g.emit("l2_norm", g.cast(x, DType.f32), g.full((24,), 1, DType.f32), eps=1e-12)
    (y,), (step,) = g.run(g.emit("mul", g.cast(normal, DType.f16), gain))
    assert_close(y, x64 / np.linalg.norm(x64, axis=1, keepdims=True) * gain64, 1e-3)
    assert step.ops == ("l2_norm",)


def test_a_concat_is_widened_as_it_is_read():
    g = Sketch(DType.f16)
    joined = g.emit("concat", *(g.emit("silu", g.input(3, 8)[0]) for _ in range(2)), axis=1)
    (step,) = kiln.compile(g.graph(g.emit("exp", g.cast(joined, DType.f32)))).plan().steps[-1:]
    assert step.ops == ("silu", "silu", "concat", "cast", "exp")


@pytest.mark.parametrize(("stride", "low"), [(1, 0), (2, 0), (1, 1)])
def test_a_one_tap_layer_runs_before_an_upsample(stride, low):
    g, attrs = Sketch(), {"strides": (1, stride), "low": (low, 0)}
    (x, x64), (w, w64), (bias, bias64) = g.input(2, 3, 5, 4), g.weight(8, 1, 1, 4), g.weight(8)
    gain = g.emit("add", g.conv(g.emit("upsample", x, factors=(1, 2, 3, 1)), w, **attrs), bias)
    other, other64 = g.input(*gain.shape)
    (y,), steps = g.run(g.emit("mul", other, gain))
    gain64 = support.conv(x64.repeat(2, 1).repeat(3, 2), w64, **attrs) + bias64
    assert_close(y, other64 * gain64, 1e-5)
    assert (steps[0].results == ("f32[2,3,5,8]",)) == (stride == 1 and not low)


@pytest.mark.parametrize("how", ["max", "min", "sum"])
def test_any_and_all_store_no_integers(how):
    g = Sketch()
    flags = np.array([[0, 0, 0], [0, 1, 1], [1, 1, 1]], bool)
    y = g.emit("reduce", g.cast(g.given(flags)[0], DType.i64), how=how, axes=(1,))
    (result,), steps = g.run(y)
    assert_close(result, getattr(flags, how)(1, keepdims=True), 0)
    assert any("i64[3,3]" in step.results for step in steps) == (how == "sum")


@pytest.mark.parametrize("is_shuffle", [False, True])
def test_merging_heads_is_no_pixel_shuffle(is_shuffle):
    g = Sketch()
    x, x64 = g.input(2, 3, 20) if is_shuffle else g.input(2, 3, 5, 4)
    y = g.reshape(g.transpose(g.reshape(x, (2, 3, 5, 4)), (0, 2, 1, 3)), (2, 5, 12))
    (result,), steps = g.run(g.emit("abs", y))
    assert_close(result, abs(x64).reshape(2, 3, 5, 4).swapaxes(1, 2).reshape(2, 5, 12), 0)
    assert any("interleave" in step.ops for step in steps) == is_shuffle


@pytest.mark.parametrize("count", [20, 22, 32, 49])
def test_a_dense_block_of_many_layers_leaves_no_concat_to_mlx(count):
    g = Sketch()
    parts, parts64 = zip(*(g.input(1, 3, 5, 4) for _ in range(count + 1)), strict=True)
    outputs, expected = [], []
    for n in (count, count + 1):
        (scale, scale64), (shift, shift64) = g.weight(4 * n), g.weight(4 * n)
        x = g.emit("add", g.emit("mul", g.emit("concat", *parts[:n], axis=3), scale), shift)
        w, w64 = g.weight(8, 1, 1, 4 * n)
        outputs.append(g.conv(g.emit("abs", x), w))
        expected.append(support.conv(abs(np.concatenate(parts64[:n], 3) * scale64 + shift64), w64))
    results, steps = g.run(*outputs, kernels=support.KERNELS)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, 1e-5)
    assert [step.kind for step in steps] == ["generated"] * (2 + (count + 1) // 16)
