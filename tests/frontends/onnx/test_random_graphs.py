"""Random graphs, through every pass and generated kernel, against onnxruntime."""

import numpy as np
import pytest

import mlx_kiln as kiln
from tests.frontends.onnx.draws import Draw
from tests.frontends.onnx.graphs import random_graph
from tests.frontends.onnx.support import Sketch, assert_same, onnxruntime_outputs


@pytest.mark.parametrize(
    ("kernels", "seed"),
    [*(("stock", seed) for seed in range(100)), *(("generated", seed) for seed in range(10))],
)
def test_random_graph_matches_onnxruntime(kernels, seed):
    model, feeds = random_graph(seed)
    results = kiln.compile(model, kernels=kernels).run(feeds)
    assert_same([np.array(x) for x in results.values()], onnxruntime_outputs(model, feeds), 1e-4)


def test_a_one_dimensional_residual_whose_transpose_is_its_own_inverse():
    d, s = Draw(0), Sketch()
    x = s.input(d.normal(1, 3, 5))
    s.op("Add", s.op("Conv", x, d.normal(3, 3, 1)), x)
    result = np.array(kiln.compile(s.model())(**s.feeds))
    assert_same([result], onnxruntime_outputs(s.model(), s.feeds))
