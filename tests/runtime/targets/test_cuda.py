"""The CUDA text of every kernel family compiles. This needs NVRTC, and no GPU."""

import subprocess
import sys
from collections import defaultdict

import mlx.core as mx
import pytest

import mlx_kiln as kiln
from mlx_kiln.codegen.devices.nvidia import Nvidia
from mlx_kiln.codegen.kernel import Kernel, Launch
from mlx_kiln.compiler.checks.examples import compile_example, examples
from mlx_kiln.ir import DType
from mlx_kiln.runtime.targets import cuda
from mlx_kiln.runtime.targets.cuda import compile_source, complete_source
from tests.support import Sketch


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
@pytest.mark.parametrize(
    "architecture", ["sm_75", pytest.param("sm_80", marks=pytest.mark.slow), "sm_90a"]
)
def test_every_family_compiles(architecture, monkeypatch):
    chip = Nvidia.chips["H100"]
    chip = chip if architecture == "sm_90a" else chip.without_tensor_tile()
    monkeypatch.setattr(Nvidia, "is_present", classmethod(lambda _: True))
    monkeypatch.setattr(Nvidia, "chip_at_hand", classmethod(lambda _: chip))
    programs = (compile_example(*case, "cuda")[1] for case in examples())
    sources = {complete_source(launch) for program in programs for launch in program.launches}
    assert any("wgmma" in source for source in sources) == (architecture == "sm_90a")
    assert all(compile_source(source, architecture).startswith(b"\x7fELF") for source in sources)


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
def test_a_load_that_picks_among_the_callers_arrays_compiles():
    g = Sketch(DType.f16)
    both = g.emit("concat", g.input(1, 2, 4, 8)[0], g.input(1, 3, 4, 8)[0], axis=1)
    (stage,), _ = kiln.compile(g.graph(g.emit("silu", both)), "cuda")._runner.planned({})
    (launch,) = stage.program.launches
    assert "kiln_fetch_packed" in launch.kernel.body
    assert compile_source(complete_source(launch), "sm_90a").startswith(b"\x7fELF")


def test_launches_that_share_a_text_are_each_built_for_their_own_threadgroup(monkeypatch):
    monkeypatch.setattr(mx, "device_info", lambda _: defaultdict(int))
    monkeypatch.setattr(cuda.nvrtc, "version", tuple)
    monkeypatch.setattr(cuda, "compile_source", lambda source, _: source)
    monkeypatch.setattr(cuda, "_launcher", lambda _, built: built)
    kernel = Kernel("empty", (), (), "")
    wide, narrow = cuda.launchers([Launch(kernel, (), (), (), n, n) for n in (256, 160)])
    assert "__launch_bounds__(256," in wide and "__launch_bounds__(160," in narrow


def test_importing_leaves_the_environment_alone():
    script = (
        "import os, mlx.core as mx; mx.cuda.is_available = lambda: True; before = dict(os.environ);"
        "import mlx_kiln; print([name for name in os.environ if name not in before])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
