"""The .kiln file: what it keeps, what it refuses, and what every later release must read."""

import hashlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from safetensors import safe_open

import mlx_kiln as kiln
from mlx_kiln.frontends.artifact import container
from mlx_kiln.frontends.lattice.dialect import attributes_of
from mlx_kiln.ir import DType
from mlx_kiln.ir.types import to_numpy
from tests import support
from tests.frontends.onnx.support import Sketch, assert_same, onnxruntime_outputs, parse

VERSION_1 = Path(__file__).parent / "version_1"
"""Written by the first release. Never write these files again."""


def wave(*shape):
    return np.sin(np.arange(np.prod(shape)) * 0.7).reshape(shape).astype(np.float32)


def dense():
    model = parse("""dense (float[1,2,H,W] x, bool flip) => (float[1,4,A,B] y) {
        scales = Constant<value = float[4] {1, 1, 2, 2}>()
        large = Resize<mode = "nearest">(x, , scales)
        sums = Conv<pads = [1, 1, 1, 1]>(large, weight, bias)
        normal = GroupNormalization<num_groups = 2, epsilon = 0.001>(sums, bias, bias)
        y = If(flip) <then_branch = a () => (float[1,4,A,B] p) { p = Neg(normal) },
                      else_branch = b () => (float[1,4,A,B] q) { q = Identity(normal) }>
    }""")
    for name, array in {"weight": wave(4, 2, 3, 3), "bias": wave(4) + 1}.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def dense_inputs(height=5, width=3):
    return {"x": wave(1, 2, height, width), "flip": np.array(height == 5)}


def sparse_inputs():
    coords = np.int32([[0, 0, 0, 0], [0, 1, 0, 0], [0, 2, 0, 0], [0, 2, 1, 0], [1, 1, 0, 0]])
    return {"coords": coords, "features": wave(5, 2), "active": np.int32([5])}


def run(source, inputs, **options):
    return [to_numpy(x) for x in kiln.compile(source, **options).run(inputs).values()]


def bits(arrays):
    return [(x.dtype, x.shape, x.tobytes()) for x in arrays]


@pytest.fixture
def path(tmp_path):
    kiln.compile(dense()).save(tmp_path / "model.kiln")
    return tmp_path / "model.kiln"


def rewrite(path, **changes):
    """As another program would, with a right checksum."""
    metadata, tensors = container.read(path)
    kept = {key: metadata[key] for key in ("graph", "options", "tuning")}
    container.write(path, kept | changes, tensors)


def test_the_version_1_files_are_the_originals():
    digests = {x.name: hashlib.sha256(x.read_bytes()).hexdigest()[:16] for x in VERSION_1.iterdir()}
    assert digests == {"dense.kiln": "22721310879a87c3", "sparse.kiln": "572b8fa45fe598fa"}


@pytest.mark.parametrize("size", [(5, 3), (2, 4)])
def test_version_1_dense(size):
    model = kiln.compile(VERSION_1 / "dense.kiln")
    assert (model._runner.setup.options.kernels, model._runner.setup.options.disable) == (
        "generated",
        ("patches",),
    )
    assert model._runner.setup.options.thresholds == {"group_norm.fused_elements": 100_000}
    assert model._runner.setup.tuning == {"another device": "stock"}
    inputs = dense_inputs(*size)
    assert_same([to_numpy(model(**inputs))], onnxruntime_outputs(dense(), inputs))


def test_version_1_sparse():
    inputs, weight = sparse_inputs(), wave(3, 3, 1, 1, 2)
    coords, features, active = run(VERSION_1 / "sparse.kiln", inputs)
    expected = np.zeros((5, 3))
    for row, other in np.ndindex(5, 5):
        batch, x, y, z = inputs["coords"][other] - inputs["coords"][row]
        if batch == y == z == 0 and abs(x) <= 1:
            expected[row] += weight[:, x + 1, 0, 0] @ inputs["features"][other]
    assert (coords.tolist(), active.tolist()) == (inputs["coords"].tolist(), [5])
    support.assert_close(features, expected, 1e-6)


