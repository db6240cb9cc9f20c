"""Any range of rows, built by an op's rule, equals those rows of the op on whole operands."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_kiln.ir import DType
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.rows import Rows, all_rows, part_of
from mlx_kiln.ir.verify import verify
from mlx_kiln.passes.splitting.split import Splitter
from mlx_kiln.passes.splitting.streams import one_by_one
from mlx_kiln.passes.splitting.sweeps import Sweeps, divided
from tests.support import Sketch, assert_close


def image(s, *shape):
    return s.input(*(shape or (2, 7, 5, 3)))[0]


def conv(taps=3, **attrs):
    return lambda s: s.conv(image(s), s.weight(4, taps, 2, 3)[0], **attrs)


def unary(op, **attrs):
    return lambda s: s.emit(op, image(s), **attrs)


def resample(s):
    indices = s.constant(s.random.integers(0, 2, (2, 9)) + np.arange(9) * 5 // 8, DType.i32)
    return s.emit("resample", image(s), indices, s.weight(2, 9)[0], axes=(1,))


def attention(*mask):
    def make(s):
        operands = [image(s, 1, n, 2, 4) for n in (7, 5, 5)] + [image(s, *mask)]
        return s.emit("attention", *operands, scale=0.5, scores=DType.f32, masked_rows="nan")

    return make


PADS = {"low": (0, 3, 1, 0), "high": (0, 4, 0, 0), "fill": 2.0}
OPS = {
    "conv": conv(low=(1, 1), high=(1, 0)),
    "wide conv": conv(5, low=(2, 0), high=(3, 1)),
    "strided conv": conv(strides=(2, 1), low=(0, 0), high=(1, 0)),
    "padded strided conv": conv(3, strides=(3, 2), low=(2, 1), high=(2, 1)),
    "dilated conv": conv(dilations=(2, 1), low=(2, 0), high=(4, 0)),
    "pool": unary("pool", how="max", window=(3, 2), strides=(2, 1), dilations=(1, 2)),
    **{f"{x} pad": unary("pad", mode=x, **PADS) for x in ("constant", "edge", "reflect")},
    "upsample": unary("upsample", factors=(1, 3, 2, 1)),
    "interleave": lambda s: s.emit(
        "interleave", image(s, 2, 5, 4, 12), shifts=((0, 1, 1), (0, 1)), sizes=(11, 6)
    ),
    "slice": unary("slice", axis=1, start=1, count=3, step=2),
    "transpose": unary("transpose", perm=(0, 3, 1, 2)),
    "flatten": unary("reshape", shape=(2, 35, 3)),
    "unflatten": lambda s: s.reshape(image(s, 2, 12, 3), (2, 4, 3, 3)),
    "regroup": lambda s: s.reshape(image(s, 1, 6, 4, 3), (1, 4, 6, 3)),
    "broadcast": lambda s: s.emit("broadcast", image(s, 7, 1, 3), shape=(2, 7, 5, 3)),
    "add": lambda s: s.emit("add", image(s), image(s, 7, 1, 3)),
    "concat": lambda s: s.emit("concat", image(s), image(s, 2, 7, 5, 2), axis=3),
    "take": lambda s: s.emit("take", image(s), s.constant([6, 0, 3, 3, 1], DType.i32), axis=1),
    "wrapping take": lambda s: s.emit(
        "take", image(s), s.constant(np.arange(-2, 10) % 7, DType.i32), axis=1
    ),
    "concat of rows": lambda s: s.emit("concat", image(s, 2, 1, 5, 3), image(s), image(s), axis=1),
    "frames": lambda s: s.emit("frames", image(s, 2, 23, 2), length=5, hop=3),
    "overlap_add": lambda s: s.emit("overlap_add", image(s, 2, 6, 7), hop=3),
    "fft": lambda s: s.emit("fft", image(s, 2, 7, 5, 2), inverse=False),
    "resample": resample,
    "sample": lambda s: s.emit(
        "sample", image(s, 2, 6, 4, 2), image(s), mode="linear", padding="zeros", align_corners=True
    ),
    "reduce": unary("reduce", how="mean", axes=(2, 3)),
    "softmax": unary("softmax"),
    "matmul": lambda s: s.emit("matmul", image(s), image(s, 7, 3, 4)),
    "attention": attention(1, 2, 7, 5),
    "attention with one mask": attention(1, 1, 1, 5),
    "group_norm": lambda s: s.emit(
        "group_norm", image(s, 2, 7, 5, 4), s.weight(4)[0], s.weight(4)[0], groups=2, eps=1e-5
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_strips_along_every_axis_that_a_rule_takes_make_the_whole(name):
    sketch = Sketch()
    y = OPS[name](sketch)
    graph = sketch.graph(sketch.emit("neg", y))  # since a view alone is never divided
    inputs = list(map(mx.array, sketch.arrays.values()))
    axes = [axis for axis in range(y.rank) if part_of(y, all_rows(y, axis))]
    assert 1 in axes
    for axis, count in itertools.product(axes, (2, 3, y.size)):
        sweeps = Sweeps(graph, prefers_outermost=True, output_axis=axis)
        assert sweeps.axes[y] == axis
        streams = one_by_one(sweeps.in_order(), lambda _, n=count: n)
        split = Splitter(sweeps, streams).run()
        verify(split)
        assert len(split.outputs) > 2
        assert_close(evaluate(split, inputs)[-1], evaluate(graph, inputs)[0], 1e-6)


def test_a_strip_reads_exactly_its_halo():
    y = conv(low=(1, 0), high=(1, 0))(Sketch())
    reads = [part_of(y, rows).reads[0] for rows in divided(all_rows(y, 1), 3)]
    assert reads == [Rows(1, 0, 3), Rows(1, 1, 5), Rows(1, 3, 7)]


@pytest.mark.parametrize(
    "make",
    [
        conv(1, low=(1, 0), high=(0, 0)),
        unary("slice", axis=1, start=6, count=7, step=-1),
        unary("cumulative", how="sum", axis=1, exclusive=False, reverse=False),
        unary("reshape", shape=(2, 5, 7, 3)),
    ],
)
def test_what_is_not_local_has_no_part(make):
    assert part_of(make(Sketch()), Rows(1, 0, 2)) is None
