"""Weights by name, and replacing them."""

import gc
import json
import pickle
import threading

import ml_dtypes
import mlx.core as mx
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from safetensors.torch import save_file

import mlx_kiln as kiln
from mlx_kiln.model import recent, setup
from mlx_kiln.runtime import targets
from tests.support import assert_close
from tests.weights.networks import Mixed, exported, seeded

X = torch.randn(1, 3, 6, 6, generator=torch.Generator().manual_seed(0))
PROTO = exported(seeded(Mixed()), X)
WEIGHTS = {x.name: numpy_helper.to_array(x) for x in PROTO.graph.initializer}


def holding(weights):
    proto = onnx.ModelProto()
    proto.CopyFrom(PROTO)
    for tensor in (x for x in proto.graph.initializer if x.name in weights):
        tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
    return proto


def compiled(proto, precision):
    model = kiln.compile(proto, precision=precision, thresholds={"conv.winograd_channels": 0})
    model._runner.setup.experience.pinned["conv"] = "fused_winograd"
    return model


def test_the_sources_names_shapes_and_types_are_listed():
    listed = kiln.compile(PROTO).weights
    assert {name: (x.shape, x.dtype) for name, x in listed.items()} == {
        name: (x.shape, mx.float32) for name, x in WEIGHTS.items()
    }


FACTORS = st.sampled_from([0.0, 1.0, -3.0, 1e-7, 200.0, 1e5, 1e30])
CHANGES = st.dictionaries(
    st.sampled_from(sorted(WEIGHTS)), st.tuples(st.booleans(), FACTORS), max_size=4
)


@pytest.mark.parametrize("precision", ["source", "mixed", "float16"])
@settings(max_examples=6 * settings().max_examples)
@given(rounds=st.lists(CHANGES, min_size=2, max_size=2))
def test_after_any_update_the_result_is_that_of_a_fresh_compile(precision, rounds):
    model, weights = compiled(PROTO, precision), {}
    model(X)
    for changes in rounds:
        new = {
            name: np.float32(factor) * (np.ones_like(WEIGHTS[name]) if fills else WEIGHTS[name])
            for name, (fills, factor) in changes.items()
        }
        weights |= new
        fresh = compiled(holding(weights), precision)
        np.testing.assert_array_equal(model.update(new)(X), fresh(X))
        assert model.plan().to_dict() == fresh.plan().to_dict()


@pytest.mark.parametrize("precision", ["source", "float16"])
def test_only_what_depends_on_a_weight_is_made_again(precision, monkeypatch):
    def on_device():
        return set(model._runner.planned({})[0][0].program.weights)

    model, module = compiled(PROTO, precision), seeded(Mixed(), seed=1)
    model(X)
    before = on_device()
    monkeypatch.delattr(setup, "compile_graph")
    monkeypatch.setattr(targets, "launchers", lambda _, launches: [None for _ in launches])
    model.update({"second.weight": module.second.weight})
    assert {x.name for x in on_device() - before} == {"second.weight"}
    module.second.weight[:, 0] /= 999  # which moves Winograd's balance of the channels
    model.update(module.state_dict())
    assert_close(model(X), module(X), 1e-5 if precision == "source" else 1e-2)


def test_old_weights_are_let_go():
    model = kiln.compile(exported(torch.nn.Linear(512, 512), rows := torch.randn(2, 512)))
    held = []
    gc.disable()
    try:
        for value in range(3):
            mx.eval(model.update({"weight": np.full((512, 512), value, np.float32)})(rows))
            mx.synchronize()
            held.append(mx.get_active_memory())
    finally:
        gc.enable()
    assert held[2] - held[0] < 2**19


@pytest.mark.parametrize("dynamo", [False, True])
def test_pytorchs_names_reach_weights_that_an_exporter_renamed_or_merged(dynamo):
    module = seeded(Mixed())
    module.tokens.weight.copy_(module.tokens.bias)
    module.norm.weight.copy_(module.norm.bias)
    model = kiln.compile(exported(module, X, dynamo=dynamo), kernels="stock")
    for seed in (1, 2):
        assert_close(model.update(seeded(module, seed).state_dict())(X), module(X), 1e-5)


def test_files_and_saving(tmp_path):
    module, model = seeded(Mixed(), seed=1).half(), kiln.compile(PROTO, kernels="stock")
    save_file(module.state_dict(), tmp_path / "tuned.safetensors")
    model.update(tmp_path / "tuned.safetensors").save(tmp_path / "tuned.kiln")
    saved = kiln.compile(tmp_path / "tuned.kiln")
    assert_close(saved(X), module.float()(X), 1e-5)
    np.savez_compressed(tmp_path / "other.npz", **seeded(module, seed=2).state_dict())
    saved.update(str(tmp_path / "other.npz"))
    assert_close(pickle.loads(pickle.dumps(saved))(X), module(X), 1e-5)


def sharded(folder, weights):
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    shard_of = {key: names[index % 2] for index, key in enumerate(weights)}
    for name in names:
        save_file({key: x for key, x in weights.items() if shard_of[key] == name}, folder / name)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return index


