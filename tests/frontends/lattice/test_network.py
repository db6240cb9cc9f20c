"""What the compiler makes of a whole network: a UNet of two levels."""

import warnings

import mlx.core as mx
import numpy as np
import pytest
import torch

import mlx_kiln as kiln
from benchmarks.measure import TORCH_DEVICE
from benchmarks.sparse import INPUTS, InTorch, Level, Written, scene, unet
from mlx_kiln.compiler.checks import first_use
from mlx_kiln.errors import FallbackWarning
from mlx_kiln.ir.ops.fusion import anchor_of
from mlx_kiln.ir.parser import parse_graph
from mlx_kiln.ir.printer import named_weights
from tests.support import assert_close

WIDTHS = (8, 8)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    model = Written("f16")
    y = unet(model, model.sparse_input("x", INPUTS), WIDTHS)
    return kiln.load(model.save(tmp_path_factory.mktemp("unet"), y=y) / "graph.mlir")


def inputs(voxels):
    return *scene(voxels), np.int32([voxels])


def plan(graph, rows, **options):
    shapes = {"x_coords": (rows, 4), "x_features": (rows, INPUTS)}
    return kiln.compile(graph, **options).plan(shapes)


def test_matches_pytorch_and_repeats_bit_for_bit(graph):
    model, arrays = kiln.compile(graph), inputs(300)
    tensors = (torch.tensor(array, device=TORCH_DEVICE) for array in arrays[:2])
    expected = InTorch(torch.float32, at_once=False).run(*tensors, WIDTHS).cpu()
    first, again = model(*arrays)[1], model(*arrays)[1]
    assert_close(first, expected, 5e-3)
    assert mx.array_equal(first.view(mx.uint16), again.view(mx.uint16))


def test_the_text_form_reads_back(graph):
    copy = parse_graph(str(graph), named_weights(graph))
    assert str(copy) == str(graph)
    results = [kiln.compile(each)(*inputs(100))[1] for each in (graph, copy)]
    assert mx.array_equal(*results)


@pytest.mark.parametrize("target", ["metal", "cuda"])
@pytest.mark.parametrize("precision", ["source", "mixed"])
def test_maps_are_shared_and_each_layer_is_one_kernel(graph, target, precision):
    steps = plan(graph, 1000, target=target, precision=precision, kernels="generated").steps
    assert sum(step.op == "neighbours" for step in steps) == 4  # each level's, down, and up
    on_features = [step for step in steps if step.launches and step.results[-1][0] == "f"]
    layers = [step for step in on_features if step.op == "conv"]
    assert [step.launches for step in layers] == [1] * 11
    assert on_features == layers


@pytest.mark.parametrize("target", ["metal", "cuda"])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_a_layer_with_a_map_is_generated_by_default(tmp_path, target, dtype):
    model = Written(dtype)
    y = model.layer("only", "same", model.sparse_input("x", INPUTS), INPUTS, 256)
    steps = plan(model.save(tmp_path, y=y), 1000, target=target).steps
    assert [step.kind for step in steps if step.op in ("conv", "gather_rows")] == ["generated"]


def test_a_new_point_count_needs_no_new_kernel(graph):
    def kernels(rows):
        return {name for step in plan(graph, rows).steps for name in step.kernels}

    assert kernels(8) == kernels(27) == kernels(64) == kernels(20_000_003)


@pytest.mark.parametrize("target", ["metal", "cuda"])
def test_nor_does_it_for_a_wide_layer(tmp_path, target):
    model = Written("f16")
    y = model.layer("first", "same", model.sparse_input("x", INPUTS), INPUTS, 256)
    folder = model.save(tmp_path, y=model.layer("second", "same", y, 256, 256))
    few, many = (plan(folder, rows, target=target).steps for rows in (100, 20_000))
    assert [step.kernels for step in few] == [step.kernels for step in many]


def test_a_similar_scene_reuses_the_plan(graph, tmp_path):
    model, (coords, features, active) = kiln.compile(graph, dump_dir=tmp_path), inputs(300)
    model(coords, features, active)
    dumps = set(tmp_path.rglob("*"))
    model(coords + np.int32([0, 2, 4, 6]), features, active - 1)
    assert set(tmp_path.rglob("*")) == dumps != set()


def test_the_gradient_matches_pytorchs(tmp_path):
    model = Written("f32")
    coarse = model.layer("first", "down", model.sparse_input("x", INPUTS), INPUTS, 4)
    y = model.layer("second", "same", model.relu(coarse), 4, 4)
    y = model.op("global_pool", y, result=model.dense, mode="sum", batch_size=1)
    compiled, (coords, features, active) = kiln.compile(model.save(tmp_path, y=y)), inputs(60)
    gradient = mx.grad(lambda x: compiled(coords, x, active).sum())(mx.array(features, mx.float32))

    x = torch.tensor(features, device=TORCH_DEVICE).float().requires_grad_()
    net, level = InTorch(torch.float32, at_once=False), Level.of(torch.tensor(coords).to(x.device))
    coarse = net.relu(net.layer("first", "down", (level, x), INPUTS, 4))
    net.layer("second", "same", coarse, 4, 4)[1].sum().backward()
    assert_close(gradient, x.grad.cpu(), 1e-5)


def test_first_use_checks_accept_every_kernel_on_few_rows(graph, untried, monkeypatch):
    deviation, rows = first_use.deviation, []

    def observed(trial, *arrays):
        rows.extend(x.shape[0] for x in map(anchor_of, trial.nodes) if x.op == "conv")
        return deviation(trial, *arrays)

    monkeypatch.setattr(first_use, "deviation", observed)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        kiln.compile(graph)(*inputs(300))
    assert 0 < max(rows) < 64
