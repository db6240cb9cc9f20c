"""Artifacts whose expected results come from mlx-lattice itself."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_kiln as kiln

ROOT = Path(__file__).parents[4] / "shared" / "lattice"
CASES = [
    pytest.param(manifest.parent / case["name"], case, id=case["name"])
    for manifest in sorted(ROOT.glob("*/manifest.json"))
    for case in json.loads(manifest.read_text())["cases"]
]
STORED_IN_CELL_UNITS = {
    "generative_transpose_convolution": "x_coords",
    "target_transpose_convolution": "source_coords",
    "trilinear_upsample": "source_coords",
    "pool_transpose": "source_coords",
}


def load_file(path):
    return {name: np.array(array) for name, array in mx.load(str(path)).items()}


def by_coordinate(coords, features):
    order = np.lexsort(coords.T)
    return coords[order], features[order]


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize(("folder", "case"), CASES)
def test_matches_mlx_lattice(folder, case, kernels):
    inputs = load_file(folder / "inputs.safetensors")
    expected = load_file(folder / "expected.safetensors")
    if name := STORED_IN_CELL_UNITS.get(case["name"]):
        inputs[name] = inputs[name] * np.int32([1, 2, 1, 1])
    graph = kiln.load(folder)
    model = kiln.compile(graph, kernels=kernels)
    outputs = [np.array(x) for x in model.run({k: inputs[k] for k in graph.input_types}).values()]
    if "output" in expected:
        got, wanted = outputs[0], expected["output"]
    else:
        coords, features, (active,) = outputs
        assert active == expected["output.active"][0]
        if folder.parent.name == "random":  # these are in the runtime's own row order
            np.testing.assert_array_equal(coords[:active], expected["output.coords"])
        coords, got = by_coordinate(coords[:active], features[:active])
        cells, wanted = by_coordinate(expected["output.coords"], expected["output.features"])
        np.testing.assert_array_equal(coords, cells)
    np.testing.assert_allclose(got, wanted, rtol=case["rtol"], atol=case["atol"])
