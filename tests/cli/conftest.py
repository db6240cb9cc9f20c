import sys

import onnx
import pytest

from mlx_kiln import cli


@pytest.fixture
def kiln(monkeypatch, capsys, tmp_path):
    """Runs the command in a folder of its own, and returns its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kiln", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def run(kiln):
    """Runs a model of this input and body. Gives the status, and what it printed."""

    def running(inputs, body, line, outputs="y"):
        model = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => () {{ {body} }}'
        )
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
        onnx.save(model, "m.onnx")
        status, out, err = kiln("run", "m.onnx", "--kernels", "stock", *line.split())
        return status, err or out

    return running
