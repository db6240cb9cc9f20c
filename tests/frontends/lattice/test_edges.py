"""Empty, faulty and extreme inputs."""

import numpy as np
import pytest

import mlx_kiln as kiln
from benchmarks.lattice_artifact import ACTIVE, Artifact
from mlx_kiln.ir.ops.cells import RADIX
from tests.frontends.lattice.support import ONES, ZEROS, Cloud, assert_sparse, cloud, run, values

LOWEST, HIGHEST = -(2**31), 2**31 - 1
TWOS = (2, 2, 2)

pytestmark = pytest.mark.parametrize("kernels", ["auto", "stock"])


def counting(folder, op="pool3d", stride=ONES, **attrs):
    """An artifact that sums the features of each cell's neighbours, unless told otherwise."""
    model = Artifact()
    window = {"kernel_size": (3, 3, 3), "stride": ONES, "padding": ZEROS, "dilation": ONES}
    attrs = window | ({"mode": "sum"} if op == "pool3d" else {}) | attrs
    return model.save(folder, y=model.op(op, model.sparse_input("x", 8, stride), **attrs))


def ones_at(*cells, stride=ONES):
    return Cloud(np.array(cells), np.ones((len(cells), 8)), stride)


@pytest.mark.parametrize("spare", [0, 9])
def test_no_active_rows(tmp_path, kernels, spare):
    model, window = Artifact(), {"kernel_size": TWOS, "stride": TWOS}
    x, other = model.sparse_input("x", 8), model.sparse_input("z", 8)
    weight, bias = model.weight("conv3d", values(8, *TWOS, 8)), model.weight("bias", np.arange(8))
    down = model.op("conv3d", x, weight, **window, padding=ZEROS, dilation=ONES)
    plain = {"kernel_size": TWOS, "stride": ONES, "padding": ZEROS, "dilation": ONES}
    ys = {
        "grown": model.op("generative_conv_transpose3d", down, weight, **window),
        "aimed": model.op("target_conv3d", x, other, weight, bias, **plain),
        "spread": model.op("pool_transpose3d", x, other, **plain),
        "joined": model.op("sparse.cat", x, other, join="outer"),
        "none": model.op("global_pool", x, result=model.dense, mode="max", batch_size=-1),
        "mean": model.op("global_pool", x, result=model.dense, mode="avg", batch_size=2),
    }
    z = cloud()
    inputs = cloud(0).inputs("x", spare) | z.inputs("z")
    outputs = run(model.save(tmp_path, **ys), inputs, kernels=kernels)
    assert outputs["grown.active"] == [0]
    assert_sparse(outputs, z.cells, np.tile(np.arange(8), (60, 1)), name="aimed")
    assert_sparse(outputs, z.cells, np.zeros((60, 8)), name="spread")
    assert_sparse(outputs, z.cells, np.pad(z.features, ((0, 0), (8, 0))), name="joined")
    assert outputs["none"].shape == (0, 8)
    np.testing.assert_array_equal(outputs["mean"], np.zeros((2, 8)))


def test_an_empty_batch_has_no_maximum(tmp_path, kernels):
    model = Artifact()
    x = model.sparse_input("x", 8)
    y = model.op("global_pool", x, result=model.dense, mode="max", batch_size=3)
    inputs = ones_at((0, 0, 0, 0), (2, 0, 0, 0), (-1, 0, 0, 0), (5, 0, 0, 0)).inputs("x")
    with pytest.raises(kiln.InputError, match=r"global_pool.*batch 1 is empty"):
        run(model.save(tmp_path, y=y), inputs, kernels=kernels)


@pytest.mark.parametrize(
    ("name", "row", "value", "message"),
    [
        ("x_coords", 7, cloud().cells[3] * (1, *TWOS), "duplicate coordinates: row 7"),
        ("x_coords", 11, (0, 2, -3, 2), "row 11 are not multiples of the stride"),
        ("x_active", 0, 66, "more than the 65 rows"),
        ("x_active", 0, -1, "count is negative"),
    ],
)
def test_faults_are_named(tmp_path, kernels, name, row, value, message):
    model = kiln.compile(counting(tmp_path, stride=TWOS), kernels=kernels)
    good = cloud(stride=TWOS).inputs("x")
    inputs = good | {name: good[name].copy()}
    inputs[name][row] = value
    model.run(good)
    with pytest.raises(kiln.InputError, match=f"sparse_make.*{message}"):
        model.run(inputs)


def test_features_must_cover_the_coordinates(tmp_path, kernels):
    inputs = cloud().inputs("x") | {"x_features": np.zeros((64, 8))}
    with pytest.raises(kiln.InputError, match="65 rows of coordinates have 64 of features"):
        run(counting(tmp_path), inputs, kernels=kernels)


def test_cells_at_the_int32_limits_do_not_wrap_around(tmp_path, kernels):
    corners = [(0, n, n, n) for n in (HIGHEST, HIGHEST - 1, LOWEST)]
    x = ones_at(*corners, (0, LOWEST, HIGHEST, HIGHEST), (HIGHEST, 0, 0, 0), (LOWEST, 0, 0, 0))
    outputs = run(counting(tmp_path), x.inputs("x"), kernels=kernels)
    assert_sparse(outputs, x.cells, x.features * np.array([[2], [2], [1], [1], [1], [1]]))


def test_a_result_beyond_int32_is_refused(tmp_path, kernels):
    folder = counting(tmp_path, "pool_transpose3d", kernel_size=(2, 1, 1))
    outputs = run(folder, ones_at((0, HIGHEST - 1, 0, 0)).inputs("x", 9), kernels=kernels)
    assert_sparse(outputs, np.array([(0, HIGHEST - n, 0, 0) for n in (0, 1)]), np.ones((2, 8)))
    with pytest.raises(kiln.InputError, match="beyond the int32 limit"):
        run(folder, ones_at((0, HIGHEST, 0, 0)).inputs("x", 9), kernels=kernels)


def test_distant_cells_with_one_key_are_never_confused(tmp_path, kernels):
    near_miss = ones_at((0, 0, 1, 0), (0, 0, 0, RADIX + 1))
    outputs = run(counting(tmp_path), near_miss.inputs("x", 9), kernels=kernels)
    assert_sparse(outputs, near_miss.cells, near_miss.features)
    with pytest.raises(kiln.InputError, match="over the limit of 131,100 cells"):
        run(tmp_path, ones_at((0, 0, 1, 0), (0, 0, 0, RADIX)).inputs("x", 9), kernels=kernels)


def test_a_single_row(tmp_path, kernels):
    x = ones_at((0, -5, 3, 1))
    assert_sparse(run(counting(tmp_path), x.inputs("x", 0), kernels=kernels), x.cells, x.features)


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e9])
def test_a_point_without_a_cell_is_refused(tmp_path, kernels, value):
    model = Artifact()
    types = {"p": "tensor<?x3xf32>", "f": model.dense, "b": "tensor<?xi32>", "n": ACTIVE}
    grid = {"voxel_size": (1.0,) * 3, "origin": (0.0,) * 3, "stride": ONES}
    y = model.op("voxelize", *map(model.input, types, types.values()), **grid, reduction="sum")
    inputs = {"p": values(20, 3), "f": values(20, 8), "b": np.zeros(20), "n": [20]}
    inputs["p"][13, 1] = value
    with pytest.raises(kiln.InputError, match=r"point 13 is not finite, or .* int32 limit"):
        run(model.save(tmp_path, y=y), inputs, kernels=kernels)
