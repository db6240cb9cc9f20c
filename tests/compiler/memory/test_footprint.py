import math

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.cli import progress
from mlx_kiln.codegen.variant import work_of
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import Builder, DType, Graph, TensorType
from mlx_kiln.ir.graph import input_node
from mlx_kiln.ir.interpret import stock_function
from mlx_kiln.runtime import executor, pacing
from tests.runtime.networks import Network, decoder, measured
from tests.support import NO_WINOGRAD, SAME

SHAPE = (2, 48, 40, 32)


def unary(op, **attrs):
    return lambda net, x: net.emit(op, x, **attrs)


def norm(op, vectors, **attrs):
    return lambda net, x: net.emit(
        op, x, *(net.weight(32)[0] for _ in range(vectors)), eps=1e-5, **attrs
    )


def conv(*weight, **attrs):
    return lambda net, x: net.conv(x, net.weight(*weight)[0], **attrs)


def transposed(net, x):
    return net.emit("transpose", x, perm=(0, 2, 1, 3))


def recur(net, x):
    operands = (net.reshape(x, (96, 40, 32)), net.weight(1, 8, 32)[0], net.weight(2, 1, 40, 8)[0])
    plain = {"alphas": (0.0,) * 3, "betas": (0.0,) * 3, "clip": None, "backwards": (True,)}
    return net.emit("recur", *operands, cell="lstm", activations=("Tanh",) * 3, **plain)


def look_up(net, x):
    return net.emit("take", x, net.constant(np.array([3, 1, 3]), DType.i32), axis=1)


def sample(mode, padding):
    def build(net, x):
        grid = net.input(SHAPE[0], 30, 40, 2)[0]
        return net.emit("sample", grid, x, mode=mode, padding=padding, align_corners=False)

    return build


PADS = {"low": (0, 2, 2, 0), "high": (0, 2, 2, 0), "fill": 0.0}
STOCK_OPS = {
    "conv": conv(16, 3, 3, 32, **SAME),
    "wide conv": conv(128, 1, 1, 32),
    "strided conv": conv(16, 3, 3, 32, strides=(2, 2)),
    "depthwise conv": conv(32, 3, 3, 1, groups=32),
    "conv3d": lambda net, x: net.conv(net.with_rank(x, 5), net.weight(8, 2, 3, 3, 32)[0]),
    "matmul": lambda net, x: net.emit("matmul", transposed(net, x), net.weight(32, 64)[0]),
    "attention": lambda net, x: net.emit(
        "attention", x, x, x, scale=0.2, scores=DType.f32, masked_rows="nan"
    ),
    "group_norm": norm("group_norm", 2, groups=4),
    "layer_norm": norm("layer_norm", 2),
    "rms_norm": norm("rms_norm", 1),
    "l2_norm": norm("l2_norm", 1),
    "moments": unary("moments", groups=4),
    **{op: unary(op) for op in ("silu", "gelu", "gelu_tanh", "softmax", "softplus")},
    **{f"{mode} pad": unary("pad", mode=mode, **PADS) for mode in ("constant", "reflect")},
    "upsample": unary("upsample", factors=(1, 2, 2, 1)),
    "interleave": unary("interleave", shifts=((0, 1), (0, 1)), sizes=(94, 78)),
    "pool": unary("pool", how="mean", window=(3, 3), strides=(1, 1), dilations=(1, 1)),
    "reduce": unary("reduce", how="mean", axes=(1,)),
    "cumulative": unary("cumulative", how="sum", axis=1, exclusive=True, reverse=True),
    "frames": lambda net, x: net.emit("frames", net.reshape(x, (2, 30720, 2)), length=64, hop=24),
    "overlap_add": lambda net, x: net.emit("overlap_add", net.reshape(x, (2, 960, 64)), hop=24),
    "fft": lambda net, x: net.emit("fft", net.reshape(x, (240, 256, 2)), inverse=True),
    "recur": recur,
    "nearest sample": sample("nearest", "zeros"),
    "cubic sample": sample("cubic", "reflection"),
    "take": look_up,
    "strided take": lambda net, x: look_up(net, transposed(net, x)),
    "argsort": unary("argsort", axis=1, descending=True),
    "strided reshape": lambda net, x: net.reshape(net.emit("neg", transposed(net, x)), (x.size,)),
}


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16], ids=str)
@pytest.mark.parametrize("name", STOCK_OPS)
def test_a_stock_op_stays_under_its_prediction(name, dtype):
    net = Network(dtype)
    y = STOCK_OPS[name](net, net.input(*SHAPE)[0])
    model = kiln.compile(net.graph(y), kernels="stock")
    assert measured(model, net.arrays)[1] <= model.plan().peak_bytes