def test_version_2_traces():
    """It holds two calls of `{"y": [gain * conv(x).sort(1)]}`, for a convolution of `wave`."""
    path = VERSION_1.with_name("version_2") / "traced.kiln"
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:16] == "f535e3acee588cb2"
    for length, gain in ((5, 2.0), (4, -1.0)):
        x = wave(1, length, 2)
        expected = gain * np.sort(support.conv(x, wave(3, 2, 2)), 1)
        support.assert_close(kiln.compile(path)(x, gain=gain)["y"][0], expected, 1e-6)


def test_the_lattice_ops_of_version_1_keep_their_attributes():
    window = "taps scale start gap divisor"
    plain = "check after live count compact found batches last_batch empty_run attach devoxelize"
    frozen = {
        f"{plain} embedding": "",
        "index": f"stride given {window}",
        "neighbours": window,
        "physical trilinear": "stride",
        "locate": "voxel_size origin nearest",
        "batch_runs": "count",
        "concat": "axis",
        "reindex": "fill",
        "binary unary": "kind",
        "convolve": "group eps",
        "pool global_pool voxelize": "how",
        "linear": "group",
        "activation": "kind approximate alpha beta threshold",
        "batch_norm layer_norm rms_norm": "eps",
    }
    for ops, attributes in frozen.items():
        for op in ops.split():
            assert attributes_of(f"lattice.{op}").keys() >= set(attributes.split())


def test_a_new_process_gives_the_same_bits_at_any_shape(tmp_path):
    cases = [
        (dense(), dense_inputs()),
        (dense(), dense_inputs(2, 4)),
        (kiln.load(VERSION_1 / "sparse.kiln"), sparse_inputs()),
    ]
    for number, (source, inputs) in enumerate(cases):
        kiln.compile(source, precision="mixed").save(tmp_path / f"{number}.kiln")
        np.savez(tmp_path / f"{number}.npz", **inputs)
    expected = [run(source, inputs, precision="mixed") for source, inputs in cases]
    script = """if True:
        import sys, numpy as np, mlx_kiln as kiln
        for stem in sys.argv[1:]:
            outputs = kiln.compile(stem + ".kiln").run(dict(np.load(stem + ".npz")))
            np.savez(stem + ".out.npz", *map(np.array, outputs.values()))
    """
    stems = [str(tmp_path / str(number)) for number in range(len(cases))]
    subprocess.run([sys.executable, "-c", script, *stems], check=True)
    for stem, outputs in zip(stems, expected, strict=True):
        assert bits(np.load(f"{stem}.out.npz").values()) == bits(outputs)


@pytest.mark.parametrize("count", [0, 1, 7, 101])
def test_every_bit_of_every_type_is_kept(tmp_path, count):
    sketch, random = Sketch(), np.random.default_rng(count)
    arrays = [random.integers(2, size=count).astype(bool), np.array(-0.0, ml_dtypes.bfloat16)]
    arrays += [np.frombuffer(random.bytes(count * x.itemsize), x.numpy) for x in list(DType)[1:]]
    arrays += [np.uint32([0xFFC12345, 0x7F800001]).view(np.float32), np.int64([-(2**63)])]
    model = sketch.model(*(sketch.op("Identity", array) for array in arrays))
    kiln.compile(model).save(tmp_path / "a.kiln")
    loaded = [node.inputs[0].constant.numpy() for node in kiln.load(tmp_path / "a.kiln").outputs]
    assert bits(loaded) == bits(arrays)
    assert all(array.flags.aligned for array in loaded)


@pytest.mark.parametrize("alpha", [-0.0, 1e-45, 0.1, 3e38, -np.inf, np.nan, -np.nan])
def test_float_attributes_are_exact(tmp_path, alpha):
    sketch = Sketch()
    sketch.op("LeakyRelu", sketch.input(wave(2)), alpha=alpha)
    kiln.compile(sketch.model()).save(tmp_path / "a.kiln")
    loaded = kiln.load(tmp_path / "a.kiln").outputs[0].attrs["alpha"]
    assert np.float64(loaded).tobytes() == np.float64(np.float32(alpha)).tobytes()


