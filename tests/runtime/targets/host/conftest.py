import math

import mlx.core as mx
import numpy as np
import pytest

from mlx_kiln.codegen.kernel import Kernel, Launch
from mlx_kiln.errors import UnsupportedError
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.types import to_mlx, to_numpy
from mlx_kiln.runtime import targets
from mlx_kiln.runtime.targets import host
from mlx_kiln.runtime.targets.host import binary, launcher, toolchain

PREAMBLE = "const uint i = thread_position_in_grid.x;\n"


def make_launch(body, x=None, *, header="", out=DType.f32, size=64, threads=64, group=64, sizes=()):
    """A kernel from `x` to `y`, in which `i` is the thread's place in the grid."""
    operand = TensorType(DType.f32, (64,)) if x is None else TensorType(DType.of(x), x.shape)
    kernel = Kernel("test", ("x",), ("y",), PREAMBLE + body, header + "\n")
    return Launch(kernel, (operand,), (TensorType(out, (size,)),), sizes, threads, group)


def run_kernel(body, x=None, **options):
    x = np.arange(64, dtype=np.float32) if x is None else x
    (call,) = host.launchers([make_launch(body, x, **options)])
    (y,) = call(x if isinstance(x, mx.array) else to_mlx(x))
    return to_numpy(y)


@pytest.fixture(autouse=True)
def needs_the_simulator():
    """Where it is the default target, its absence is a failure."""
    try:
        toolchain.fingerprint()
    except UnsupportedError as error:
        if targets.available() == ["host"]:
            raise
        pytest.skip(str(error))


@pytest.fixture
def launch_of():
    return make_launch


@pytest.fixture(params=[math.inf, 0], ids=["quick", "optimised"])
def run(request, monkeypatch):
    monkeypatch.setattr(binary, "_OPTIMISE_AFTER_SECONDS", request.param)
    monkeypatch.setattr(launcher, "_binaries", {})
    monkeypatch.setattr(launcher, "_order_checked", set())
    return run_kernel
