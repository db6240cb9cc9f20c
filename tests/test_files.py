"""Models, inputs and outputs as users really keep them, and results that are the caller's own."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import mlx.core as mx
import numpy as np
import onnx
import pytest

import mlx_kiln as kiln
from mlx_kiln.cli.arrays import gather_inputs
from mlx_kiln.ir.constant import VECTOR
from tests.frontends.onnx.support import Sketch

X = np.linspace(-1, 1, 2 * VECTOR, dtype=np.float32)


def adding_one():
    sketch = Sketch()
    sketch.op("Add", sketch.input(X), np.ones_like(X))
    return sketch.model()


@pytest.fixture(params=["external data", ".kiln"])
def weights(request, tmp_path):
    """A model's path, and the file that holds its weights."""
    path = tmp_path / "model.onnx"
    onnx.save(adding_one(), path, save_as_external_data=True, location="weights")
    if request.param == ".kiln":
        kiln.compile(path).save(tmp_path / "model.kiln")
        return (tmp_path / "model.kiln",) * 2
    return path, tmp_path / "weights"


@pytest.mark.parametrize("size", [0, None], ids=["emptied", "overwritten"])
def test_weights_that_change_in_place_are_refused(weights, size):
    model = kiln.compile(weights[0])
    weights[1].write_bytes(bytes(weights[1].stat().st_size if size is None else size))
    os.utime(weights[1], (1, 1))  # on a coarse clock, this test is all one tick
    with pytest.raises(kiln.ModelError, match="has changed since the model was loaded"):
        model(X)


def test_weights_outlive_their_files_name(weights):
    model = kiln.compile(weights[0])
    weights[1].unlink()
    np.testing.assert_array_equal(model(X), X + 1)


@pytest.mark.parametrize("suffix", ["textproto", "json", "onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
def test_onnxs_text_forms(tmp_path, suffix):
    sketch, path = Sketch(), tmp_path / f"model.{suffix}"
    sketch.op("Neg", sketch.input(X))
    onnx.save(onnx.shape_inference.infer_shapes(sketch.model()), path)
    np.testing.assert_array_equal(kiln.compile(path)(X), -X)
    path.write_bytes(path.read_bytes()[:-20] + b"\xff")
    with pytest.raises(kiln.ModelError, match="damaged"):
        kiln.load(path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    onnx.save(adding_one(), tmp_path / "model.onnx")
    kiln.compile("~/model.onnx", dump_dir="~/dumps").save("~/model.kiln")
    assert {path.name for path in tmp_path.iterdir()} >= {"dumps", "model.kiln"}


def test_a_folder_with_one_model_opens(tmp_path):
    onnx.save(adding_one(), tmp_path / "a.onnx")
    (tmp_path / "._a.onnx").write_bytes(b"\0\5")
    np.testing.assert_array_equal(kiln.compile(tmp_path)(X), X + 1)
    onnx.save(adding_one(), tmp_path / "b.onnx")
    with pytest.raises(kiln.ModelError, match=r"this has a\.onnx, b\.onnx"):
        kiln.load(tmp_path)


def test_8_bit_floats_in_an_input_file_keep_their_values(tmp_path):
    values = np.float32([1, 2, -1, 0.5])
    header = json.dumps({"x": {"dtype": "F8_E4M3", "shape": [4], "data_offsets": [0, 4]}}).encode()
    data = values.astype(ml_dtypes.float8_e4m3fn).tobytes()
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    np.testing.assert_array_equal(gather_inputs([f"{tmp_path}/x.safetensors"], {}, {})["x"], values)


@pytest.mark.parametrize("suffix", ["npy", "npz", "safetensors"])
def test_a_full_disk_is_an_error_and_keeps_the_older_file(tmp_path, suffix):
    sketch, older = Sketch(), tmp_path / f"y.{suffix}"
    sketch.op("Neg", sketch.input(X[:256]))
    onnx.save(sketch.model(), tmp_path / "model.onnx")
    older.write_bytes(b"older")
    script = (
        "from mlx_kiln.cli import main; from resource import *; "
        "setrlimit(RLIMIT_FSIZE, (512, 512)); main()"
    )
    arguments = ["run", tmp_path / "model.onnx", "--kernels", "stock", "--outputs", older]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.startswith("kiln: cannot write")) == (2, True)
    assert older.read_bytes() == b"older"


@pytest.mark.parametrize("has_input", [True, False])
def test_a_result_is_no_alias_of_a_weight(has_input):
    sketch = Sketch()
    others = [sketch.op("Neg", sketch.input(X))] if has_input else []
    model = kiln.compile(sketch.model(sketch.op("Identity", X), *others))
    first, *_ = model.run(sketch.feeds).values()
    np.array(first, copy=False)[:] = 7
    first += 1
    np.testing.assert_array_equal(next(iter(model.run(sketch.feeds).values())), X)


@pytest.mark.parametrize("kernels", ["generated", "stock"])
def test_another_thread_can_read_a_result(kernels):
    model = kiln.compile(adding_one(), kernels=kernels)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(model, X).result()
    assert mx.array_equal(result, mx.array(X + 1))