@pytest.mark.parametrize("name", ["1", "_", "__metadata__", "return", 'a"\\\n%@{é\0😀\\', "0.w"])
def test_names_stay_as_they_are(tmp_path, name):
    nodes = [helper.make_node("Add", [name, f"{name}'"], [f"{name} "], name=name)]
    ends = [[helper.make_tensor_value_info(x, 1, [9])] for x in (name, f"{name} ")]
    weight = numpy_helper.from_array(wave(9), f"{name}'")
    model = kiln.compile(helper.make_model(helper.make_graph(nodes, "g", *ends, [weight])))
    model.save(tmp_path / "a.kiln")
    graph = kiln.load(tmp_path / "a.kiln")
    (add,) = graph.outputs
    assert (*graph.input_types, *graph.output_names, *add.sources) == (name, f"{name} ", name)
    assert add.inputs[1].constant.name == f"{name}'"


def test_a_loop_and_its_captures_are_kept(tmp_path):
    model = parse("""loop (float[3] x, int64 n) => (float[3] y, float[N,3] trail) {
        y, trail = Loop(n, , x) <body = b (int64 i, bool go, float[3] v)
                                     => (bool again, float[3] w, float[3] seen) {
            again = Identity(go)
            w = Add(v, x)
            seen = Neg(v)
        }>
    }""")
    kiln.compile(model, kernels="stock").save(tmp_path / "a.kiln")
    inputs = {"x": wave(3), "n": np.array(3)}
    assert_same(run(tmp_path / "a.kiln", inputs), onnxruntime_outputs(model, inputs))


def test_it_is_a_safetensors_file_with_the_documented_checksum(path):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
        tensors = {key.partition(".")[2]: file.get_tensor(key) for key in list(file.keys())}
    np.testing.assert_array_equal(tensors["weight"], wave(4, 2, 3, 3))
    assert metadata.keys() == {"format", "version", "sha256", "options", "tuning", "graph", "notes"}
    blanked = path.read_bytes().replace(metadata["sha256"].encode(), b"0" * 64)
    assert hashlib.sha256(blanked).hexdigest() == metadata["sha256"]


def test_a_given_option_overrides_a_saved_one(tmp_path):
    options = {"precision": "mixed", "kernels": "stock", "disable": ("fuse",), "tune": True}
    options |= {"memory_limit": "1.5GiB"}
    original = kiln.compile(dense(), thresholds={"group_norm.blocks": 3}, **options)
    original._runner.setup.tuning["a device"] = "stock"
    original.save(tmp_path / "a.kiln")
    loaded = kiln.compile(tmp_path / "a.kiln")
    assert (loaded._runner.setup.options, loaded._runner.setup.tuning) == (
        original._runner.setup.options,
        original._runner.setup.tuning,
    )
    defaults = {"precision": "source", "kernels": "auto", "disable": (), "tune": False}
    reset = kiln.compile(tmp_path / "a.kiln", thresholds=None, memory_limit=None, **defaults)
    assert reset._runner.setup.options == kiln.compile(dense())._runner.setup.options


def test_tuning_results_are_saved_and_used(tmp_path, monkeypatch):
    sketch = Sketch()
    sketch.op("Softmax", sketch.input(wave(2, 8)))
    kiln.compile(sketch.model(), tune=True).save(tmp_path / "a.kiln")
    (key,) = json.loads(container.read(tmp_path / "a.kiln")[0]["tuning"])
    monkeypatch.setattr("mlx_kiln.compiler.tuning.cached", None)  # nothing may be timed again
    for variant in ("stock", "fused"):
        rewrite(tmp_path / "a.kiln", tuning=json.dumps({key: variant}))
        assert [step.variant for step in kiln.compile(tmp_path / "a.kiln").plan().steps] == [
            variant
        ]


def test_the_file_is_the_same_for_every_target(tmp_path, path):
    for target in ("host", "cuda", "metal"):
        kiln.compile(dense(), target=target).save(tmp_path / "other.kiln")
        assert (tmp_path / "other.kiln").read_bytes() == path.read_bytes()
    assert kiln.compile(tmp_path / "other.kiln")._runner.setup.options.target == "auto"


