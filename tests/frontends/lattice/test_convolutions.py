"""The ten convolutions, against dense PyTorch."""

import numpy as np
import pytest

from benchmarks.lattice_artifact import Artifact
from mlx_kiln.runtime import targets
from tests.frontends.lattice.support import ONES, Geometry, assert_sparse, cloud, run, values
from tests.support import assert_close

FORWARD = Geometry((3, 2, 1), (2, 1, 3), (1, 0, 0), (1, 2, 1))
TRANSPOSED = Geometry((3, 2, 1), (2, 1, 3), (1, 0, 2), (1, 2, 1), transposed=True)
GENERATIVE = Geometry((2, 2, 1), (2, 1, 3), transposed=True)
SUBMANIFOLD = Geometry((3, 1, 3), dilation=(1, 1, 2))
GEOMETRIES = {
    "conv3d": FORWARD,
    "target_conv3d": FORWARD,
    "conv_transpose3d": TRANSPOSED,
    "normalized_conv_transpose3d": TRANSPOSED,
    "target_conv_transpose3d": TRANSPOSED,
    "target_normalized_conv_transpose3d": TRANSPOSED,
    "generative_conv_transpose3d": GENERATIVE,
    "normalized_generative_conv_transpose3d": GENERATIVE,
    "subm_conv3d": SUBMANIFOLD,
    "normalized_subm_conv3d": SUBMANIFOLD,
}
EPS = 0.25


def check(folder, op, geometry, dtype="f32", channels=8, divides=True, **options):
    strides = (geometry.stride, ONES) if geometry.transposed else (ONES, geometry.stride)
    x, target = cloud(channels=channels, stride=strides[0]), cloud(50, 1, strides[1], seed=1)
    weight, bias = values(4, *geometry.kernel_size, channels, seed=2), values(4, seed=3)

    model, inputs = Artifact(dtype), x.inputs("x")
    operands = [model.sparse_input("x", channels, x.stride)]
    if "target" in op:
        operands.append(model.sparse_input("t", 1, target.stride))
        inputs |= target.inputs("t")
    absent = {"subm": ("stride", "padding"), "generative": ("padding", "dilation")}
    attrs = geometry.attrs(*(key for word, keys in absent.items() if word in op for key in keys))
    attrs |= {"eps": EPS} if "normalized" in op else {}
    y = model.op(op, *operands, model.weight("conv3d", weight), model.weight("bias", bias), **attrs)

    dense = geometry.convolve(x.grid(), weight)
    if "normalized" in op and divides:
        dense /= (EPS + geometry.convolve(x.ones(channels), weight**2)).sqrt()
    cells = target.cells if "target" in op else geometry.cells(x)
    outputs = run(model.save(folder, y=y), inputs, **options)
    assert_sparse(outputs, cells, geometry.read(dense, cells) + bias, dtype)


@pytest.mark.parametrize("options", [{}, {"dtype": "f16"}, {"kernels": "stock"}], ids=str)
@pytest.mark.parametrize("op", GEOMETRIES)
def test_matches_dense_pytorch(tmp_path, op, options):
    check(tmp_path, op, GEOMETRIES[op], **options)


def test_odd_channels_and_wide_indices(tmp_path):
    check(tmp_path, "conv3d", FORWARD, "f16", 3, thresholds={"index.narrow_elements": 0})


@pytest.mark.parametrize(("dilation", "divides"), [(ONES, False), ((2, 1, 1), True)])
def test_only_an_undilated_single_tap_skips_normalising(tmp_path, dilation, divides):
    check(tmp_path, "normalized_subm_conv3d", Geometry(ONES, dilation=dilation), divides=divides)


def packed(codes, scales, biases, bits):
    """Of [outputs, taps, channels], code by code."""
    each = 32 // bits
    words = np.zeros((*codes.shape[:2], codes.shape[2] // each), np.uint32)
    for channel in range(codes.shape[2]):
        words[..., channel // each] |= codes[..., channel] << (bits * (channel % each))
    order = (1, 0, 2) if codes.shape[1] == 1 else (1, 2, 0)
    parts = {"weight": words, "scales": np.float16(scales), "biases": np.float16(biases)}
    return {name: part.transpose(order) for name, part in parts.items()}


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 64)])
@pytest.mark.parametrize("taps", [1, 3])
def test_packed_weights(tmp_path, bits, group, taps):
    x, geometry = cloud(channels=40), Geometry((taps, 1, 1))
    codes = np.random.default_rng(0).integers(2**bits, size=(4, taps, 64), dtype=np.uint32)
    scales, biases = values(2, 4, taps, 64 // group)
    weight = (codes * scales.repeat(group, 2) + biases.repeat(group, 2))[..., :40]

    model = Artifact()
    source = model.sparse_input("x", 40)
    packing = f"int{bits}, group_size = {group}, scale_dtype = f16, mode = affine"
    kernel = model.weight("conv3d", packed(codes, scales, biases, bits), packing)
    y = model.op("subm_conv3d", source, kernel, **geometry.attrs("stride", "padding"))
    first_tap = packed(codes[:, :1], scales[:, :1], biases[:, :1], bits)
    matrix = model.weight("linear", first_tap, packing)
    z = model.op("linear", model.decompose(source)[1], matrix, result=model.dense)

    outputs = run(model.save(tmp_path, y=y, z=z), x.inputs("x"), kernels="stock")
    dense = geometry.convolve(x.grid(), weight.reshape(4, taps, 1, 1, 40))
    assert_sparse(outputs, x.cells, geometry.read(dense, x.cells))
    assert_close(outputs["z"][:60], x.features @ weight[:, 0].T, 1e-5)


@pytest.mark.skipif(targets.available() != ["host"], reason="it is for the simulator")
def test_on_the_tensor_units_of_an_m5(tmp_path):
    check(tmp_path, "subm_conv3d", SUBMANIFOLD, "f16", chip="M5", dump_dir=tmp_path / "dump")
    assert any("matmul2d" in x.read_text() for x in tmp_path.glob("dump/**/*.metal"))
