import re

import pytest

import mlx_kiln as kiln
from mlx_kiln.compiler.options import PASS_NAMES
from tests.report.models import HOSTILE, decoder


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path.read_text()


def test_every_pass_and_kernel_has_its_files(tmp_path):
    plan = kiln.compile(decoder(name=HOSTILE), target="metal", dump_dir=tmp_path).plan()
    stems = [f"{n:02}_{name}" for n, name in enumerate(["import", "specialise", *PASS_NAMES])]
    expected = {f"{stem}.{kind}" for stem in stems for kind in ("kir", "dot", "diff")}
    expected |= {f"{name}.metal" for step in plan.steps for name in step.kernels}
    assert {path.name for path in tmp_path.iterdir()} == expected - {"00_import.diff"}
    kernel = only(tmp_path, "kiln_conv_*.metal")
    assert re.match(r"// grid \d+, threadgroup \d+, sizes .* -> \(f32\[1,8,8,8\]\)\n", kernel)
    assert "[[kernel]] void" in kernel
    assert "onerror" not in kernel


def test_a_diff_holds_only_what_changed(tmp_path):
    kiln.compile(decoder(name="%1"), dump_dir=tmp_path)
    changes = re.findall(
        r'^([-+])  % = (\w+).* from "%1"$', only(tmp_path, "*_raise_act*.diff"), re.M
    )
    assert changes == [("-", "sigmoid"), ("-", "mul"), ("+", "silu")]
    assert only(tmp_path, "*_patches.diff") == ""


def test_dot_has_every_edge_and_quotes_names(tmp_path):
    kiln.compile(decoder(name=HOSTILE), dump_dir=tmp_path)
    lines = only(tmp_path, "00_import.dot").splitlines()[2:-1]
    edges = [line.strip() for line in lines if re.fullmatch(r"  n\d -> n\d", line)]
    assert edges == ["n0 -> n1", "n1 -> n2", "n2 -> n3", "n3 -> n4", "n3 -> n5", "n4 -> n5"]
    labels = [line for line in lines if re.fullmatch(r'  n\d \[label="([^"\\]|\\.)*"\]', line)]
    assert len(labels) == len(lines) - len(edges) == 6


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(kiln.InputError, match="cannot write dumps"):
        kiln.compile(decoder(), dump_dir=tmp_path / "file")
