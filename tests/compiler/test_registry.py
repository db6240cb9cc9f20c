"""The variant that architecture.md shows reaches every part of the compiler from one file."""

import re
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mlx_kiln as kiln
from mlx_kiln.cli import app, doctor
from mlx_kiln.compiler import tuning
from mlx_kiln.compiler.checks.examples import examples
from mlx_kiln.errors import FallbackWarning
from mlx_kiln.ir import DType
from mlx_kiln.report.page import write_page
from tests.report.models import inspected
from tests.support import Sketch, assert_close

MANUAL = (Path(__file__).parents[2] / "docs/internals/architecture.md").read_text(encoding="utf-8")
(SOURCE,) = (x for x in re.findall(r"```python\n(.*?)```", MANUAL, re.S) if "@variant" in x)


@pytest.fixture
def register(own_registry, tmp_path):
    def run(source=SOURCE):
        (tmp_path / "two_sums.py").write_text(source, encoding="utf-8")
        runpy.run_path(str(tmp_path / "two_sums.py"))

    return run


def sums(rows, columns=256, dtype=DType.f32):
    g = Sketch(dtype)
    x, x64 = g.input(rows, columns)
    return g, g.emit("reduce", x, how="sum", axes=(1,)), x64.sum(1, keepdims=True)


def plan(*shape_and_type, **options):
    g, y, _ = sums(*shape_and_type)
    return kiln.compile(g.graph(y), target="metal", **options).plan()


def test_it_is_chosen_where_it_is_modelled_as_faster(register):
    register()
    cases = (256, DType.f16), (256, DType.f32), (250, DType.f16)  # MLX's sum first widens halves
    (half,), (wide,), (ragged,) = (plan(2**14, *case).steps for case in cases)
    assert (half.variant, wide.variant, ragged.variant) == ("two_sums", "stock", "stock")
    assert "not two_sums: it sums whole runs" in ragged.reason


def test_its_scratch_is_in_the_peak(register):
    before = plan(2**14).peak_bytes
    register()
    partial_sums = 2**14 * 256 // 16 * 4
    after = plan(2**14, kernels="generated").peak_bytes
    assert after - before == pytest.approx(partial_sums, rel=0.2)


def test_it_is_tuned(register, remembered, monkeypatch):
    register()
    monkeypatch.setattr(tuning, "race", lambda *runs: [run() and i for i, run in enumerate(runs)])
    g, y, expected = sums(2)
    (result,), (step,) = g.run(y, kernels="auto", tune=True)
    assert_close(result, expected, 1e-5)
    assert (step.variant, "timed" in step.reason) == ("two_sums", True)


def test_it_is_checked_on_first_use(register, untried):
    register(SOURCE.replace("total += ", "total -= 2 * "))
    g, y, expected = sums(2)
    with pytest.warns(FallbackWarning, match="kiln_sums_.* is off by"):
        (result,), _ = g.run(y)
    assert_close(result, expected, 1e-5)


def test_it_is_reported(register, monkeypatch, tmp_path):
    register()
    own = [case for case in examples() if case[0].name == "two_sums"]
    monkeypatch.setattr(doctor, "examples", lambda: own)
    assert CliRunner().invoke(app, ["doctor"]).output.count("| sums of rows | ") == 3
    g, y, _ = sums(2**14)
    inspection = inspected(g.graph(y))
    assert "two_sums" in str(inspection)
    write_page(tmp_path / "page.html", "model", inspection)
    assert "two_sums" in (tmp_path / "page.html").read_text(encoding="utf-8")
