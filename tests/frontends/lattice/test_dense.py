"""The ops on dense tensors, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mlx_kiln as kiln
from benchmarks.lattice_artifact import Artifact
from tests.frontends.lattice.support import TOLERANCE, run, values
from tests.support import assert_close

ACTIVATIONS = {
    ("relu", "none"): F.relu,
    ("sigmoid", "none"): F.sigmoid,
    ("silu", "none"): F.silu,
    ("tanh", "none"): F.tanh,
    ("leaky_relu", "none"): lambda x: F.leaky_relu(x, 0.1),
    ("softplus", "none"): lambda x: F.softplus(x, 2.0, 1.0),
    ("gelu", "none"): F.gelu,
    ("gelu", "precise"): F.gelu,
    ("gelu", "tanh"): lambda x: F.gelu(x, approximate="tanh"),
    ("gelu", "fast"): lambda x: x * F.sigmoid(1.702 * x),
}


@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_matches_pytorch(tmp_path, dtype):
    model, x, indices = Artifact(dtype), torch.tensor(values(9, 8)), np.int32([4, 0, 4, 2])
    x[0, :3] = torch.tensor([0.5, 1.5, -2.5])
    scale, bias, mean, variance = torch.tensor(values(4, 8, seed=1)).abs()
    matrix = torch.tensor(values(8, 8, seed=2))
    source, wide = model.input("x", model.dense), "tensor<?x?xf32>"
    s, m, v = (model.weight("channel", vector) for vector in (scale, mean, variance))
    b = model.weight("bias", bias)
    ys, expected = {}, {}

    def case(reference, op, *operands, result=model.dense, **attrs):
        name = f"{op}{len(ys)}"
        ys[name], expected[name] = model.op(op, *operands, result=result, **attrs), reference

    for (kind, approximate), function in ACTIVATIONS.items():
        numbers = {"alpha": 0.1, "beta": 2.0, "threshold": 1.0}
        case(function(x), "activation", source, kind=kind, approximate=approximate, **numbers)
    case(x.exp(), "elementwise", source, kind="exp", result=wide)
    case(x.round(), "elementwise", source, kind="round", result=wide)
    case(x.softmax(1), "softmax", source, axis=-1, result=wide)
    normal = F.batch_norm(x, mean, variance, scale, bias, eps=0.01)
    case(normal, "batch_norm", source, s, b, m, v, eps=0.01)
    case(F.layer_norm(x, [8], scale, bias, 0.01), "layer_norm", source, s, b, eps=0.01)
    case(F.rms_norm(x, [8], scale, 0.01), "rms_norm", source, s, eps=0.01)
    case(F.linear(x, matrix, bias), "linear", source, model.weight("linear", matrix), b)
    table = model.weight("embedding", matrix)
    case(matrix[indices], "embedding_lookup", model.input("i", "tensor<?xi32>"), table)

    outputs = run(model.save(tmp_path, **ys), {"x": x, "i": indices})
    for name, reference in expected.items():
        assert outputs[name].dtype == (np.float32 if ys[name].type == wide else model.numpy)
        assert_close(outputs[name], reference, TOLERANCE[dtype])
    with pytest.raises(kiln.InputError, match="index 8 is out of range"):
        run(tmp_path, {"x": x, "i": indices * 2})