def test_a_lookup_is_charged_for_the_rows_that_it_reads_and_not_for_its_table():
    net = Network()
    table, _ = net.input(*SHAPE)
    plan = kiln.compile(net.graph(look_up(net, table)), "metal", kernels="stock").plan()
    assert plan.peak_bytes < 1.5 * table.type.nbytes
    assert sum(step.bytes_moved for step in plan.steps) < 0.5 * table.type.nbytes


VIEWS = [
    "AsStrided",
    "Broadcast",
    "Reshape",
    "Transpose",
    "Slice",
    "ExpandDims",
    "Squeeze",
    "Flatten",
    "Unflatten",
]


def assert_every_temporary_is_counted(node):
    """MLX will not write over a cached buffer that is too large, so the bound cannot rely on it."""
    events, operands = [], (mx.zeros(x.shape, x.dtype.mlx) for x in node.inputs)
    with mx.stream(mx.cpu):  # or a convolution would take this GPU's routes
        mx.export_function(events.append, stock_function(node), *operands)
    work = [x for x in events if x["type"] == "primitive" and x["name"] not in VIEWS]
    sizes = [math.prod(shape) * dtype.size for x in work for _, shape, dtype in x["outputs"]]
    counted = node.type.nbytes + sum(
        x.scratch_bytes for x in work_of(node, Options("metal").device)
    )
    assert sum(size for size in sizes if size > 4096) <= counted


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16], ids=str)
@pytest.mark.parametrize("name", STOCK_OPS)
def test_a_stock_ops_temporaries_are_all_counted(name, dtype):
    net = Network(dtype)
    assert_every_temporary_is_counted(STOCK_OPS[name](net, net.input(*SHAPE)[0]))


@pytest.mark.parametrize(
    ("op", "dtype"),
    [(op, DType.i8) for op in ("div", "mod", "fmod", "shift_left", "shift_right")]
    + [(op, DType.f16) for op in ("div", "mod", "fmod")],
    ids=str,
)
def test_the_temporaries_of_guarded_arithmetic_are_all_counted(op, dtype):
    x, y = (input_node(name, TensorType(dtype, SHAPE)) for name in "xy")
    assert_every_temporary_is_counted(Builder().emit(op, x, y))


def test_the_prediction_for_generated_kernels_is_close():
    graph, arrays, _ = decoder(127, 97)
    model = kiln.compile(
        graph, kernels="generated", thresholds={"memory.window_bytes": 0, **NO_WINOGRAD}
    )
    assert 0.8 <= measured(model, arrays)[1] / model.plan().peak_bytes <= 1


def test_the_prediction_covers_repacking_the_weights():
    net = Network()
    y, _ = net.doubled(net.input(1, 2, 2, 4096))
    model = kiln.compile(net.graph(y), kernels="generated")
    assert model.plan().weight_bytes * 2 < measured(model, net.arrays)[1] <= model.plan().peak_bytes


def test_costly_loading_gives_a_run_no_more_room():
    def running_peak(rows):
        net = Network()
        table = net.emit("sub", net.weight(rows, 1)[0], net.weight(1, 512)[0])
        x = net.emit("add", net.input(512, 512)[0], net.emit("reduce", table, how="max", axes=(0,)))
        for _ in range(24):
            x = net.emit("cumulative", x, how="sum", axis=1, exclusive=False, reverse=False)
        model = kiln.compile(net.graph(x), "metal", thresholds={"memory.slack_bytes": 2**22})
        plan = model.plan()
        return max(step.memory_bytes for step in plan.steps), plan.peak_bytes

    (running, _), (after_costly_loading, loading) = running_peak(8), running_peak(8192)
    assert after_costly_loading == running < loading


def chain(length):
    """Each step reads its operand twice, so MLX cannot write over it."""
    net = Network()
    x = net.input(512, 512)[0]
    for _ in range(length):
        x = net.emit("add", x, net.transpose(net.emit("sin", x), (1, 0)))
    return net.graph(x), net.arrays, x.type.nbytes


@pytest.mark.parametrize("tensors", [4.5, 6, 9])
def test_windows_shrink_to_meet_a_limit_without_splitting(tensors):
    graph, arrays, size = chain(12)
    options = {"kernels": "stock", "thresholds": {"memory.window_bytes": 100 * size}}
    free = kiln.compile(graph, **options)
    limited = kiln.compile(graph, memory_limit=int(tensors * size), **options)
    assert len(limited.plan().steps) == len(free.plan().steps)
    assert measured(limited, arrays)[1] <= limited.plan().peak_bytes <= tensors * size
    assert free.plan().peak_bytes > 20 * size


