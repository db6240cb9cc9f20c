from pathlib import Path

import numpy as np
import pytest

from mlx_kiln.compiler.options import PASS_NAMES
from tests.frontends.onnx.support import Sketch
from tests.report.models import HOSTILE, decoder, inspected, ones


def near_misses(source, **options):
    passes = inspected(source, **options).passes
    return {miss.reason: miss.nodes for each in passes for miss in each.declined}


def step_of(op, source, **options):
    (step,) = (step for step in inspected(source, **options).plan.steps if step.op == op)
    return step


def test_each_pass_has_its_time_counts_and_rewrites():
    inspection = inspected(decoder(), disable=["patches"])
    passes = {each.name: each for each in inspection.passes}
    assert list(passes) == ["specialise", *(name for name in PASS_NAMES if name != "patches")]
    assert all(each.seconds > 0 for each in inspection.passes)
    counts = [5, *(each.nodes_after for each in inspection.passes)]
    assert [each.nodes_before for each in inspection.passes] == counts[:-1]
    assert counts[-1] == len(inspection.plan.steps)
    raising = passes["raise_activations"]
    assert (raising.fired, raising.nodes_before - raising.nodes_after) == ({"silu": 1}, 1)


@pytest.mark.parametrize("target", ["metal", "cuda"])
def test_a_linear_resize_is_a_near_miss_and_a_nearest_one_is_not(target):
    ((reason, nodes),) = near_misses(decoder("linear"), target=target).items()
    assert reason.startswith("not folded: the Resize is linear")
    assert nodes == ("Resize", "Conv")
    assert not near_misses(decoder("nearest"), target=target, kernels="generated")


def test_what_a_stock_convolution_cannot_take_in():
    sketch = Sketch()
    both = sketch.op("Concat", sketch.input(ones(1, 16, 4, 4)), "x0", axis=1)
    sketch.op("Tanh", sketch.op("Conv", both, ones(4, 16, 3, 3), group=2))
    gather, epilogue = near_misses(sketch.model())
    assert gather.startswith("not folded: MLX's own convolution needs the concat stored")
    assert epilogue.startswith("not fused: MLX's own convolution takes no epilogue")
    assert all("conv.direct_channels" in reason for reason in (gather, epilogue))


def after_a_norm(follow):
    sketch = Sketch()
    normal = sketch.op("LayerNormalization", sketch.input(ones(4, 8)), ones(8))
    return sketch.model(*follow(sketch, normal))


def long_chain(sketch, x):
    for _ in range(60):
        x = sketch.op("Tanh", x)
    return [x]


@pytest.mark.parametrize(
    ("follow", "reason"),
    [
        (lambda s, x: [x, s.op("Mul", x, 2 * ones(8))], "the layer_norm is also needed without"),
        (lambda s, x: [s.op("Add", x, s.input(ones(3, 4, 8)))], "its size differs"),
        (lambda s, x: [s.op("Cast", x, to=7)], "floats of up to 32 bits"),
        (lambda s, x: [s.op("Add", s.op("Transpose", x), s.input(ones(8, 4)))], "another order"),
        (long_chain, "the layer_norm before it is full"),
    ],
)
def test_what_a_norm_cannot_take_in(follow, reason):
    (found,) = near_misses(after_a_norm(follow))
    assert reason in found


@pytest.mark.parametrize(("limit", "variant"), [(256, "fused"), (255, "given_moments")])
def test_a_norm_names_its_threshold(limit, variant):
    thresholds = {"group_norm.fused_elements": limit}
    step = step_of("group_norm", decoder(), thresholds=thresholds)
    assert (step.variant, step.thresholds) == (variant, thresholds)


@pytest.mark.parametrize(
    ("width", "size", "is_winograd", "cited"),
    [
        (128, 32, True, {"channels", "positions"}),
        (96, 32, False, {"channels"}),
        (128, 31, False, {"positions"}),
    ],
)
def test_a_convolution_names_the_thresholds_that_decided(width, size, is_winograd, cited):
    thresholds = {"conv.winograd_channels": 256, "conv.winograd_positions": 4096}
    step = step_of("conv", decoder("linear", width, size), thresholds=thresholds)
    assert ("winograd" in step.variant) == is_winograd
    assert step.thresholds == {k: n for k, n in thresholds.items() if k.split("_")[1] in cited}


def test_stages_are_summed_and_what_waits_is_named():
    path = Path(__file__).parents[1] / "frontends" / "version_1" / "sparse.kiln"
    sparse = inspected(path, {"coords": (9, 4), "features": (9, 2)})
    assert sparse.plan.stages == len(sparse.passes[0].graphs) > 1
    assert sparse.passes[-1].nodes_after == len(sparse.plan.steps)
    assert max(step.memory_bytes for step in sparse.plan.steps) == sparse.plan.peak_bytes
    sketch = Sketch()
    sketch.op("Neg", sketch.op("NonZero", sketch.input(np.arange(4))))
    assert "depends on data, at 'NonZero_0'" in str(inspected(sketch.model()))


def test_names_cannot_steer_a_terminal():
    text = str(inspected(decoder("linear", name=HOSTILE)))
    assert repr(HOSTILE) in text
    assert "\x1b" not in text