@pytest.mark.parametrize("given", ["index", "folder", "folder with no index"])
def test_shards(given, tmp_path):
    module, model = seeded(Mixed(), seed=1), kiln.compile(PROTO, kernels="stock")
    index = sharded(tmp_path, module.state_dict())
    if given == "folder with no index":
        index.unlink()
    source = index if given == "index" else tmp_path
    assert_close(model.update(source)(X), module(X), 1e-5)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(kiln.KilnError, match="of-00002"):
        model.update(source)


@pytest.mark.parametrize(
    ("shard_of", "message"),
    [
        ({"up.bias": "../model.safetensors"}, "is no index"),
        ("text", "is no index"),
        ({"lost": "model-00001-of-00002.safetensors"}, "puts 'lost' in .*, which lacks it"),
    ],
)
def test_a_wrong_index_is_named(shard_of, message, tmp_path):
    index = sharded(tmp_path, seeded(Mixed()).state_dict())
    index.write_text(json.dumps({"weight_map": shard_of}))
    with pytest.raises(kiln.ModelError, match=f"index.json {message}"):
        kiln.compile(PROTO).update(index)


def test_a_later_write_to_the_callers_array_changes_nothing():
    model, bias = kiln.compile(PROTO, kernels="stock"), np.zeros(8, np.float32)
    model.update({"up.bias": bias})
    bias += 5
    np.testing.assert_array_equal(
        model(X), kiln.compile(holding({"up.bias": 0 * bias}), kernels="stock")(X)
    )


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"frist.bias": np.zeros(8)}, "no weight 'frist.bias'. Did you mean 'first.bias'"),
        ({"first.bias": np.zeros(9)}, r"'first.bias' has shape \[9\]; expected f32\[8\]"),
        ({"first.bias": mx.zeros(8, mx.int32)}, "'first.bias' holds int32"),
        ({"first.bias": np.full(8, 1e300)}, "'first.bias' holds float64 values that f32 cannot"),
        ({"first.bias": "text"}, "'first.bias' holds <U4"),
        ("cut.safetensors", "cut.safetensors is truncated"),
        ("cut.npz", "cut.npz is truncated"),
        ("missing.npz", "cannot read .*missing.npz"),
        ("model.pt", "model.pt is neither"),
    ],
)
def test_a_wrong_update_is_named_and_changes_nothing(wrong, message, tmp_path):
    model, right = kiln.compile(PROTO, kernels="stock"), {"up.bias": np.zeros(8, np.float32)}
    save_file({"up.bias": torch.zeros(8)}, tmp_path / "cut.safetensors")
    np.savez(tmp_path / "cut.npz", **right)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    before = model(X)
    with pytest.raises(kiln.KilnError, match=message):
        model.update(tmp_path / wrong if isinstance(wrong, str) else right | wrong)
    np.testing.assert_array_equal(model(X), before)


def test_another_thread_sees_all_the_old_weights_or_all_the_new():
    model, sets = (
        kiln.compile(PROTO, kernels="stock"),
        [seeded(Mixed(), i).state_dict() for i in (1, 2)],
    )
    wanted = [np.array(model.update(each)(X)).tobytes() for each in sets]
    seen, done = [], threading.Event()

    def run():
        while not done.is_set():
            seen.append(np.array(model(X)).tobytes())

    (runner := threading.Thread(target=run)).start()
    for turn in range(40):
        model.update(sets[turn % 2])
    done.set()
    runner.join()
    assert seen and set(seen) <= set(wanted)


def test_an_initializer_that_is_an_input_is_a_default(tmp_path):
    proto = exported(seeded(Mixed()), X, keep_initializers_as_inputs=True, input_names=["x"])
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    kiln.compile(proto, kernels="stock").save(tmp_path / "model.kiln")
    model = kiln.compile(tmp_path / "model.kiln")
    assert list(model.inputs) == ["x"]
    for extra in ({"first.weight": -WEIGHTS["first.weight"]}, {}):
        feed = {"x": X.numpy(), **extra}
        assert_close(model(**feed), session.run(None, feed)[0], 1e-5)


def test_many_sizes_are_kept_while_they_take_little_memory(monkeypatch):
    module, axes = torch.nn.Linear(4, 4), {"x": {0: "rows"}}
    proto = exported(module, torch.zeros(1, 4), input_names=["x"], dynamic_axes=axes)
    model, compiles, compile_graph = kiln.compile(proto), [], setup.compile_graph
    monkeypatch.setattr(setup, "compile_graph", lambda *a: compiles.append(0) or compile_graph(*a))
    for rows in [*range(1, 41)] * 2:
        model.plan((rows, 4))
    assert len(compiles) == 40
    monkeypatch.setattr(recent, "BUDGET_BYTES", 2**21)
    for rows in (41, 40, 1):
        model.plan(np.zeros((rows, 4)))
    assert len(compiles) == 42
    assert repr(model).startswith("<kiln.Model (x: float32[?, 4]) -> (")


def test_codes_of_four_bits_as_onnx_reads_them():
    text = """<ir_version: 10, opset_import: ["": 21]>
    g (float[64] x) => (float[32] y) <float s = {0.5}> {w = DequantizeLinear(q, s) y = MatMul(x, w)}
    """
    old, new = np.random.default_rng(0).integers(-8, 8, (2, 64, 32)).astype(ml_dtypes.int4)
    proto, x = onnx.parser.parse_model(text), np.arange(64.0)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(old, "q"))
    assert_close(kiln.compile(proto).update({"q": new})(x), 0.5 * x @ new.astype(float), 1e-6)
