"""Files as tools save them, and files that are wrong."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

import mlx_kiln as kiln
from mlx_kiln.ir.types import to_numpy
from tests.frontends.onnx.draws import Draw
from tests.frontends.onnx.support import Sketch, assert_same, interpret, onnxruntime_outputs, parse

X, WEIGHT = Draw(0).normal(2, 20, 20)


def save_external(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


@pytest.fixture
def external(tmp_path):
    s = Sketch()
    s.op("MatMul", s.op("Add", s.input(X), np.float32(1)), WEIGHT)
    (tmp_path / "model").mkdir()
    return save_external(s.model(), tmp_path / "model" / "m.onnx")


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[-1].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_external_weights_behind_symlinks(external, tmp_path):
    snapshot = tmp_path / "snapshot é"
    snapshot.mkdir()
    for index, file in enumerate(list(external.parent.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(tmp_path / f"blob{index}"))
    assert_same(interpret(snapshot / "m.onnx", {"x0": X}), [(X + 1) @ WEIGHT])


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize(("dtype", "low"), [(ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)])
def test_four_bit_weights(tmp_path, dtype, low, outside):
    d, s = Draw(0), Sketch()
    steps, zeros = (d.integers(low, low + 15, shape).astype(dtype) for shape in ((15, 7), (3, 7)))
    s.op("DequantizeLinear", steps, s.input(d.normal(3, 7)), zeros, axis=0, block_size=5)
    expected = onnxruntime_outputs(s.model(), s.feeds)
    source = save_external(s.model(), tmp_path / "m.onnx") if outside else s.model()
    assert_same(interpret(source, s.feeds), expected)


def test_quantising_to_four_bits_is_refused():
    s = Sketch()
    s.op("QuantizeLinear", s.input(X), np.float32(1), np.zeros((), ml_dtypes.int4))
    with pytest.raises(kiln.UnsupportedError, match="4-bit"):
        kiln.load(s.model())


def test_external_bfloat16(tmp_path):
    s, weight = Sketch(), WEIGHT.astype(ml_dtypes.bfloat16)
    s.op("Identity", weight)
    result = kiln.compile(save_external(s.model(), tmp_path / "m.onnx"))()
    assert_same([to_numpy(result)], [weight], 0)


def test_missing_weights(external):
    (external.parent / "weights.bin").unlink()
    with pytest.raises(kiln.ModelError, match=r"weights\.bin.*missing"):
        kiln.load(external)


def test_short_weights(external):
    (external.parent / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(kiln.ModelError, match="too short"):
        kiln.load(external)


@pytest.mark.parametrize("relative", [True, False])
def test_weights_outside_the_folder(external, tmp_path, relative):
    (tmp_path / "other.bin").write_bytes(bytes(4096))
    relocate(external, location="../other.bin" if relative else str(tmp_path / "other.bin"))
    with pytest.raises(kiln.ModelError, match="outside the model's folder"):
        kiln.load(external)


@pytest.mark.parametrize("entries", [{"offset": "-4"}, {"offset": "far"}, {"length": "8"}])
def test_bad_offset_or_length(external, entries):
    relocate(external, **entries)
    with pytest.raises(kiln.ModelError, match="'w1' is damaged"):
        kiln.load(external)


def test_external_weights_need_a_path(external):
    with pytest.raises(kiln.ModelError, match="by its path"):
        kiln.load(onnx.load(external, load_external_data=False))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (pickle.dumps({"weight": 1}), "PyTorch checkpoint"),
        (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"not a model at all", "not an ONNX model"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(kiln.ModelError, match=f"m.onnx .*{cause}"):
        kiln.load(tmp_path / "m.onnx")


def test_a_pytorch_checkpoint(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "m.onnx")
    with pytest.raises(kiln.ModelError, match="PyTorch checkpoint"):
        kiln.load(tmp_path / "m.onnx")


def test_nodes_out_of_order():
    body = "y = Sub(b, a) z = Abs(x) b = Exp(a) a = Neg(x)"
    model = parse(f"g (float[20,20] x) => (y, z) {{ {body} }}")
    assert_same(interpret(model, {"x": X}), [np.exp(-X) + X, np.abs(X)])


def test_a_file_cut_anywhere(tmp_path):
    data = parse("g (float[2] x) => (y) { y = Relu(x) }").SerializeToString()
    for length in range(data.rindex(b"\x42\x04\x0a\x00") + 5):  # up to the end of the first opset
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(kiln.ModelError):
            kiln.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) y = Relu(a)", "cycle, through 'Add_0', 'Relu_1'"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "'Add_0' reads 'ghost'"),
        ("z = Relu(x)", "nothing defines the output 'y'"),
        ("y = Relu(x) y = Neg(x)", "'y' is defined twice"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ('y = Concat<axis="first">(x, x)', "'axis' has the wrong type"),
        ("y = Add(x)", "'Add_0'.*'y' is missing"),
        ("b = IsNaN(x) y = Neg(b)", r"input 0 cannot be bool\[2,3\]"),
        ("y = MatMul(x, x)", r"'MatMul_0'.*cannot multiply f32\[2,3\]"),
        ("s = Constant<value_ints=[4,-1]>() y = Reshape(x, s)", "cannot reshape"),
        ("s = Constant<value_ints=[2000000000,2000000000]>() y = ConstantOfShape(s)", "impossibly"),
        ("n = Constant<value_int=1000000000>() i = Div(n, n) y = Range(i, n, i)", "the limit is"),
    ],
)
def test_an_inconsistent_graph(body, cause):
    with pytest.raises(kiln.ModelError, match=cause):
        kiln.compile(parse(f"g (float[2,3] x) => (y) {{ {body} }}")).plan()


def test_sampling_an_empty_image():
    model = parse("g (float[1,1,0,2] x, float[1,1,1,2] at) => (y) { y = GridSample(x, at) }")
    with pytest.raises(kiln.ModelError, match="no pixel to sample"):
        kiln.compile(model).plan()


def test_a_tensor_that_claims_more_than_it_holds():
    model = parse("g (float[2] x) => (y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    model.graph.initializer[0].dims[0] = 2**40
    with pytest.raises(kiln.ModelError, match="'w' is damaged"):
        kiln.load(model)


def functions(*bodies):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    texts = (f"{header} F{index} (a) => (c) {{ {body} }}" for index, body in enumerate(bodies))
    return parse("g (float[2] x) => (y) { y = local.F0(x) }" + "\n".join(texts))


def test_a_function_that_calls_itself():
    with pytest.raises(kiln.ModelError, match="recurse"):
        kiln.load(functions("c = local.F0(a)"))


def test_functions_that_multiply_are_refused_before_they_are_unfolded():
    doubling = (f"b = local.F{index}(a) c = local.F{index}(b)" for index in range(1, 30))
    with pytest.raises(kiln.ModelError, match="over 1,000,000 nodes"):
        kiln.load(functions(*doubling, "c = Relu(a)"))


def test_one_error_lists_all_that_is_unsupported():
    model = parse("""g (float[1,1,2,2] x, string[1] words, bool c) => (y) {
        [first] a = Frobnicate(x)
        [second] b = Resize<mode="lanczos", sharpen=1>(a, , a)
        [third] d = Cast<to=17>(b)
        y = If(c) <then_branch = t () => (float[] p) { [inner] p = Frobnicate(d) },
                   else_branch = e () => (float[] q) { q = Identity(d) }>
    }""")
    with pytest.raises(kiln.UnsupportedError) as caught:
        kiln.load(model)
    assert set(str(caught.value).split("\n  ")[1:]) == {
        "input with element type STRING: 'words'",
        "operator 'Frobnicate': 'first', 'If_3/inner'",
        "Resize with mode='lanczos': 'second'",
        "Resize with attribute 'sharpen': 'second'",
        "Cast with element type FLOAT8E4M3FN: 'third'",
    }


def test_an_attribute_from_another_opset_is_not_ignored():
    with pytest.raises(kiln.UnsupportedError, match="Dropout with attribute 'ratio'"):
        kiln.load(parse("g (float[2] x) => (y) { y = Dropout<ratio=0.5>(x) }"))


@pytest.mark.parametrize("opset", [6, onnx.defs.onnx_opset_version() + 1])
def test_an_opset_whose_meaning_is_not_known(opset):
    with pytest.raises(kiln.UnsupportedError, match=f"Add with opset {opset}"):
        kiln.load(parse("g (float[2] x) => (y) { y = Add(x, x) }", opset))


def large_weights():
    d, s = Draw(1), Sketch()
    first, second = d.normal(2, 160, 160)
    steps = d.integers(-8, 7, (160, 1024)).astype(ml_dtypes.int4)
    y = s.op(
        "MatMul", s.op("Add", s.op("MatMul", s.input(d.normal(3, 160)), first), X[0, 0]), second
    )
    s.op("MatMul", y, s.op("DequantizeLinear", steps, np.float32(0.5)))
    return s


def test_large_weights_are_read_apart_and_outlive_their_file(tmp_path):
    s, path = large_weights(), tmp_path / "m.onnx"
    onnx.save(s.model(), path)
    model = kiln.compile(path, kernels="stock")
    path.write_bytes(b"another export")
    expected = kiln.compile(s.model(), kernels="stock")(**s.feeds)
    np.testing.assert_array_equal(model(**s.feeds), expected)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.7, 0.99])
def test_a_file_cut_short_among_its_weights(tmp_path, share):
    content, path = large_weights().model().SerializeToString(), tmp_path / "m.onnx"
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(kiln.ModelError, match="truncated"):
        kiln.load(path)


def test_a_large_weight_with_too_few_bytes(tmp_path):
    model = large_weights().model()
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-4]
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(kiln.ModelError, match="is damaged"):
        kiln.load(tmp_path / "m.onnx")