def test_saving_over_the_source(path):
    before, model = path.read_bytes(), kiln.compile(path)
    model.save(path)
    assert path.read_bytes() == before
    kiln.compile(VERSION_1 / "sparse.kiln").save(path)
    assert_same([to_numpy(model(**dense_inputs()))], onnxruntime_outputs(dense(), dense_inputs()))


def test_a_process_killed_while_saving_leaves_the_earlier_file(path):
    before = path.read_bytes()
    script = """if True:
        import os, signal, sys, mlx_kiln as kiln
        model = kiln.compile(sys.argv[1], precision="mixed")
        kiln.ir.Constant.numpy = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        model.save(sys.argv[1])
    """
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert len(list(path.parent.iterdir())) == 2, "it had begun to write"
    assert path.read_bytes() == before


def test_any_changed_byte_and_any_other_length_is_refused(path):
    data = path.read_bytes()
    flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
    for damaged in (*flipped, *(data[:n] for n in range(0, len(data), 31)), data[:-1], data + b" "):
        path.write_bytes(damaged)
        cause = "version is 3" if b'"version":"3"' in damaged else "cut short or altered"
        with pytest.raises(kiln.ModelError, match=rf"model\.kiln.*{cause}"):
            kiln.load(path)


def test_a_newer_version_says_so(path):
    path.write_bytes(path.read_bytes().replace(b'"version":"2"', b'"version":"3"'))
    with pytest.raises(kiln.ModelError, match=r"version is 3.*upgrade"):
        kiln.load(path)


def one_node(text):
    return {"graph": f'graph(%x : f32[2]) {{ %y = {text} return %y as "y" }}'}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"graph": "import os"}, "invalid IR text"),
        ({"graph": 'graph(%x) { return %x as "y" }'}, "no interface"),
        (one_node("neg(%x)"), "neg is no ONNX, MLX, ATen or lattice op"),
        (one_node("onnx.Add(%x, @absent) {opset=21, outputs=1}"), "@absent is not defined"),
        (one_node('onnx.Elu(%x) {alpha="text", opset=21, outputs=1}'), "wrong type"),
        (one_node("onnx.Elu(%x) {beta=1.0, opset=21, outputs=1}"), "no attribute 'beta'"),
        (one_node("onnx.Elu(%x) {opset=21, outputs=1} : f32[2]"), "has no type"),
        (one_node("onnx.Elu(%x)"), "does not follow the format"),
        (one_node('lattice.neighbours(%x) {taps=["text"]}'), "wrong type"),
        ({"tuning": '{"key": 1}'}, "not text"),
        ({"options": "3"}, "does not follow the format"),
        ({"options": '{"precision": "int4"}'}, "saved options are not valid"),
        ({"options": '{"colour": 1}'}, "'colour': upgrade"),
    ],
)
def test_malformed_contents_are_refused(path, changes, message):
    rewrite(path, **changes)
    with pytest.raises(kiln.ModelError, match=message):
        kiln.compile(path)


def test_a_pass_or_threshold_that_is_gone_is_ignored(path):
    rewrite(path, options=json.dumps({"disable": ["old", "fuse"], "thresholds": {"old.size": 1}}))
    with pytest.warns(UserWarning, match="'old") as caught:
        options = kiln.compile(path)._runner.setup.options
    assert (len(caught), options.disable, options.thresholds) == (2, ("fuse",), {})


def test_what_cannot_be_saved_or_read_is_named(tmp_path):
    with pytest.raises(kiln.ModelError, match="cannot be read"):
        kiln.load(tmp_path / "missing.kiln")
    with pytest.raises(kiln.InputError, match=r"must end in \.kiln"):
        kiln.compile(dense()).save(tmp_path / "model.onnx")
    with pytest.raises(kiln.InputError, match="cannot write"):
        kiln.compile(dense()).save(tmp_path / "missing" / "model.kiln")
    sketch = support.Sketch()
    with pytest.raises(kiln.UnsupportedError, match="neg is no ONNX, MLX, ATen or lattice op"):
        kiln.compile(sketch.graph(sketch.emit("neg", sketch.input(2)[0]))).save(tmp_path / "a.kiln")
    assert not list(tmp_path.iterdir())
