import shlex
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import numpy as np
import onnx
import pytest

import mlx_kiln
from mlx_kiln import cli
from mlx_kiln.ir.table import OPS
from mlx_kiln.passes import pipeline
from mlx_kiln.passes.matching.patterns import Op
from mlx_kiln.passes.matching.rewriter import rewriting, rule
from mlx_kiln.runtime import targets
from tests import support
from tests.support import assert_close

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(3, 8)


def save(body="[s] s = Sigmoid(x) [m] y = Mul(x, s)", dtype="float", name="modèle 1.onnx"):
    header = f'<ir_version: 8, opset_import: ["": 17]> g ({dtype}[n, 8] x) => ({dtype}[n, 8] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{ {body} }}"), name)
    return name


@pytest.mark.parametrize("suffix", ["npz", "npy", "safetensors"])
def test_run_reads_and_writes_each_format(kiln, suffix):
    write = {"npz": lambda path, x: np.savez(path, x=x), "npy": np.save}.get(
        suffix, lambda path, x: mx.save_safetensors(path, {"x": mx.array(x)})
    )
    write(f"entrée 1.{suffix}", X)
    files = ("--inputs", f"entrée 1.{suffix}", "--outputs", f"sortie 1.{suffix}")
    status, out, _ = kiln("run", save(), *files, "--check")
    assert (status, "check passed" in out) == (0, True)
    written = mx.load(f"sortie 1.{suffix}")
    assert_close(written if suffix == "npy" else written["y"], support.silu(X), 1e-6)


def test_a_file_for_one_array_is_refused_for_two_outputs(kiln):
    header = '<ir_version: 8, opset_import: ["": 17]> g (float[8] x) => (float[8] y, float[8] z)'
    onnx.save(onnx.parser.parse_model(header + "{ y = Neg(x) z = Abs(x) }"), "two.onnx")
    status, _, err = kiln("run", "two.onnx", "--outputs", "out.npy")
    assert (status, "cannot hold 2 outputs" in err) == (2, True)


def test_without_inputs_it_draws_the_same_ones_each_time(kiln):
    for name in ("a.npy", "b.npy"):
        assert kiln("run", save(), "--shape", "x=2,8", "--outputs", name)[0] == 0
    assert np.load("a.npy").std() > 0
    np.testing.assert_array_equal(np.load("a.npy"), np.load("b.npy"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "'x' is missing"),
        ([], "--shape x="),
        (["--shape", "z=2,8"], "there is no input 'z'"),
        (["--shape", f"x={2**55},8"], "out of memory"),
        (["--shape", "x=2,8", "--inputs", "x.npy"], "their own shapes"),
        (["--shape", "x=two,8"], "--shape takes"),
        (["--shape", "x=2,9"], "expected f32[?,8]"),
        (["--inputs", "absent.npz"], "cannot read absent.npz"),
        (["--inputs", "pickled.npy"], "other than arrays"),
        (["--inputs", "cut.npz"], "damaged"),
        (["--inputs", "x.npy", "--outputs", "y.txt"], "should end in"),
        (["--inputs", "x.npy", "--outputs", "absent/y.npz"], "cannot write"),
        (["--inputs", "x.npy", "--precision", "double"], "precision must be one of"),
    ],
)
def test_bad_input_exits_2_with_one_message(kiln, tmp_path, arguments, message):
    np.save("x.npy", X)
    np.save("pickled.npy", np.array([{}]))
    np.savez("cut.npz", x=X)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:100])
    status, _, err = kiln("run", save(), *arguments)
    assert (status, err.count("\n")) == (2, 1)
    assert message in err


@pytest.mark.parametrize("command", ["doctor", "demo", "demo --tune"])
def test_a_target_that_cannot_run_here_is_refused(kiln, command):
    absent = next(name for name in ("metal", "cuda") if name not in targets.available())
    status, _, err = kiln(*command.split(), "--target", absent)
    assert (status, "but can only run" in err) == (2, True)


def test_an_overflow_is_warned_of_and_then_located(kiln):
    model = save(
        "[t] t = Softmax(x) [square] q = Mul(x, x) r = Softmax(q) y = Add(t, r)", "float16"
    )
    np.save("x.npy", X * 300)
    status, out, err = kiln("run", model, "--inputs", "x.npy", "--check", "--kernels", "stock")
    assert status == 1
    assert "--precision mixed" in err
    assert "made by step 2 (mul; from 'square')" in err
    assert "The first value that overflows f16 is made by step 2 (mul; from 'square')" in out


