"""The CUDA text of every kernel family compiles. This needs NVRTC, and no GPU."""

import subprocess
import sys

import pytest

from mlx_kiln.codegen.devices.nvidia import Nvidia
from mlx_kiln.compiler.checks.examples import compile_example, examples
from mlx_kiln.runtime.targets.cuda import compile_source, complete_source


@pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is for Linux")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90a"])
def test_every_family_compiles(architecture, monkeypatch):
    chip = Nvidia.chips["H100"]
    chip = chip if architecture == "sm_90a" else chip.without_tensor_tile()
    monkeypatch.setattr(Nvidia, "is_present", classmethod(lambda _: True))
    monkeypatch.setattr(Nvidia, "chip_at_hand", classmethod(lambda _: chip))
    programs = (compile_example(*case, "cuda")[1] for case in examples())
    sources = {complete_source(launch) for program in programs for launch in program.launches}
    assert any("wgmma" in source for source in sources) == (architecture == "sm_90a")
    assert all(compile_source(source, architecture).startswith(b"\x7fELF") for source in sources)


def test_importing_leaves_the_environment_alone():
    script = (
        "import os, mlx.core as mx; mx.cuda.is_available = lambda: True; before = dict(os.environ);"
        "import mlx_kiln; print([name for name in os.environ if name not in before])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
