import itertools
from dataclasses import replace

import mlx.core as mx
import pytest

import mlx_kiln as kiln
from mlx_kiln.codegen.emit import writer
from mlx_kiln.codegen.scheduling import moments_source
from mlx_kiln.compiler.checks import first_use, reference
from mlx_kiln.errors import FallbackWarning
from mlx_kiln.ir import DType
from tests import support
from tests.runtime.networks import decoder, measured
from tests.support import SAME, TWO_PASS, Sketch, assert_close

ON_THE_TILE = {"conv": "implicit_gemm"}
not_on_cuda = pytest.mark.skipif(mx.cuda.is_available(), reason="cuBLAS's workspace dwarfs these")


def block(height=5, width=6):
    g = Sketch()
    (x, x64), (w, w64) = g.input(1, height, width, 8), g.weight(8, 3, 3, 8)
    residual, residual64 = g.input(1, 2 * height, 2 * width, 8)
    affine, affine64 = g.weight(8)
    h = g.emit("add", g.conv(g.emit("upsample", x, factors=(1, 2, 2, 1)), w, **SAME), residual)
    y = g.emit("group_norm", h, affine, affine, groups=2, eps=1e-5)
    h64 = support.conv(x64.repeat(2, 1).repeat(2, 2), w64, **SAME) + residual64
    return g, y, support.group_norm(h64, affine64, affine64, 2, 1e-5)


def break_kernel(monkeypatch, family, old, new):
    def broken(*arguments):
        kernel = real(*arguments)
        if kernel.family != family:
            return kernel
        assert old in kernel.body
        return replace(kernel, body=kernel.body.replace(old, new))

    real = writer.Kernel
    monkeypatch.setattr(writer, "Kernel", broken)


def test_sound_kernels_are_kept_and_checked_once(untried, monkeypatch):
    g, y, expected = block()
    (result,), steps = g.run(y, thresholds=TWO_PASS)
    assert_close(result, expected, 1e-5)
    assert [step.kind for step in steps] == ["generated"] * 2
    assert list(untried.values()) == [b"", b""]
    monkeypatch.delattr(first_use, "trial_graph")
    g.run(y, thresholds=TWO_PASS)


@pytest.mark.parametrize(
    ("family", "old", "new", "fault", "kinds"),
    [
        ("apply_moments", "- centre[e]", "+ centre[e]", "is off by", ["generated", "stock"]),
        ("conv", "k += ", "k oops ", "could not be run", ["stock", "stock"]),
    ],
)
def test_a_broken_kernel_gives_way_to_stock_ops(
    untried, monkeypatch, family, old, new, fault, kinds
):
    break_kernel(monkeypatch, family, old, new)
    g, y, expected = block()
    with pytest.warns(FallbackWarning, match=f"kiln_{family}_.* {fault}"):
        (result,), steps = g.run(y, prefer=ON_THE_TILE, thresholds=TWO_PASS)
    assert_close(result, expected, 1e-5)
    assert [step.kind for step in steps] == kinds


def trials(g, y):
    model = kiln.compile(g.graph(y), target="metal", kernels="generated")
    _, compiled, _ = next(model._runner.stages(g.arrays))
    steps = {step.node: step for step in compiled.program.steps if step.launches}
    for node, step in steps.items():
        source = moments_source(node)
        yield first_use.trial_graph(
            [steps[source], step] if source else [step], compiled.solution.device
        )


def test_a_large_step_is_checked_on_a_small_input():
    g, y, _ = block(157, 93)
    sizes = [max(x.size for x in trial.inputs) for trial in trials(g, y)]
    assert len(sizes) == 2
    assert max(sizes) < y.size / 30


def tokens_as_image(g):
    (x, _), (residual, _) = g.input(1, 160 * 96, 8), g.input(1, 160, 96, 8)
    image, affine = g.emit("add", g.reshape(x, residual.shape), residual), g.weight(8)[0]
    return g.emit("group_norm", image, affine, affine, groups=2, eps=1e-5)


def few_outputs(g):
    return g.conv(g.input(1, 160, 96, 32)[0], g.weight(3, 3, 3, 32)[0], **SAME)


def joined_strips(g):
    strips = g.emit("concat", g.input(1, 18, 700, 8)[0], g.input(1, 30, 700, 8)[0], axis=1)
    y = g.conv(strips, g.weight(8, 3, 3, 8)[0], **SAME)
    return g.emit("add", y, g.input(*y.shape)[0])


