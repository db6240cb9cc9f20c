"""Pooling, upsampling, joins and the point ops, against dense PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mlx_kiln as kiln
from benchmarks.lattice_artifact import ACTIVE, Artifact
from tests.frontends.lattice.support import (
    ONES,
    REACH,
    TOLERANCE,
    Geometry,
    assert_sparse,
    cloud,
    run,
    values,
)
from tests.support import assert_close

SAME = Geometry(ONES)


@pytest.fixture(params=[("f32", "auto"), ("f16", "auto"), ("f32", "stock")], ids="-".join)
def setup(request, tmp_path):
    """An artifact, and a function that runs it."""
    dtype, kernels = request.param
    model = Artifact(dtype)

    def execute(inputs, **ys):
        folder = model.save(tmp_path, **ys)
        assert_kernels_serve_other_sizes(folder, inputs)
        return run(folder, inputs, kernels=kernels)

    return model, execute


def assert_kernels_serve_other_sizes(folder, inputs):
    def kernels(more):
        shapes = {k: (len(x) + more * (len(x) > 1), *np.shape(x)[1:]) for k, x in inputs.items()}
        steps = kiln.compile(folder, kernels="generated").plan(shapes).steps
        return {name for step in steps for name in step.kernels}

    assert kernels(0) == kernels(100_003)


def mean(geometry, x, taps=1.0):
    total = geometry.spread(x.ones(), taps)
    return geometry.spread(x.grid(), taps) / torch.where(total > 0, total, 1)


def test_pools(setup):
    (model, execute), x = setup, cloud()
    geometry = Geometry((3, 2, 1), (2, 1, 3), (1, 0, 0), (1, 2, 1))
    lowest = geometry.padded(x.grid(fill=-np.inf), -np.inf)
    expected = {
        "sum": geometry.spread(x.grid()),
        "avg": mean(geometry, x),
        "max": F.max_pool3d(lowest, geometry.kernel_size, geometry.stride, 0, geometry.dilation),
    }
    source, cells = model.sparse_input("x", 8), geometry.cells(x)
    pools = {mode: model.op("pool3d", source, mode=mode, **geometry.attrs()) for mode in expected}
    outputs = execute(x.inputs("x"), **pools)
    assert np.isinf(geometry.read(expected["max"], cells)).any()  # some cells have no contributor
    for mode, dense in expected.items():
        assert_sparse(outputs, cells, geometry.read(dense, cells), model.dtype, mode)


@pytest.mark.parametrize("op", ["pool_transpose3d", "trilinear_upsample3d"])
def test_upsampling_with_and_without_a_target(setup, op):
    (model, execute), x, target = setup, cloud(stride=(2, 1, 3)), cloud(50, 1, seed=1)
    if op == "pool_transpose3d":
        geometry = Geometry((3, 2, 1), x.stride, (1, 0, 2), (1, 2, 1), transposed=True)
        attrs, dense = geometry.attrs(), mean(geometry, x)
    else:
        geometry = Geometry((3, 1, 5), x.stride, (1, 0, 2), transposed=True)
        tents = np.outer([1, 2, 1], [1, 2, 3, 2, 1])[:, None] / 6
        attrs, dense = {"stride": x.stride}, mean(geometry, x, tents)
    source = model.sparse_input("x", 8, x.stride)
    free = model.op(op, source, **attrs)
    aimed = model.op(op, source, model.sparse_input("t", 1), **attrs)
    outputs = execute(x.inputs("x") | target.inputs("t"), free=free, aimed=aimed)
    for name, cells in {"free": geometry.cells(x), "aimed": target.cells}.items():
        assert_sparse(outputs, cells, geometry.read(dense, cells), model.dtype, name)


def test_global_pools(setup):
    (model, execute), x = setup, cloud(150)
    source = model.sparse_input("x", 8)
    sizes = {"sum": 4, "avg": 3, "max": -1}  # the trailing batches are empty
    pools = {
        mode: model.op("global_pool", source, result=model.dense, mode=mode, batch_size=size)
        for mode, size in sizes.items()
    }
    outputs = execute(x.inputs("x"), **pools)
    for mode, reduce in {"sum": np.sum, "avg": np.mean, "max": np.max}.items():
        expected = np.zeros((max(sizes[mode], 2), 8))
        expected[:2] = [reduce(x.features[x.cells[:, 0] == batch], 0) for batch in (0, 1)]
        assert_close(outputs[mode], expected, TOLERANCE[model.dtype])


def test_joins(setup):
    (model, execute), x, z = setup, cloud(120), cloud(100, seed=1)
    operands = model.sparse_input("x", 8), model.sparse_input("z", 8)
    left, right = x.ones()[:, 0] > 0, z.ones()[:, 0] > 0
    joins = {"inner": left & right, "left": left, "right": right, "outer": left | right}
    cells = {join: np.argwhere(mask.numpy()) - SAME.zero for join, mask in joins.items()}
    cases = {"moved": (model.op("sparse.reindex", *operands, fill=3.0), "right", x.grid(fill=3.0))}
    ops = ("add", "sub", "mul", "maximum", "minimum")
    for op, join in zip(ops, (*joins, "outer"), strict=True):
        y = model.op("sparse.binary", *operands, op=op, join=join, lhs_fill=0.5, rhs_fill=-2.0)
        cases[op] = y, join, getattr(torch, op)(x.grid(fill=0.5), z.grid(fill=-2.0))
    for join in ("inner", "outer"):
        y = model.op("sparse.cat", *operands, join=join)
        cases[join] = y, join, torch.cat([x.grid(), z.grid()], 1)
    outputs = execute(x.inputs("x") | z.inputs("z"), **{k: case[0] for k, case in cases.items()})
    for name, (_, join, dense) in cases.items():
        assert_sparse(outputs, cells[join], SAME.read(dense, cells[join]), model.dtype, name)


def test_points(setup):
    (model, execute), x = setup, cloud(250)
    grid = {"voxel_size": (0.5, 1.0, 2.0), "origin": (0.25, 0.0, -1.0)}
    points, features, batch = values(90, 3, seed=1), values(90, 8, seed=2), np.arange(90) % 2
    points[80:], features[80:] = np.nan, np.nan
    types = {"p": "tensor<?x3xf32>", "f": model.dense, "b": "tensor<?xi32>", "n": ACTIVE}
    p, f, *rest = (model.input(*item) for item in types.items())
    source = model.sparse_input("x", 8)
    ys = {
        how: model.op("voxelize", p, f, *rest, **grid, reduction=how, stride=(2, 2, 2))
        for how in ("sum", "mean")
    } | {
        how: model.op("devoxelize", p, source, *rest, **grid, interpolation=how, result=model.dense)
        for how in ("nearest", "linear")
    }
    outputs = execute({"p": points, "f": features, "b": batch, "n": [80]} | x.inputs("x"), **ys)

    places, batch = (points[:80] - grid["origin"]) / grid["voxel_size"], batch[:80]
    own = np.column_stack([batch, np.floor(places)]).astype(int)
    cells = np.unique(own, axis=0)
    members = (cells[:, None] == own).all(-1)
    sums = members @ features[:80]
    assert_sparse(outputs, cells, sums, model.dtype, "sum")
    assert_sparse(outputs, cells, sums / members.sum(1, keepdims=True), model.dtype, "mean")
    for how, at in {"nearest": np.floor(places + 0.5), "linear": places}.items():
        unit = torch.tensor((at + REACH) / (REACH - 0.5) - 1).flip(1).expand(2, 1, 1, 80, 3)
        sampled = F.grid_sample(x.grid(), unit, align_corners=True)[batch, :, 0, 0, np.arange(80)]
        assert_close(outputs[how], F.pad(sampled, (0, 0, 0, 10)), TOLERANCE[model.dtype])


def test_a_mean_in_half_precision_does_not_overflow(tmp_path):
    model, x = Artifact(), cloud(150)
    x.features = 1000 + x.features
    source, identity = model.sparse_input("x", 8), np.eye(8).reshape(8, *ONES, 8)
    y = model.op(
        "subm_conv3d", source, model.weight("conv3d", identity), kernel_size=ONES, dilation=ONES
    )
    y = model.op("global_pool", y, result=model.dense, mode="avg", batch_size=2)
    outputs = run(model.save(tmp_path, y=y), x.inputs("x"), precision="float16")
    assert_close(outputs["y"], [x.features[x.cells[:, 0] == b].mean(0) for b in (0, 1)], 1e-3)
