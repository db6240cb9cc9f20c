"""Streamed results equal whole ones, in memory and plans that do not grow with the length."""

import math
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_kiln as kiln
from mlx_kiln.codegen.emit.writer import emit
from mlx_kiln.codegen.scheduling import Scheduler
from mlx_kiln.compiler.choice import Chooser
from mlx_kiln.compiler.memory.fitting import ordered
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.types import with_size
from mlx_kiln.ir.verify import verify
from mlx_kiln.passes.splitting.split import Splitter
from mlx_kiln.passes.splitting.streams import Cut, grouped, paces
from mlx_kiln.passes.splitting.sweeps import Sweeps
from mlx_kiln.runtime.executor import Executor
from mlx_kiln.runtime.stepping import step_through
from tests import support
from tests.frontends.onnx.support import Sketch as OnnxSketch
from tests.frontends.onnx.support import onnxruntime_outputs
from tests.runtime.networks import measured, smallest_limit
from tests.support import NO_WINOGRAD, Sketch, assert_close, interpreted


class Clip(Sketch):
    """Layers that slide along axis 1, each drawn at random."""

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def layer(self, x, taps=3, outputs=None, **along):
        window, rest = (taps, *(3,) * (x.rank - 3)), (1,) * (x.rank - 3)
        attrs = {key: (along.get(key, 1), *rest) for key in ("strides", "dilations", "low", "high")}
        deviation = (math.prod(window) * x.shape[-1]) ** -0.5
        weight, _ = self.weight(outputs or x.shape[-1], *window, x.shape[-1], deviation=deviation)
        return self.conv(x, weight, **attrs)

    def any_layer(self, x):
        taps, gap = self.pick(1, 2, 3, 5), self.pick(1, 1, 3)
        low = self.random.integers((reach := (taps - 1) * gap) + 1).item()
        return self.emit("tanh", self.layer(x, taps, dilations=gap, low=low, high=reach - low))

    def repeated_ends(self, x):
        ends = [self.slice(x, 1, row, 1) for row in (0, x.shape[1] - 1)]
        return self.layer(self.emit("concat", ends[0], x, ends[1], axis=1), low=0, high=0)

    def padded(self, x):
        low, high = (with_size((0,) * x.rank, 1, n) for n in self.pick((2, 0), (1, 1), (0, 2)))
        mode = self.pick("edge", "reflect", "constant")
        return self.layer(
            self.emit("pad", x, low=low, high=high, mode=mode, fill=0.5), low=0, high=0
        )

    def wrapped(self, x):
        table = self.constant(np.arange(-1, x.shape[1] + 1) % x.shape[1], DType.i32)
        return self.layer(self.emit("take", x, table, axis=1), low=0, high=0)

    def normalised(self, x):
        return self.emit("silu", self.emit("rms_norm", x, self.weight(x.shape[-1])[0], eps=0.1))

    def globally_normalised(self, x):
        affine = (self.weight(x.shape[-1])[0] for _ in range(2))
        return self.any_layer(self.emit("group_norm", x, *affine, groups=1, eps=0.1))

    def normalised_by_frame(self, x):
        frames = self.reshape(x, (x.shape[0] * x.shape[1], *(x.shape[2:-1] or [1]), x.shape[-1]))
        affine = (self.weight(x.shape[-1])[0] for _ in range(2))
        y = self.emit("group_norm", frames, *affine, groups=1, eps=0.1)
        return self.layer(self.emit("silu", self.reshape(y, x.shape)), low=2, high=0)

    def residual(self, x):
        return self.emit("add", x, self.any_layer(self.normalised(self.any_layer(x))))

    def doubled(self, x):
        factors = with_size((1,) * x.rank, 1, self.pick(2, 3))
        y = self.layer(self.emit("upsample", x, factors=factors))
        return self.slice(y, 1, 1, y.shape[1] - 1)

    def resampled(self, x):
        places = np.arange(size := x.shape[1] * 3 // 2) / self.pick(1.5, 1.51) * 0.999
        rows = np.minimum([places // 1, places // 1 + 1], x.shape[1] - 1)
        tables = self.constant(rows, DType.i32), self.constant(np.full((2, size), 0.5), self.dtype)
        return self.emit("resample", x, *tables, axes=(1,))

    def skipped(self, x):
        low = self.any_layer(self.layer(x, strides=2))
        high = self.emit("upsample", low, factors=with_size((1,) * x.rank, 1, 2))
        both = self.emit("concat", self.slice(high, 1, 0, x.shape[1]), x, axis=x.rank - 1)
        return self.layer(both, outputs=x.shape[-1])

    def positioned(self, x):
        table = self.pick(self.weight, self.input)(*x.shape)[0]
        return self.emit("add", self.any_layer(x), table)

    def conditioned(self, x):
        image = self.emit("tanh", self.layer(self.input(*with_size(x.shape, 1, 1))[0]))
        return self.emit("mul", self.any_layer(x), image)

    def spliced(self, x):
        half = x.shape[1] // 2
        parts = self.slice(x, 1, 0, half), self.slice(self.any_layer(x), 1, half + 3, half - 3)
        return self.any_layer(self.emit("concat", *parts, axis=1))

    def side_output(self, x):
        last, middle = (self.slice(x, 1, start, 2) for start in (x.shape[1] - 2, x.shape[1] // 2))
        return self.pick(x, self.normalised(last), middle, self.layer(x, strides=2))


def random_clip(seed):
    clip = Clip(seed=seed)
    across = clip.pick((), (5,), (16, 3))
    x, _ = clip.input(clip.pick(1, 2), clip.random.integers(40, 90).item(), *across, 2)
    usual = [clip.any_layer, clip.residual, clip.repeated_ends, clip.padded, clip.skipped]
    rare = [clip.doubled, clip.resampled, clip.positioned, clip.conditioned, clip.spliced]
    rare += [clip.wrapped, clip.globally_normalised, lambda x: clip.layer(x, strides=2)]
    rare += [clip.normalised_by_frame] * 2
    sides = []
    for _ in range(clip.random.integers(2, 5)):
        x = clip.pick(*usual, *usual, *rare)(x) if x.shape[1] > 12 else x
        sides += [clip.side_output(x)] * clip.pick(0, 0, 0, 1)
    return clip, clip.graph(x, *sides)


def split_at_random(clip, graph):
    sweeps = Sweeps(graph, prefers_outermost=True)
    streams = []
    for stream, is_cut in grouped(sweeps, sweeps.in_order(), lambda x: x.rows > 8, 0):
        rates = paces(stream.sweeps).items() if is_cut else ()
        cuts = {x: Cut(pace.rate * clip.pick(2, 4, 4, 8), clip.pick(1, 1, 2)) for x, pace in rates}
        streams.append(replace(stream, cuts=cuts))
    verify(split := Splitter(sweeps, streams).run())
    return split


def run_split(seed, kernels):
    clip, graph = random_clip(seed)
    device, inputs = Options(kernels=kernels).device, list(map(mx.array, clip.arrays.values()))
    steps = Chooser(device).steps(split_at_random(clip, graph))
    program, memory, _ = ordered(steps, len(graph.outputs), Scheduler(device))
    waits = memory.footprint(program.steps, math.inf).waits
    results = Executor(emit(program), device.name, waits)(inputs)
    for result, expected in zip(results, interpreted(graph, inputs), strict=True):
        assert_close(result, expected, 2e-5)
    return program


def test_any_cuts_of_any_graph_give_the_whole_result():
    programs = [run_split(seed, "stock") for seed in range(20 * settings().max_examples)]
    assert sum(bool(x.loops) for x in programs) > len(programs) / 3


@settings(max_examples=settings().max_examples)
@given(st.integers(0, 2**16))
def test_so_do_generated_kernels(seed):
    run_split(seed, "generated")


def decoder(frames, sides=(16, 16), channels=8, dtype=DType.f32):
    """Like a video decoder: blocks that look ahead or are causal, at two frame rates."""
    clip = Clip(dtype)
    x = clip.layer(clip.input(1, frames, *sides, 1)[0], outputs=channels)
    x = clip.emit("add", x, clip.repeated_ends(clip.normalised(x)))
    x = clip.layer(clip.emit("upsample", x, factors=with_size((1,) * x.rank, 1, 2)))
    for _ in range(2):
        inner = clip.layer(clip.normalised(x), low=2, high=0)
        x = clip.emit("add", x, clip.layer(clip.normalised(inner), low=2, high=0))
    return clip.graph(clip.layer(x, outputs=1)), clip.arrays


def own_bytes(graph, plan):
    return plan.peak_bytes - sum(x.type.nbytes for x in (*graph.inputs, *graph.outputs))


@pytest.mark.parametrize("kernels", ["stock", pytest.param("generated", marks=pytest.mark.slow)])
def test_a_limit_below_one_activation_is_met_as_measured(kernels):
    graph, arrays = decoder(200, (64,))
    limit = 400 * 64 * 8 * 4
    options = {"kernels": kernels, "thresholds": NO_WINOGRAD | {"memory.workspace_bytes": 0}}
    model = kiln.compile(graph, memory_limit=limit, **options)
    output, peak = measured(model, arrays)
    assert_close(output, interpreted(graph, [mx.array(arrays["x0"])])[0], 1e-5)
    assert peak <= model.plan().peak_bytes <= limit
    assert max(step.turns for step in model.plan().steps) > 1
    whole = kiln.compile(graph, **options).plan()
    assert sum(x.flops for x in model.plan().steps) <= 1.01 * sum(x.flops for x in whole.steps)


@pytest.mark.parametrize(
    ("sides", "frames"),
    [
        ((120, 208), 80),
        pytest.param((), 2**21, marks=pytest.mark.slow),
        pytest.param((480, 832), 24, marks=pytest.mark.slow),
    ],
    ids=["video", "sound", "video in bands"],
)
def test_ten_times_the_length_takes_the_same_memory_steps_and_kernels(sides, frames):
    graphs = [decoder(n, sides, 96, DType.bf16)[0] for n in (frames, 10 * frames)]
    short, long = (kiln.compile(graph, "metal").plan() for graph in graphs)
    assert own_bytes(graphs[1], long) <= 1.1 * own_bytes(graphs[0], short)
    assert len(long.steps) <= 1.5 * len(short.steps)
    kernels = [{name for step in plan.steps for name in step.kernels} for plan in (short, long)]
    assert len(kernels[1]) <= 1.2 * len(kernels[0])
    seconds = [sum(step.seconds for step in plan.steps) for plan in (short, long)]
    assert 9 < seconds[1] / seconds[0] < 11


def test_a_norm_of_each_frame_does_not_end_a_stream():
    peaks = []
    for frames in (40, 400):
        clip = Clip(DType.f16)
        x = clip.layer(clip.input(1, frames, 16, 16, 1)[0], outputs=16)
        graph = clip.graph(clip.layer(clip.normalised_by_frame(x), outputs=1))
        model = kiln.compile(graph, "metal", thresholds={"memory.slab_bytes": 2**16})
        peaks.append(own_bytes(graph, model.plan()))
    assert peaks[1] <= 1.1 * peaks[0]


def test_a_narrow_linear_layer_joins_no_strips_to_read_them():
    clip = Clip(DType.f16)
    x = clip.layer(clip.input(1, 100, 8, 8, 1)[0], outputs=64)
    graph = clip.graph(clip.emit("matmul", clip.layer(x), clip.weight(64, 2)[0]))
    steps = kiln.compile(graph, "metal", thresholds={"memory.slab_bytes": 2**17}).plan().steps
    assert max(step.turns for step in steps) > 1
    assert "concat" not in {step.op for step in steps}


def test_a_narrow_convolution_does_not_wait_for_many_large_frames():
    peaks = []
    for outputs in (1, 64):
        clip = Clip(DType.f16)
        x = clip.layer(clip.layer(clip.input(1, 200, 256, 256, 1)[0], outputs=64))
        graph = clip.graph(clip.layer(x, outputs=outputs))
        model = kiln.compile(graph, "metal", thresholds={"memory.slab_bytes": 2**23})
        peaks.append(own_bytes(graph, model.plan()))
    assert peaks[0] < peaks[1]


def test_a_result_is_written_in_place_however_far_ahead_the_host_runs():
    clip = Clip()
    graph = clip.graph(clip.layer(clip.layer(clip.input(1, 2**14, 1)[0], outputs=32), outputs=32))
    thresholds = {"memory.slab_bytes": 2**16, "memory.workspace_bytes": 0}
    model = kiln.compile(graph, kernels="stock", thresholds=thresholds)
    result_bytes = graph.outputs[0].type.nbytes
    peak = max(measured(model, clip.arrays)[1] for _ in range(3))
    assert peak <= model.plan().peak_bytes < 2 * result_bytes


def test_frames_that_are_too_large_are_also_cut_into_bands():
    graph, arrays = decoder(20, (32, 4))
    model = kiln.compile(graph, kernels="stock", thresholds={"memory.slab_bytes": 2**13})
    assert_close(model(**arrays), interpreted(graph, [mx.array(arrays["x0"])])[0], 1e-5)
    shapes = {step.results[0] for step in model.plan().steps if step.op == "conv"}
    assert "f32[1,4,8,4,8]" in shapes


@pytest.mark.slow
def test_a_streamed_model_can_be_stepped_through_and_differentiated():
    graph, arrays = decoder(100, ())
    model = kiln.compile(graph, kernels="stock", thresholds={"memory.slab_bytes": 2**9})
    x = mx.array(arrays["x0"])
    (stage,), _ = model._runner.planned({})
    assert stage.program.loops
    *_, last = step_through(stage.program, stage.solution.device.name, [x])
    assert_close(last.results[0], interpreted(graph, [x])[0], 1e-5)
    gradient = mx.grad(lambda x: mx.square(model(x)).sum())(x)
    assert_close(gradient, support.gradient_of_squares(graph, x), 1e-4)


@pytest.mark.slow
def test_time_rises_smoothly_as_the_limit_falls():
    graph, _ = decoder(40, (96, 96), 128, DType.bf16)
    free = kiln.compile(graph, "metal", thresholds={"memory.slab_bytes": math.inf}).plan()
    limits = [int(share * free.peak_bytes) for share in (0.7, 0.45, 0.3)]
    plans = [free, *(kiln.compile(graph, "metal", memory_limit=x).plan() for x in limits)]
    seconds = [sum(step.seconds for step in plan.steps) for plan in plans]
    assert all(plan.peak_bytes <= limit for plan, limit in zip(plans[1:], limits, strict=True))
    assert max(seconds) < 1.3 * seconds[0]


def test_a_limit_that_costs_more_than_stock_mlx_is_reported_once():
    clip = Clip(DType.bf16)
    graph = clip.graph(clip.layer(clip.layer(clip.input(1, 256, 256, 1024)[0])))
    model = kiln.compile(graph, "metal", memory_limit=smallest_limit(graph, target="metal"))
    with pytest.warns(RuntimeWarning, match="times the time that stock MLX"):
        model.plan()
    assert model._runner.setup.experience.has_warned


@pytest.mark.parametrize("scale", [2, 1.7])
def test_labels_need_no_whole_resampled_logits(scale):
    s = OnnxSketch()
    logits = s.input(np.random.default_rng(0).normal(size=(1, 25, 40, 12, 12)).astype(np.float32))
    large = s.op("Resize", logits, "", np.float32([1, 1, *[scale] * 3]), mode="linear")
    s.op("ArgMax", s.op("Softmax", large, axis=1), axis=1)
    (expected,) = onnxruntime_outputs(s.model(), s.feeds)
    limit = 25 * expected.size * 4 * 2 // 3
    model = kiln.compile(s.model(), memory_limit=limit, thresholds={"memory.workspace_bytes": 0})
    labels, peak = measured(model, s.feeds)
    assert np.mean(np.array(labels) != expected) < 1e-3  # rounding may turn a tie
    assert peak <= limit


def test_a_cheap_tensor_is_not_made_again_for_each_frame_that_is_read():
    clip = Clip(DType.f32)
    cheap = clip.normalised(clip.input(1, 12, 64, 8, 4)[0])
    frames = [clip.layer(clip.slice(cheap, 1, i, 1)) for i in range(12)]
    sweeps = Sweeps(clip.graph(clip.emit("concat", *frames, axis=1)))
    assert sum(cheap in sweep.nodes for sweep in sweeps.in_order()) == 1


def test_a_norm_over_tensors_in_many_strips_never_joins_them():
    g = Clip()
    x, _ = g.input(1, 96, 4, 4, 8)
    both = g.emit("concat", g.layer(x), g.layer(x), axis=4)
    normal = g.emit("group_norm", both, *(g.weight(16)[0] for _ in range(2)), groups=1, eps=0.1)
    graph = g.graph(g.layer(normal, outputs=2))
    thresholds = {"conv.band_bytes": 2**14}
    (result,), steps = g.run(
        *graph.outputs, prefer={"conv": "fused_winograd"}, thresholds=thresholds
    )
    assert_close(result, interpreted(graph, [mx.array(g.arrays["x0"])])[0], 1e-4)
    assert not {x for step in steps for x in step.results} & {"f32[1,96,4,4,8]", "f32[1,96,4,4,16]"}


def test_a_clip_takes_taller_slabs_only_where_memory_is_to_spare():
    clip = Clip(DType.f16)
    x = input_node("x", TensorType(DType.f16, (1, 121, 128, 192, 128)))
    clip.inputs.append(x)
    graph = clip.graph(clip.layer(clip.layer(x)))

    def layers(gibibytes):
        thresholds = {"memory.working_set_bytes": gibibytes * 2**30}
        plan = kiln.compile(graph, "cuda", chip="H200", thresholds=thresholds).plan()
        return sum(step.turns for step in plan.steps if step.op == "conv")

    assert 2 == layers(140) < layers(24) < layers(8)