def test_compile_calibrates_and_run_keeps_names(kiln):
    model = save("[square] q = Mul(x, x) [root] y = Sqrt(q)", "float16")
    np.save("x.npy", X * 300)
    status, out, _ = kiln("compile", model, "--calibrate", "x.npy", "-o", "m.kiln")
    assert (status, "'square'" in out) == (0, True)
    for source in (["m.kiln"], [model, "--keep-float32", "square", "--keep-float32", "root"]):
        kiln("run", *source, "--kernels", "stock", "--inputs", "x.npy", "--outputs", "y.npy")
        assert_close(np.load("y.npy"), np.abs(X * 300), 1e-3)


def test_check_agrees_with_the_phase_of_silence(kiln):
    model = save(
        "zero = Constant<value_float=0.0>() pi = Constant<value_float=3.14159265>() im = Neg(x) "
        "slope = Div(im, x) a = Atan(slope) up = Greater(im, zero) more = Add(a, pi) "
        "less = Sub(a, pi) turned = Where(up, more, less) left = Less(x, zero) "
        "y = Where(left, turned, a)"
    )
    np.save("x.npy", np.round(X))
    assert kiln("run", model, "--inputs", "x.npy", "--check")[0] == 0


def test_check_names_a_wrong_kernel(kiln, monkeypatch):
    monkeypatch.setitem(OPS, "silu", replace(OPS["silu"], formula="{0}"))
    status, out, _ = kiln("run", save(), "--shape", "x=3,8", "--check")
    assert status == 1
    assert "The kernel of step 1 (silu; from 's', 'm')" in out


def test_check_names_the_step_where_a_wrong_rewrite_shows(kiln, monkeypatch):
    wrong = rule(Op("tanh"))(lambda build, node: build.emit("sin", *node.inputs))
    monkeypatch.setitem(pipeline.NORMALISING, "simplify", rewriting(wrong))
    model = save("[a] a = Softmax(x) [b] b = Exp(a) [c] c = Tanh(b) [d] y = Neg(c)")
    status, out, _ = kiln("run", model, "--shape", "x=3,8", "--check", "--kernels", "stock")
    assert status == 1
    assert "depart from the unoptimised graph is step 3 (sin; from 'c')" in out


def test_bench_times_each_step_and_the_whole(kiln):
    status, out, _ = kiln("bench", save(), "--shape", "x=3,8")
    assert status == 0
    step, whole = (line.split() for line in out.splitlines()[1:3])
    assert (step[0], step[2], whole[:2]) == ("1", "silu", ["whole", "model"])
    assert "\nmx.compile " in out


@pytest.mark.slow
def test_doctor_benches_each_workload_in_one_table(kiln):
    status, out, _ = kiln("doctor", "--target", "host", "--bench")
    header, _, *rows = (line.split("|")[1:-1] for line in out.splitlines() if line.startswith("|"))
    assert (status, len(rows), {len(row) for row in rows}) == (0, 3, {len(header)})
    assert all(float(row[header.index(" Error ")]) < 0.05 for row in rows)


def test_doctor_passes_sound_kernels(kiln):
    status, out, _ = kiln("doctor")
    assert (status, "FAILED" in out, "Every kernel agrees" in out) == (0, False, True)


def test_doctor_reports_a_wrong_kernel(kiln, monkeypatch):
    monkeypatch.setitem(OPS, "gelu", replace(OPS["gelu"], formula="{0} +"))
    status, out, _ = kiln("doctor")
    assert status == 1
    assert "| elementwise | f32 | FAILED" in out
    assert "| group norm, fused | f32 | ok" in out


def test_demo(tmp_path):
    command = [sys.executable, "-m", "mlx_kiln.cli", "demo"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "group_norm silu" in out
    assert "check passed" in out
    assert max(len(line) for line in out.split("Building")[0].splitlines()) <= 100
    program, *suggested = shlex.split(out.splitlines()[-1])
    assert program == "kiln"
    subprocess.run([*command[:-1], *suggested], cwd=tmp_path, capture_output=True, check=True)
    assert "mid_block.attention" in (tmp_path / "report.html").read_text()


def test_version(kiln):
    assert kiln("--version") == (0, f"mlx-kiln {mlx_kiln.__version__}\n", "")


def test_help_has_every_summary_in_full(kiln):
    words = " ".join(kiln("--help")[1].split())
    assert all(command.callback.__doc__ in words for command in cli.app.registered_commands)


def test_a_shape_needs_a_name_only_among_several_dynamic_inputs(kiln):
    assert "f32[2,8]" in kiln("run", save(), "--shape", "2,8", "--kernels", "stock")[1]
    for other, expected in (("8", "f32[2,8]"), ("m, 8", "The model takes 'x', 'z'")):
        header = f"g (float[n, 8] x, float[{other}] z) => (float[n, 8] y)"
        text = f'<ir_version: 8, opset_import: ["": 17]> {header} {{ y = Add(x, z) }}'
        onnx.save(onnx.parser.parse_model(text), "two.onnx")
        assert expected in "".join(kiln("inspect", "two.onnx", "--shape", "2,8")[1:])
