import gc
import subprocess
import sys

import mlx.core as mx
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import mlx_kiln as kiln
from mlx_kiln.cli.demo_model import small_decoder
from mlx_kiln.codegen.devices import DEVICES
from mlx_kiln.compiler.options import PASS_NAMES
from mlx_kiln.ir.bulk import building_in_bulk
from mlx_kiln.runtime import targets
from tests import support
from tests.support import SAME, assert_close

ROWS = np.arange(24, dtype=np.float32).reshape(3, 8) / 8 - 1


@pytest.fixture(scope="module")
def proto():
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        gate (float[rows, 8] x, int32[1] step) => (float[rows, 8] y, int32[1] next) {
            [sigmoid] s = Sigmoid(x)
            [product] y = Mul(x, s)
            next = Add(step, step)
        }""")


@pytest.fixture(scope="module")
def model(proto):
    return kiln.compile(proto)


def test_the_three_ways_to_call(model):
    by_name = model.run({"step": [2], "x": ROWS})
    assert list(by_name) == ["y", "next"]
    for y, following in (by_name.values(), model(ROWS, [2]), model(step=[2], x=mx.array(ROWS))):
        assert_close(y, support.silu(ROWS.astype("f8")), 1e-6)
        assert (y.dtype, following.dtype, following.tolist()) == (mx.float32, mx.int32, [4])


@pytest.mark.parametrize(
    "x",
    [
        ROWS.astype(np.float64),
        ROWS.astype(">f4"),
        np.asfortranarray(ROWS),
        ROWS[::-1].copy()[::-1],
        ROWS.tolist(),
        torch.tensor(ROWS, requires_grad=True),
        torch.tensor(ROWS).bfloat16(),
        mx.array(ROWS.T.copy()).T.astype(mx.float16),
    ],
    ids=["float64", "big-endian", "Fortran", "reversed", "list", "torch", "torch bf16", "mlx"],
)
def test_inputs_as_people_pass_them(model, x):
    np.testing.assert_array_equal(model(x, np.array([2]))[0], model(ROWS, [2])[0])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": ROWS}, r"'step' is missing. The model takes 'x': f32\[\?,8\], 'step': i32\[1\]"),
        ({"x": ROWS, "step": [1], "z": 1}, "no input 'z'"),
        ({"x": ROWS[0], "step": [1]}, r"'x' has shape \[8\]; expected f32\[\?,8\]"),
        ({"x": ROWS.T, "step": [1]}, r"shape \[8, 3\]"),
        ({"x": ROWS, "step": [1.5]}, "values that i32 cannot"),
        ({"x": ROWS, "step": [2**31]}, "values that i32 cannot"),
        ({"x": ROWS.astype("f8") * 1e300, "step": [1]}, "values that f32 cannot"),
        ({"x": "text", "step": [1]}, "expected f32"),
        ({"x": [[1], [1, 2]], "step": [1]}, "not an array"),
        ([ROWS, [1]], "in a dict"),
    ],
)
def test_a_wrong_input_shows_what_was_expected(model, inputs, message):
    with pytest.raises(kiln.InputError, match=message):
        model.run(inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "one of auto, metal, cuda, host"),
        ({"precision": "half"}, "one of source, mixed"),
        ({"kernels": "all"}, "one of auto, generated, stock"),
        ({"disable": ["fusion"]}, "one of .* fuse, "),
        ({"thresholds": {"norm": 1}}, "group_norm.fused_elements"),
        ({"thresholds": {"group_norm.fused_elements": -1}}, "from 0 up"),
    ],
)
def test_a_wrong_option_lists_the_right_ones(proto, options, message):
    with pytest.raises(kiln.InputError, match=message):
        kiln.compile(proto, **options)


def test_the_plan_names_source_nodes_and_needs_dynamic_shapes(model):
    plan = model.plan({"x": (3, 8)})
    step = plan.to_dict()["steps"][0]
    assert (step["kind"], step["launches"]) == ("generated", 1)
    assert step["nodes"] == ["sigmoid", "product"]
    assert step["reason"] in str(plan)
    with pytest.raises(kiln.InputError, match="'x' is missing"):
        model.plan()


def test_a_new_size_compiles_no_new_kernel(model):
    kernels = [model.plan({"x": (rows, 8)}).steps[0].kernels for rows in (3, 1000)]
    assert kernels[0] == kernels[1] != ()


def test_a_target_that_is_absent_plans_but_does_not_run(proto):
    model = kiln.compile(proto, target=({"metal", "cuda"} - {*targets.available()}).pop())
    assert model.plan({"x": (3, 8)}).steps
    with pytest.raises(kiln.UnsupportedError, match="can plan for"):
        model(ROWS, [2])


@pytest.mark.parametrize("name", PASS_NAMES)
def test_any_one_pass_can_be_disabled(name):
    latent = np.random.default_rng(0).standard_normal((1, 16, 8, 8))
    proto = small_decoder()
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (expected,) = session.run(None, {"latent": latent.astype("f4")})
    model = kiln.compile(proto, disable=[name])
    assert_close(model(latent), expected, 1e-4)


def test_dumps_hold_each_pass_and_each_kernel(proto, tmp_path):
    model = kiln.compile(proto, dump_dir=tmp_path / "dumps é")
    (kernel,) = model.plan({"x": (3, 8)}).steps[0].kernels
    texts = {path.name: path.read_text() for path in (tmp_path / "dumps é").glob("*.*")}
    dumps = sorted(name for name in texts if name.endswith(".kir"))
    assert [name[3:-4] for name in dumps] == ["import", "specialise", *PASS_NAMES]
    assert "onnx.Sigmoid" in texts[dumps[0]]
    assert "silu" in texts[dumps[-1]]
    assert "[[kernel]] void" in texts[f"{kernel}.metal"]


def test_an_upsampled_input_is_never_allocated():
    g = support.Sketch()
    (x, _), (w, _) = g.input(1, 32, 16, 16), g.weight(8, 3, 3, 32)
    large = g.emit("upsample", x, factors=(1, 1, 4, 4))
    y = g.conv(g.channels_last(large), w, **SAME)
    # On CUDA, "auto" runs a float32 layer through cuDNN, whose workspace would be counted too.
    for kernels in ("generated",) if mx.cuda.is_available() else ("auto", "generated"):
        model, array = kiln.compile(g.graph(y), kernels=kernels), mx.array(g.arrays["x0"])
        mx.eval(model(array))
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(model(array))
        assert y.type.nbytes <= mx.get_peak_memory() - before < large.type.nbytes / 2


@pytest.mark.parametrize("value", [0, float("inf")])
@pytest.mark.parametrize("name", DEVICES["metal"].defaults)
def test_no_threshold_breaks_a_plan(name, value):
    g = support.Sketch()
    (x, _), (w, _), (affine, _) = g.input(1, 6, 6, 32), g.weight(32, 3, 3, 32), g.weight(32)
    y = g.conv(g.emit("group_norm", x, affine, affine, groups=4, eps=1e-5), w)
    thresholds = {"group_norm.fused_elements": 0, name: value}
    plan = kiln.compile(g.graph(y), "metal", thresholds=thresholds).plan()
    assert sum(step.flops for step in plan.steps) >= 2 * y.size * 9 * 32 / 4  # by Winograd


def test_dropping_a_model_frees_its_weights_at_once():
    def run_and_drop():
        model = kiln.compile(small_decoder())
        mx.eval(model(np.zeros((1, 16, 8, 8))))
        return model.plan().weight_bytes

    gc.collect()
    before = mx.get_active_memory()
    with building_in_bulk():  # no cycle is collected
        weight_bytes = run_and_drop()
        mx.synchronize()
        assert mx.get_active_memory() - before < weight_bytes / 10


def test_compiling_mlx_code_imports_nothing_heavy():
    program = """if True:
        import sys, mlx.core as mx, mlx.nn as nn, mlx_kiln as kiln
        layers = nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2), nn.GroupNorm(2, 8), nn.SiLU())
        kiln.compile(layers, "metal").plan(mx.zeros((1, 6, 6, 8)))
        print(*sys.modules)"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "mlx_kiln.compiler.driver" in imported
    assert not {"lark", "ml_dtypes", "networkx", "onnx", "rich", "torch"} & {*imported}
