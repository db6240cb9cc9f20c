"""Random graphs mean the same after the passes, and again after codegen."""

import math
from functools import partial
from itertools import permutations

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import mlx_kiln as kiln
from mlx_kiln.compiler.checks.reference import reference
from mlx_kiln.compiler.options import PASS_NAMES, Options
from mlx_kiln.ir import DType
from mlx_kiln.ir.interpret import evaluate
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.ir.printer import named_weights
from mlx_kiln.ir.types import to_mlx, with_size
from mlx_kiln.runtime import targets
from tests.support import EVERYTHING, Sketch, assert_close, interpreted, optimise


class RandomGraph(Sketch):
    """Channels-first, as an importer would make it. Values stay near 1, so errors do not grow."""

    def __init__(self, data, length, dtype=DType.f32):
        """Hypothesis draws the structure, so a failure shrinks. NumPy draws the values."""
        super().__init__(dtype)
        self._data = data
        shape = (self.pick(1, 2), self.pick(4, 6, 8), *(self.pick(1, 3, 4, 6) for _ in "hw"))
        self.values = [self.input(*shape)[0]]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(self.pick(*range(1, length), *[length] * 2 * length)):
            x = self.values[-1] if self.pick(*[True] * 4, False) else self.pick(*self.values)
            y = self.pick(*moves)(x)
            if y is not None and y.size <= 4000:
                self.values.append(y)
        self.outputs = (self.values[-1], self.pick(*self.values))
        note(self.graph(*self.outputs))

    def pick(self, *options):
        return options[self._data.draw(st.sampled_from(range(len(options))))]

    def axis(self, x):
        return self.pick(*range(x.rank))

    def divisor(self, n):
        return self.pick(*(d for d in range(1, n + 1) if n % d == 0))

    def add_unary(self, x):
        return self.emit(self.pick("tanh", "neg", "abs", "sigmoid", "gelu"), x)

    def add_silu(self, x):
        return self.emit("mul", x, self.emit("sigmoid", x))

    def add_binary(self, x):
        twin = self.pick(*(y for y in [x, *self.values] if y.shape == x.shape))
        return self.emit(self.pick("add", "sub", "maximum"), *self.pick((x, twin), (twin, x)))

    def add_broadcast_operand(self, x):
        shape = [self.pick(1, n) for n in x.shape][self.axis(x) :]
        other, _ = self.pick(self.weight, self.weight, self.input)(*shape)
        return self.emit(self.pick("add", "mul"), *self.pick((x, other), (other, x)))

    def add_affine(self, x):
        shape = (x.shape[1], *(1,) * (x.rank - 2))
        return self.emit("add", self.emit("mul", x, self.weight(*shape)[0]), self.weight(*shape)[0])

    def add_transpose(self, x):
        return self.transpose(x, self.pick(*permutations(range(x.rank))))

    def add_reshape(self, x):
        shape, axis = list(x.shape), self.axis(x)
        if x.rank < 5 and (x.rank == 3 or self.pick(True, False)):
            first = self.divisor(shape[axis])
            shape[axis : axis + 1] = first, shape[axis] // first
        else:
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        return self.reshape(x, shape)

    def add_slice(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        options = (size - 1, size, -1), (0, (size + 1) // 2, 2), (size // 2, size - size // 2, 1)
        return self.slice(x, axis, *self.pick(*options))

    def add_concat(self, x):
        twin = self.pick(*(y for y in [x, *self.values] if y.shape == x.shape))
        return self.emit("concat", x, twin, axis=self.axis(x))

    def add_pad(self, x):
        low, high = (tuple(self.pick(0, 0, 1) * (n > 1) for n in x.shape) for _ in "lh")
        mode = self.pick("constant", "constant", "edge", "reflect")
        fill = self.pick(0.0, 0.5) * (mode == "constant")
        return self.emit("pad", x, low=low, high=high, mode=mode, fill=fill)

    def add_upsample(self, x):
        factors = (1, self.pick(1, 1, 1, 2), *(self.pick(1, 2, 3) for _ in x.shape[2:]))
        y = self.emit("upsample", x, factors=factors)
        return self.pick(y, self.add_conv(y))

    def add_repeat(self, x):
        axis = self.axis(x)
        at = axis + self.pick(0, 1)
        spread = self.reshape(x, (*x.shape[:at], 1, *x.shape[at:]))
        copies = self.emit("broadcast", spread, shape=(*x.shape[:at], 2, *x.shape[at:]))
        return self.reshape(copies, with_size(x.shape, axis, 2 * x.shape[axis]))

    def add_rotation(self, x):
        last, half = x.rank - 1, (x.shape[-1] + 1) // 2
        low, high = (self.slice(x, last, start, half) for start in (0, x.shape[-1] - half))
        parts = self.emit("sub", low, high), self.emit("mul", high, self.weight(half)[0])
        return self.emit("concat", *parts, axis=last)

    def add_reduce(self, x):
        return self.emit("sub", x, self.emit("reduce", x, how="max", axes=(self.axis(x),)))

    def add_conv(self, x):
        def each(*options):
            return tuple(self.pick(*options) for _ in x.shape[2:])

        window = tuple(self.pick(1, min(n, 2), min(n, 3)) for n in x.shape[2:])
        groups = self.pick(1, 1, 1, self.divisor(x.shape[1]))
        shape = (groups * self.pick(3, 4, 8), *window, x.shape[1] // groups)
        weight, _ = self.weight(*shape, deviation=math.prod(shape[1:]) ** -0.5)
        attrs = {"strides": self.pick(each(1), each(1, 2), window), "groups": groups}
        attrs |= self.pick({}, {"low": each(0, 1), "high": each(0, 1, 2)})
        y = self.conv(self.channels_last(x), weight, **attrs)
        return self.channels_first(self.emit("add", y, self.weight(y.shape[-1])[0]))

    def add_transposed_conv(self, x):
        """By phases, as the importer writes one."""
        shifts = tuple(self.pick((0,), (0, 0), (0, 1)) for _ in x.shape[2:])
        groups, phases = self.pick(1, 1, self.divisor(x.shape[1])), math.prod(map(len, shifts))
        shape = (groups * phases * self.pick(1, 4), *[2] * len(shifts), x.shape[1] // groups)
        weight, _ = self.weight(*shape, deviation=math.prod(shape[1:]) ** -0.5)
        pads = dict.fromkeys(("low", "high"), (1,) * len(shifts))
        y = self.conv(self.channels_last(x), weight, groups=groups, **pads)
        sizes = tuple(n * len(shift) for n, shift in zip(x.shape[2:], shifts, strict=True))
        return self.channels_first(self.interleave(y, shifts, sizes, groups))

    def add_group_norm(self, x):
        groups = self.divisor(x.shape[1])
        flat = self.channels_last(
            self.reshape(x, (x.shape[0], groups, x.size // x.shape[0] // groups))
        )
        affine = (self.weight(groups)[0] for _ in "ab")
        normal = self.emit("group_norm", flat, *affine, groups=groups, eps=0.1)
        return self.reshape(self.channels_first(normal), x.shape)

    def add_spelt_out_norm(self, x):
        mean = {"how": "mean", "axes": (self.axis(x),)}
        x = self.pick(x, self.emit("sub", x, self.emit("reduce", x, **mean)))
        variance = self.emit("reduce", self.emit("pow", x, self.scalar(2, x)), **mean)
        return self.emit(
            "div", x, self.emit("sqrt", self.emit("add", variance, self.scalar(0.1, x)))
        )

    def add_linear(self, x):
        weight, _ = self.weight(x.shape[-1], x.shape[-1], deviation=x.shape[-1] ** -0.5)
        return self.emit("add", self.emit("matmul", x, weight), self.weight(x.shape[-1])[0])

    def add_attention(self, x):
        q, k, v = (self.add_linear(x) for _ in "qkv")
        scores = self.emit("matmul", q, self.move_axis(k, -1, -2))
        for op in self.pick(["mul"], ["mul", "add"], ["add", "mul"], ["add", "add"]):
            other = self.scalar(0.3, x) if op == "mul" else self.weight(*scores.shape[-2:])[0]
            scores = self.emit(op, scores, other)
        return self.emit("matmul", self.emit("softmax", scores), v)


def options(g):
    limit = g.pick(EVERYTHING, 0)
    names = ("group_norm.fused_elements", "attention.score_bytes")
    return {"kernels": g.pick("auto", "generated"), "thresholds": dict.fromkeys(names, limit)}


def expected_of(graph, inputs):
    with targets.running_on(targets.available()[0]):
        return reference(graph, inputs)


def check(results, graph, inputs, tolerance=1e-4):
    for result, expected in zip(results, expected_of(graph, inputs), strict=True):
        # Against values near 1, since a sum may cancel to almost nothing.
        assert_close(*(np.append(np.array(x), 1) for x in (result, expected)), tolerance)


def examples(count):
    """Runs a test on this many graphs, or on as many times more as the profile asks."""
    scaled = settings(max_examples=count * settings().max_examples)
    return lambda test: scaled(given(data=st.data())(test))


@examples(200)
def test_passes_and_text_form_keep_the_meaning(data):
    g = RandomGraph(data, 10)
    graph, inputs = g.graph(*g.outputs), [to_mlx(array) for array in g.arrays.values()]
    optimised = optimise(graph, Options(**options(g)).device)
    reread = parse_graph(str(optimised), named_weights(optimised))
    assert str(reread) == str(optimised)
    check(interpreted(reread, inputs), graph, inputs)


@examples(12)
def test_kernels_keep_the_meaning(data):
    g = RandomGraph(data, 7)
    graph, inputs = g.graph(*g.outputs), [to_mlx(array) for array in g.arrays.values()]
    check(kiln.compile(graph, **options(g))(*inputs), graph, inputs)


@examples(24)
@pytest.mark.parametrize(
    "way", [{"numerics": "torch-x86_64"}, {"precision": "mixed"}], ids=["exact", "mixed"]
)
def test_half_precision_kernels_keep_the_meaning(data, way):
    g = RandomGraph(data, 5, DType.f16)
    graph, inputs = g.graph(*g.outputs), [to_mlx(array) for array in g.arrays.values()]
    results = kiln.compile(graph, **options(g), **way)(*inputs)
    check(results, graph, inputs, 1e-2)


@examples(30)
def test_strips_and_left_out_passes_keep_the_meaning_and_the_gradient(data):
    g = RandomGraph(data, 5)
    graph, (x, *others) = g.graph(*g.outputs), [to_mlx(array) for array in g.arrays.values()]
    model = kiln.compile(
        graph,
        kernels=g.pick("auto", "generated"),
        thresholds={"memory.buffer_bytes": g.pick(200, 1000, EVERYTHING)},
        disable=[name for name in PASS_NAMES if g.pick(*[False] * 9, True)],
    )
    check(model(x, *others), graph, [x, *others])

    def gradient(run):
        loss = mx.grad(lambda x: sum(mx.sin(y).sum() for y in run([x, *others])))
        return np.append(loss(x), 1)

    with targets.running_on(targets.available()[0]):
        expected = gradient(partial(evaluate, graph))
    assert_close(gradient(lambda inputs: model(*inputs)), expected, 2e-3)