def test_a_run_that_fits_its_slack_whole_never_waits():
    graph, _, size = chain(12)
    for slack, waits in ((26, False), (12, True)):
        thresholds = {"memory.window_bytes": 200 * size, "memory.slack_bytes": slack * size}
        (stage,), _ = kiln.compile(graph, kernels="stock", thresholds=thresholds)._runner.planned(
            {}
        )
        assert bool(stage.solution.memory.waits.checkpoints) == waits


@pytest.mark.parametrize(
    "share", [{"memory.slack_percent": 150}, {"memory.window_percent": 50}], ids=str
)
def test_slack_that_is_given_for_speed_is_all_used_and_never_passed(share):
    graph, arrays, size = chain(12)
    thresholds = {"memory.slack_bytes": 4 * size, "memory.window_bytes": 8 * size}
    thresholds |= {"memory.slack_percent": 0, "memory.window_percent": 0}
    least = kiln.compile(graph, kernels="stock", thresholds={"memory.window_bytes": 0}).plan()
    model = kiln.compile(graph, kernels="stock", thresholds=thresholds | share)
    assert measured(model, arrays)[1] <= model.plan().peak_bytes == least.peak_bytes + 4 * size


@pytest.mark.parametrize("tensors", [4.5, 5.5, 9])
def test_a_limit_holds_from_call_to_call_when_mlx_frees_late(monkeypatch, tensors):
    """A busy machine can starve the thread on which MLX frees. Here only a full wait runs it."""
    unfreed, synchronize = [], mx.synchronize

    def holding_operands(node):
        return lambda *operands: unfreed.append(operands) or stock_function(node)(*operands)

    monkeypatch.setattr(executor, "stock_function", holding_operands)
    monkeypatch.setattr(mx, "synchronize", lambda: (unfreed.clear(), synchronize()))
    graph, arrays, size = chain(12)
    model = kiln.compile(graph, kernels="stock", memory_limit=int(tensors * size))
    resident = {name: mx.array(array) for name, array in arrays.items()}

    def three_calls():
        for _ in range(3):
            mx.eval(model(**resident))

    assert size + measured(three_calls, {})[1] <= tensors * size


def test_a_run_starts_with_a_wait_only_if_the_count_of_memory_has_changed(monkeypatch):
    counts, waits, clearance = [5], [], pacing.Clearance()
    monkeypatch.setattr(mx, "get_active_memory", lambda: counts[-1])
    monkeypatch.setattr(mx, "synchronize", lambda: waits.append(counts[-1]))
    for count in (5000, 5000, 9000, 9032, 7000):
        counts.append(count)
        clearance.wait()
    assert waits == [5000, 9000, 7000]


def test_a_short_branch_waits_for_the_long_one():
    net = Network()
    x = net.input(1, 64, 64, 8)
    shortcut = net.convolve(x, outputs=64, taps=1)[0]
    main = net.convolve(net.convolve(net.convolve(x, 64), 64), 64)[0]
    graph = net.graph(net.emit("add", shortcut, main))
    model = kiln.compile(graph, kernels="stock", thresholds={"memory.window_bytes": 0})
    convolutions = [step.flops for step in model.plan().steps if step.op == "conv"]
    assert convolutions[-1] == min(convolutions)


def test_progress_is_shown_only_once_a_run_is_long(monkeypatch, capsys):
    graph, arrays, _ = chain(2)
    model = kiln.compile(graph, kernels="stock", thresholds={"memory.window_bytes": 0})
    for quiet, expected in ((1e9, []), (0, ["25%", "50%", "75%"])):
        monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
        with progress.showing_progress():
            mx.eval(model(**arrays))
        assert [line.split()[0] for line in capsys.readouterr().err.splitlines()] == expected


@pytest.mark.parametrize(("rows", "slack"), [(2**15, 64), (3 * 2**16, 96), (2**19, 256)])
def test_dead_buffers_on_metal_are_bound_by_the_live_ones(rows, slack):
    build, x = Builder(), input_node("x", TensorType(DType.f32, (rows, 128)))
    y, weight = x, build.constant(np.eye(128), DType.f32)
    for _ in range(60):
        y = build.emit("matmul", y, weight)
    peak = kiln.compile(Graph((x,), (y,), ("y",)), "metal", kernels="stock").plan().peak_bytes
    assert 3 * x.type.nbytes <= peak <= 3 * x.type.nbytes + (slack + 1) * 2**20
