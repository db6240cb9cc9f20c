"""`kiln inspect`, `kiln compile`, and the page of `kiln bench`."""

import json
import re

import onnx
import pytest

import mlx_kiln
from tests.report.models import decoder


@pytest.fixture
def command(kiln):
    """Runs in a folder that holds static.onnx and dynamic.onnx. Gives the status and the text."""
    model = decoder("linear")
    onnx.save(model, "static.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    onnx.save(model, "dynamic.onnx")

    def run(line):
        status, out, err = kiln(*line.split())
        return status, out + err

    return run


def page_data(path):
    return json.loads(re.search('application/json">(.*?)</script>', path.read_text())[1])


@pytest.mark.parametrize("target", ["metal", "cuda", "host"])
def test_the_plan_of_any_target_then_passes_then_near_misses(command, target):
    status, text = command(f"inspect static.onnx --target {target}")
    order = [target, "group_norm.fused_elements=", "silu x1", "not folded: the Resize is linear"]
    assert status == 0
    assert re.search(".*".join(order), text, re.S)


def test_json_is_the_plan_with_the_passes(command, tmp_path):
    _, text = command("inspect dynamic.onnx --shape x0=1,8,6,4 --json --html a.html --dump-dir d")
    data = json.loads(text)
    passes = {each["name"]: each for each in data.pop("passes")}
    assert data == mlx_kiln.compile("dynamic.onnx").plan({"x0": (1, 8, 6, 4)}).to_dict()
    assert passes["raise_activations"]["fired"] == {"silu": 1}
    assert passes["fuse"]["declined"][0]["nodes"] == ["Resize", "Conv"]
    page = page_data(tmp_path / "a.html")
    assert (page["peak_bytes"], page["timing"]) == (data["peak_bytes"], None)
    assert set(page["kernels"]) == {path.stem for path in (tmp_path / "d").glob("*.metal")}


def test_a_static_model_is_dumped_once(command, tmp_path):
    assert "silu x1" in command("inspect static.onnx --dump-dir d")[1]
    assert not any(path.is_dir() for path in (tmp_path / "d").iterdir())


def test_compile_saves_options_that_inspect_then_uses(command):
    assert command("compile dynamic.onnx -o a.kiln --kernels stock --memory-limit 1MB")[0] == 0
    assert "too small" in command("inspect a.kiln --shape x0=1,8,9000,4")[1]

    def kinds(options):
        _, text = command(f"inspect a.kiln --target host --shape x0=1,8,9,4 --json {options}")
        return {step["kind"] for step in json.loads(text)["steps"]}

    assert kinds("") == {"stock"}
    assert "generated" in kinds("--kernels auto")


def test_bench_puts_its_times_on_the_page(command, tmp_path):
    assert command("bench static.onnx --kernels stock --html a.html")[0] == 0
    page = page_data(tmp_path / "a.html")
    assert page["timing"]["seconds"] > 0
    assert all(bool(step["timing"]) == bool(step["launches"]) for step in page["steps"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect dynamic.onnx", "x0"),
        ("inspect missing.kiln", "cannot be read"),
        ("inspect static.onnx --html missing/a.html", "cannot write"),
        ("compile static.onnx -o static.onnx", "must end in .kiln"),
        ("compile dynamic.onnx -o a.kiln --shape x0=1,7,4,4", "x0"),
    ],
)
def test_bad_input_is_one_message_and_writes_nothing(command, tmp_path, line, message):
    status, text = command(line)
    assert (status, text.count("\n")) == (2, 1)
    assert message in text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dynamic.onnx", "static.onnx"]
