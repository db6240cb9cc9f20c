"""Several ranks, each a process of its own, in a ring on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import onnx
import pytest

import mlx_kiln as kiln
from mlx_kiln.cli import app
from tests.runtime.networks import decoder
from tests.support import SAME, assert_close, conv, group_norm

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 300
MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
model (float[1, 2, 11, 9] x, float[2, 2, 3, 3] w) => (float[1, 2, 9, 7] y)
<float[2] scale = {1, 1}, float[2] shift = {0, 0}>
{
    hidden = Conv <pads = [1, 1, 1, 1]> (x, w)
    normal = InstanceNormalization (hidden, scale, shift)
    y = Conv (normal, w)
}
"""


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def in_ring(ranks, folder, *arguments, **environment):
    """Each rank's exit code, output and errors. Nothing stops the others when one fails."""
    hosts = folder / "hosts.json"
    hosts.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(ranks)]))
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.runtime.rank", *map(str, arguments)],
            cwd=ROOT,
            env={**os.environ, **environment, "MLX_HOSTFILE": str(hosts), "MLX_RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        texts = [process.communicate(timeout=PATIENCE_SECONDS) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, *text) for process, text in zip(processes, texts, strict=True)]


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_give_the_whole_answer_in_a_share_of_the_memory(ranks, tmp_path):
    for code, output, errors in in_ring(ranks, tmp_path, "compare"):
        assert code == 0, errors
        report = json.loads(output)
        for name, run in report["runs"].items():
            assert run["error"] <= 1e-5, name
            assert run["peak"] <= run["allowed"], name
        assert report["runs"]["generated"]["share"] < 1.2 / ranks
        assert report["one draw"]
        assert "different plans" in report["shapes"]
        assert "different inputs" in report["inputs"]


@pytest.fixture
def job(tmp_path):
    """The arguments of `kiln run`, the file that it writes, and what that should hold."""
    model, inputs, outputs = tmp_path / "model.onnx", tmp_path / "in.npz", tmp_path / "out/y.npz"
    outputs.parent.mkdir()
    random = np.random.default_rng(0)
    x, w = (random.normal(size=shape).astype("f") for shape in ((1, 2, 11, 9), (2, 2, 3, 3)))
    onnx.save(onnx.parser.parse_model(MODEL), model)
    np.savez(inputs, x=x, w=w)
    x, w = (np.moveaxis(array, 1, -1).astype("d") for array in (x, w))
    expected = conv(group_norm(conv(x, w, **SAME), 1, 0, 2, 1e-5), w)
    arguments = ["run", model, "--inputs", inputs, "--outputs", outputs, "--kernels", "stock"]
    return [*arguments, "--distributed"], outputs, np.moveaxis(expected, -1, 1)


def test_the_command_runs_under_mlx_launch(job):
    arguments, outputs, expected = job
    (script,) = entry_points(group="console_scripts", name="mlx.launch")
    launch = [sys.executable, "-c", f"import {script.module} as m; m.{script.attr}()"]
    launch += ["-n", 2, "--backend", "ring"]
    launch += ["--hosts", "127.0.0.1", "--starting-port", free_ports(1)[0], "--"]
    command = map(str, [*launch, sys.executable, "-m", "mlx_kiln.cli", *arguments])
    done = subprocess.run(
        list(command), cwd=ROOT, input="", capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.stdout.count("'y': f32[1,2,9,7]") == 1, done.stderr
    assert_close(np.load(outputs)["y"], expected, 1e-5)


def test_a_rank_that_dies_ends_the_others_and_leaves_no_file(job, tmp_path):
    arguments, outputs, _ = job
    *others, doomed = in_ring(3, tmp_path, "command", *arguments, DOOMED="2")
    assert doomed[0] == -signal.SIGKILL
    for code, _, errors in others:
        assert code == 2, errors
        assert "kiln: another rank has failed" in errors
    assert not list(outputs.parent.iterdir())


def test_the_command_says_when_it_was_not_launched(job):
    with pytest.raises(kiln.InputError, match="must be started by mlx"):
        app(list(map(str, job[0])))


def test_a_group_must_be_one():
    with pytest.raises(kiln.InputError, match="group is what"):
        kiln.compile(decoder(4, 4)[0], group=2)