@pytest.mark.parametrize("build", [tokens_as_image, few_outputs, joined_strips])
def test_sizes_that_depend_on_each_other_shrink_together(build):
    g = Sketch()
    y = build(g)
    (trial,) = trials(g, y)
    assert trial.outputs[0].size < y.size / 10


def test_attention_is_checked_on_few_queries():
    g = Sketch(DType.f16)
    operands = [g.input(1, 1024, 1, 160)[0] for _ in "qkv"]
    y = g.emit("attention", *operands, scale=1.0, scores=DType.f16, masked_rows="nan")
    (trial,) = trials(g, y)
    assert trial.outputs[0].shape == (1, 16, 1, 160)


def test_a_passing_fault_leaves_no_verdict(untried, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("[malloc] Unable to allocate 1024 bytes")

    g, y, expected = block()
    with monkeypatch.context() as patch, pytest.warns(FallbackWarning, match="Unable to allocate"):
        patch.setattr(reference, "reference", fail)
        assert_close(g.run(y)[0][0], expected, 1e-5)
    assert not untried
    assert {step.kind for step in g.run(y)[1]} == {"generated"}
    assert all(key.startswith(kiln.__version__) for key in untried)


def test_a_kernel_is_kept_if_the_devices_yardstick_is_what_is_wrong(untried, monkeypatch):
    real, calls = reference.reference, itertools.count()

    def wrong_until_the_cpu(*arguments, **keywords):
        outputs = real(*arguments, **keywords)
        return outputs if next(calls) % 3 == 2 else [2 * x for x in outputs]

    monkeypatch.setattr(reference, "reference", wrong_until_the_cpu)
    g, y, _ = block()
    assert {step.kind for step in g.run(y)[1]} == {"generated"}


def test_a_wrong_kernel_is_not_replaced_by_a_wrong_stock_op(untried, monkeypatch):
    break_kernel(monkeypatch, "conv", "tap1 = int(", "tap1 = tap0 == 0 ? 1 : int(")
    real = mx.conv_general
    monkeypatch.setattr(mx, "conv_general", lambda *x, **named: 2 * real(*x, **named))
    g, y, _ = block()
    with pytest.raises(kiln.UnsupportedError, match="wrong both ways"):
        g.run(y, prefer=ON_THE_TILE)


@not_on_cuda
@pytest.mark.parametrize("shrinks", [True, False])
@pytest.mark.parametrize("share", [None, 0.6])
def test_the_check_stays_within_the_plans_peak(untried, monkeypatch, share, shrinks):
    if not shrinks:
        monkeypatch.setattr(first_use, "miniatures", lambda graph: ())
    graph, arrays, expected = decoder(96, 320, dtype=DType.f16)
    limit = share and int(share * kiln.compile(graph, kernels="generated").plan().peak_bytes)
    model = kiln.compile(graph, kernels="generated", memory_limit=limit)
    output, peak = measured(model, arrays)
    assert_close(output, expected, 1e-2)
    assert untried
    # At full size the check repeats the very step that makes the peak, beside its noise.
    assert peak <= model.plan().peak_bytes + (0 if shrinks else 2**17)


@not_on_cuda
def test_a_fallback_keeps_to_the_limit(untried, monkeypatch):
    break_kernel(monkeypatch, "conv", "const int rows", "oops const int rows")
    graph, arrays, expected = decoder(48, 48)
    limit = 2 * kiln.compile(graph, kernels="generated").plan().peak_bytes
    assert kiln.compile(graph, kernels="stock").plan().peak_bytes > limit
    model = kiln.compile(graph, kernels="generated", memory_limit=limit)
    with pytest.warns(FallbackWarning):
        output, peak = measured(model, arrays)
    assert_close(output, expected, 1e-4)
    assert peak <= limit


EPILOGUES = {
    "tanh": lambda g, y: g.emit("tanh", y),
    "sine": lambda g, y: g.emit("sin", g.emit("mul", y, g.scalar(3, y))),
    "step": lambda g, y: g.cast(g.emit("less", y, g.scalar(0, y)), y.dtype),
}


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16], ids=str)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_a_sound_winograd_is_kept_under_an_epilogue_that_magnifies(untried, epilogue, dtype):
    g = Sketch(dtype)
    (x, _), (gain, _) = g.input(1, 12, 12, 512), g.weight(512, deviation=1e-3)
    normal = g.emit("group_norm", x, gain, gain, groups=2, eps=1e-5)
    y = EPILOGUES[epilogue](g, g.conv(normal, g.weight(32, 3, 3, 512)[0], **SAME))
    _, steps = g.run(y, prefer={"conv": "fused_winograd"}, thresholds=TWO_PASS)
    assert steps[-1].variant == "fused_winograd"
