"""Every legal spelling of an artifact is read, and every other gets a clear error."""

import random
import re
import warnings

import numpy as np
import pytest

import mlx_kiln as kiln
from benchmarks.lattice_artifact import DIGEST, Artifact
from mlx_kiln.frontends.lattice.syntax import MAX_BYTES
from tests.frontends.lattice.support import Geometry, cloud, run, values

TOKEN = re.compile(r'"[^"]*"|->|[-+\w.%@#!]+|\S')
GENERIC = rf"""
!s = !lattice.sparse_tensor<dtype = f32, rank = 3, coord = batch_x_y_z, feature = row_channel>
!c = tensor<? x 4 x i32>  !f = tensor<?x?xf32>  !n = tensor<1xi32>
#ones = array<i64: 1, 1, 1>
"builtin.module"() ({{
  "func.func"() <{{function_type = (!c, !f, !n) -> !f, sym_name = "forward"}}> ({{
  ^bb0(%arg0: !c, %arg1: !f, %arg2: !n):
    %0 = "lattice.sparse.make"(%arg0, %arg1, %arg2)
      <{{coord_order = #lattice.coord<batch_x_y_z>}}> {{stride = #ones}} : (!c, !f, !n) -> !s
    %1 = "lattice.weight"() <{{sym_name = "w", "storage_key" = "\770", packing =
      #lattice.packing<dense>, layout = #lattice.weight_layout<conv3d_o_xyz_i>}}>
      : () -> !lattice.weight<conv3d, f32>
    %2 = "lattice.subm_conv3d"(%0, %1) {{dilation = #ones, accumulation = "canonical_f32",
      kernel_size = array<i64: 3, 1, 1>}} : (!s, !lattice.weight<conv3d, f32>) -> !s
    %3 = lattice.sparse.binary %2, %0 {{op = #lattice.binary_op<maximum>, rhs_fill = 1.0e-05 : f32,
      join = #lattice.join<left>, lhs_fill = 0xFF800000 : f32}} : (!s, !s) -> !s
    %4:3 = "lattice.sparse.decompose"(%3) : (!s) -> (!c, !f, !n)
    "func.return"(%4#1) : (!f) -> ()
  }}) : () -> ()
}}) {{lattice.ir_version = 2 : i64, lattice.schema_digest = "{DIGEST}",
  lattice.input_names = ["c", "f", "n"], lattice.input_roles = ["tensor", "tensor", "tensor"],
  lattice.output_names = ["y"], lattice.output_roles = ["tensor"],
  lattice.weight_file = "weights.safetensors"}} : () -> ()
"""


@pytest.fixture
def folder(tmp_path):
    model = Artifact()
    x, weight = model.sparse_input("x", 8), model.weight("conv3d", values(4, 2, 2, 2, 8))
    y = model.op("conv3d", x, weight, **Geometry((2, 2, 2), (2, 2, 2)).attrs())
    y = model.relu(model.batch_norm(y, *np.ones((4, 4))))
    return model.save(tmp_path, y=y)


def edit(folder, change):
    path = folder / "graph.mlir"
    path.write_bytes(change(path.read_text()).encode())
    return folder


@pytest.mark.parametrize("gap", ["\r\n", "\r", "\t", ' // a "comment <{\n'])
def test_gaps_between_tokens_change_nothing(folder, gap):
    before = str(kiln.load(folder))
    assert str(kiln.load(edit(folder, lambda text: gap.join(TOKEN.findall(text))))) == before


