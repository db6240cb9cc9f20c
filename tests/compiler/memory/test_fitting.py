import json

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln
from mlx_kiln.compiler.options import Options
from mlx_kiln.ir import DType
from tests.runtime.networks import Network, decoder, measured, shallow, smallest_limit, unet
from tests.support import NO_WINOGRAD, ROUNDING, assert_close


def share_of_activations(graph, share, **options):
    thresholds = {"memory.window_bytes": 0, **NO_WINOGRAD}
    plan = kiln.compile(graph, thresholds=thresholds, **options).plan()
    return plan.weight_bytes + int(share * (plan.peak_bytes - plan.weight_bytes))


def flops(model):
    return sum(step.flops for step in model.plan().steps)


@pytest.mark.parametrize(
    ("network", "sizes"),
    [
        (decoder, (127, 65)),
        (unet, (81, 19, 21)),
        pytest.param(decoder, (41, 9, 11), marks=pytest.mark.slow),
        pytest.param(unet, (253, 131), marks=pytest.mark.slow),
    ],
)
def test_half_the_memory_gives_the_whole_image_answer(network, sizes):
    graph, arrays, expected = network(*sizes)
    limit = share_of_activations(graph, 0.5, kernels="generated")
    model = kiln.compile(graph, kernels="generated", memory_limit=limit, thresholds=NO_WINOGRAD)
    output, peak = measured(model, arrays)
    assert_close(output, expected, 1e-5)
    assert peak <= model.plan().peak_bytes <= limit


def test_a_batch_in_half_precision_keeps_each_image_its_own_statistics():
    net = Network(DType.f16)
    images = net.draw((2, 64, 12, 8), mean=np.reshape([100, -3], (2, 1, 1, 1)))
    y, expected = net.activate(net.given(images))
    model = kiln.compile(net.graph(y), thresholds={"memory.buffer_bytes": images.nbytes // 4})
    assert_close(model(images), expected, ROUNDING[DType.f16])
    assert "merge_moments" in [step.op for step in model.plan().steps]


def test_a_limit_that_the_whole_graph_meets_splits_nothing():
    graph, _, _ = decoder(127, 65)
    whole = kiln.compile(graph).plan()
    limited = kiln.compile(graph, memory_limit=share_of_activations(graph, 1)).plan()
    assert [step.ops for step in limited.steps] == [step.ops for step in whole.steps]


def test_work_is_repeated_only_when_storing_does_not_fit():
    graph, _, _ = decoder(255, 129)
    whole, stored, recomputed = (
        kiln.compile(graph, kernels="generated", memory_limit=limit)
        for limit in (
            None,
            *(share_of_activations(graph, x, kernels="generated") for x in (0.9, 0.5)),
        )
    )
    assert len(stored.plan().steps) > len(whole.plan().steps)
    assert flops(stored) < 1.02 * flops(whole)
    assert flops(recomputed) > 1.2 * flops(whole)


@pytest.mark.parametrize("network", [shallow, unet])
def test_a_refusal_names_the_smallest_limit_that_works(network):
    graph, arrays, expected = network(25, 31)
    smallest = smallest_limit(graph, kernels="stock")
    with pytest.raises(kiln.InputError, match=f"is {smallest} bytes"):
        kiln.compile(graph, kernels="stock", memory_limit=smallest - 1).run(arrays)
    output, peak = measured(kiln.compile(graph, kernels="stock", memory_limit=smallest), arrays)
    assert_close(output, expected, 1e-5)
    assert peak <= smallest


def test_attention_is_split_by_queries():
    net = Network()
    (q, queries), (k, keys), (v, values) = (net.input(1, 1201, 2, 8) for _ in range(3))
    y = net.emit("attention", q, k, v, scale=0.5, scores=DType.f32, masked_rows="nan")
    weights = np.exp(0.5 * np.einsum("bqhd,bkhd->bhqk", queries, keys))
    expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), values)
    graph = net.graph(y)
    limit = share_of_activations(graph, 0.5, kernels="stock")
    output, peak = measured(kiln.compile(graph, kernels="stock", memory_limit=limit), net.arrays)
    assert_close(output, expected, 1e-5)
    assert peak <= limit


def test_the_gradient_of_a_split_model_is_that_of_the_whole():
    graph, arrays, _ = shallow(25, 31)
    thin = {"memory.buffer_bytes": 2**12}
    split, whole = (kiln.compile(graph, kernels="stock", thresholds=x) for x in (thin, None))
    assert len(split.plan().steps) > 2 * len(whole.plan().steps)
    x = mx.array(arrays["x0"])
    gradients = [mx.grad(lambda x, f=f: mx.square(f(x)).sum())(x) for f in (split, whole)]
    assert_close(*gradients, 1e-4)


def test_the_bit_exact_mode_never_splits_a_group_norm():
    graph, _, _ = decoder(127, 65, dtype=DType.f16)
    options = {"numerics": "torch-x86_64", "thresholds": {"memory.window_bytes": 0}}
    plan = kiln.compile(graph, memory_limit=smallest_limit(graph, **options), **options).plan()
    norms = [step for step in plan.steps if step.variant in ("torch_scalar", "torch_vector")]
    assert len(norms) == sum(node.op == "group_norm" for node in graph.nodes) > 0


def test_with_no_limit_launches_stay_short_and_buffers_small():
    graph, _, _ = decoder(255, 129)
    caps = {"launch.flops": 20_000_000, "memory.buffer_bytes": 1_500_000}
    for name, cap in caps.items():
        for thresholds, is_within in (({}, False), ({name: cap}, True)):
            model = kiln.compile(graph, kernels="generated", thresholds=thresholds)
            steps = model.plan().steps
            sizes = [4 * np.prod(json.loads(x[3:])) for step in steps for x in step.results]
            found = [step.flops for step in steps] if name == "launch.flops" else sizes
            assert (max(found) <= cap) == is_within


def test_with_no_limit_the_working_set_is_met_if_it_can_be_and_never_refuses():
    graph, _, _ = shallow(255, 129)
    working_set = share_of_activations(graph, 0.9, kernels="generated")
    fitting, tiny = (
        kiln.compile(graph, kernels="generated", thresholds={"memory.working_set_bytes": x}).plan()
        for x in (working_set, 1)
    )
    assert tiny.peak_bytes < fitting.peak_bytes <= working_set


@pytest.mark.parametrize(
    ("limit", "count"),
    [(123, 123), (2e9, 2 * 10**9), ("4096", 4096), ("1.5GiB", 3 * 2**29), ("20 mb", 20 * 10**6)],
)
def test_a_limit_is_bytes_or_text(limit, count):
    assert Options(memory_limit=limit).limit_bytes == count


@pytest.mark.parametrize(
    "limit", [0, -1, True, float("nan"), float("inf"), "", "3 GiBs", "1G", [1]]
)
def test_any_other_limit_is_refused(limit):
    with pytest.raises(kiln.InputError, match="memory_limit is a number of bytes"):
        Options(memory_limit=limit)


@pytest.mark.parametrize("target", ["metal", "cuda"])
def test_the_smallest_limit_is_that_of_the_variants_without_scratch(target):
    net = Network(DType.f16)
    graph = net.graph(net.convolve(net.convolve(net.input(1, 64, 64, 256), 256), 256)[0])
    direct = smallest_limit(graph, target=target, kernels="generated", thresholds=NO_WINOGRAD)
    assert smallest_limit(graph, target=target) <= direct