def test_generic_form_and_aliases(tmp_path):
    model = Artifact()
    model.weight("conv3d", np.reshape([1, 2, 3], (1, 3, 1, 1, 1)))
    edit(model.save(tmp_path), lambda _: GENERIC)
    inputs = {"c": [[0, x, 0, 0] for x in (5, -1, 4)], "f": [[1], [10], [100]], "n": [3]}
    assert run(tmp_path, inputs, kernels="stock")["y"].tolist() == [[102], [20], [203]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 2", "version = 1", "ir_version is 1, but only 2"),
        (DIGEST, "eb5aaff9", "schema_digest is 'eb5aaff9'"),
        ('file = "', 'file = "../', "weight_file is '../weights.safetensors'"),
        ('["y"]', '["y", "z"]', "output_names must be 1 strings"),
        ('"x_active"]', '"x_coords"]', "input name is empty or repeated"),
        ('"w1"', '"gone"', "line 12, column 11: .*'gone' is missing"),
        (
            "size = array<i64: 2",
            "size = array<i64: 3",
            r"'w1' has the wrong shape: f32\[4,2,2,2,8\]",
        ),
        ("x8xf32", "x7xf32", r"'w1' has the wrong shape: .* where f32\[\?,2,2,2,7\]"),
        ("stride = array<i64: 2", "stride = array<i64: 0", "stride must be an array of three"),
        ("dilation =", "dilations =", "conv3d: it lacks the attribute dilation"),
        ("{eps", "{momentum = 1, eps", "batch_norm has no attribute 'momentum'"),
        ("{eps", "{eps = 1, eps", "eps is given twice"),
        ("<relu>", "<elu>", "kind must be .* one of relu"),
        (
            "lattice.conv3d",
            "lattice.conv2d",
            "line 13, column 16: lattice.conv2d: there is no such",
        ),
        ("make0, %w1", "make0, %w9", "line 13, column 46: %w9 is not defined"),
        ("%w1 =", "%x_coords =", "%x_coords is defined twice"),
        ("weight<conv3d", "weight<linear", "declared as .*linear.*, but is a conv3d weight"),
        ("rank = 3", "rank = 2", "type .* is unknown"),
        ("%w1 =", "%w1 ?", r"line 12, column 9: unexpected '\?"),
        ("  }\n}", "", "the text ends early"),
        ('["y"]', "[" * 40 + "]" * 40, "nest deeper than the limit of 32"),
        ("version = 2", "version = " + "2" * 5000, "over the limit of 400 characters"),
        ("module", " " * MAX_BYTES + "module", "over the limit of 4 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_fault_is_named(folder, old, new, message):
    with pytest.raises(kiln.ModelError, match=message):
        kiln.load(edit(folder, lambda text: text.replace(old, new)))


def test_damaged_and_missing_files(folder):
    weights = folder / "weights.safetensors"
    whole = weights.read_bytes()
    for length in (0, 7, 40, len(whole) - 1):
        weights.write_bytes(whole[:length])
        with pytest.raises(kiln.ModelError, match=r"weights\.safetensors is damaged"):
            kiln.load(folder)
    weights.unlink()
    with pytest.raises(kiln.ModelError, match=r"weights\.safetensors is missing"):
        kiln.load(folder)
    (folder / "graph.mlir").unlink()
    with pytest.raises(kiln.ModelError, match=r"cannot read .*graph\.mlir"):
        kiln.load(folder)


@pytest.mark.parametrize(
    ("op", "size", "stride", "padding", "expected"),
    [
        ("conv3d", 2, 2, 0, []),
        ("conv3d", 2, 2, 1, ["outputs every cell"]),
        ("conv3d", 3, 1, 0, ["does not centre", "outputs every cell"]),
        ("conv_transpose3d", 2, 1, 0, ["returns to the cells"]),
    ],
)
def test_warns_where_the_exporter_disagrees(tmp_path, op, size, stride, padding, expected):
    model = Artifact()
    x, weight = model.sparse_input("x", 1), model.weight("conv3d", values(1, size, size, size, 1))
    y = model.op(op, x, weight, **Geometry((size,) * 3, (stride,) * 3, (padding,) * 3).attrs())
    with warnings.catch_warnings(record=True, action="always") as caught:
        kiln.load(model.save(tmp_path, y=y))
    assert len(caught) == len(expected)
    for warning, words in zip(caught, expected, strict=True):
        assert f"{y.name[1:]}': torch-lattice's {op} {words}" in str(warning.message)


def mutated(text, generator):
    """A token is dropped, repeated, or replaced by an odd one or by one that starts like it."""
    tokens = TOKEN.findall(text)
    at = generator.randrange(len(tokens))
    odd = ["0", "-1", "3", "1e999", "9" * 30, "0x7F", '""', "[]", "{}", "f16", "i32", "\0", "é"]
    alike = [token for token in tokens if token[0] == tokens[at][0]]
    choices = ["", f"{tokens[at]} {tokens[at]}", generator.choice(odd), generator.choice(alike)]
    tokens[at] = generator.choices(choices, (1, 1, 3, 5))[0]
    return " ".join(tokens)


def test_fuzzed_text_runs_or_is_refused(folder):
    generator, original, outcomes = random.Random(0), (folder / "graph.mlir").read_text(), set()
    inputs = cloud().inputs("x")
    for text in (original, GENERIC.replace(r"\770", "w1")) * 150:
        try:
            run(
                edit(folder, lambda _, text=text: mutated(text, generator)), inputs, kernels="stock"
            )
            outcomes.add("ran")
        except kiln.KilnError as error:
            outcomes.add(type(error))
    assert outcomes >= {"ran", kiln.ModelError}
