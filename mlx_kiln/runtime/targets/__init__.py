"""The three ways to run a kernel's text. Each module has `launchers(launches)`."""

from __future__ import annotations

import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import mlx.core as mx

from mlx_kiln.codegen.kernel import Launch
from mlx_kiln.errors import UnsupportedError
from mlx_kiln.runtime.targets import cuda, host, metal
from mlx_kiln.runtime.targets.metal import Launcher

_MODULES = {"metal": metal, "cuda": cuda, "host": host}
MLX_VERSION: str = vars(mx)["__version__"]  # which its stubs lack
# With the second on, MLX raises once a process has seen a few hundred shapes of convolution.
_MLX_SETTINGS = {"MLX_ENABLE_TF32": 0, "MLX_ENABLE_CACHE_THRASHING_CHECK": 0}


def available() -> list[str]:
    """The targets that can run here, the best first."""
    present = {"metal": mx.metal.is_available(), "cuda": mx.cuda.is_available(), "host": True}
    return [name for name, is_present in present.items() if is_present]


def _require_available(target: str) -> None:
    if target not in available():
        raise UnsupportedError(
            f"this machine can plan for {target!r}, but can only run {' and '.join(available())}"
        )


@cache
def device_identity(target: str) -> str:
    """What a remembered timing or verdict holds for."""
    _require_available(target)
    device = "CPU" if target == "host" else mx.device_info().get("device_name")
    # `platform.platform()` would start a process.
    system = f"{platform.system()} {platform.mac_ver()[0] or platform.release()}"
    return f"{target} on {device}, {system}, MLX {MLX_VERSION}"


def launchers(target: str, launches: Sequence[Launch]) -> list[Launcher]:
    _require_available(target)
    built: list[Launcher] = _MODULES[target].launchers(launches)
    return built


def replays(target: str) -> bool:
    """Whether batches go through `mx.compile`: only NVIDIA's GPUs are known to outrun Python."""
    return target == "cuda"


def is_tf32_on() -> bool:
    return bool(mx.config.get("MLX_ENABLE_TF32", 1))


def with_tf32(is_on: bool) -> Any:
    """A scope for this thread. MLX reads the setting when work is submitted."""
    return mx.config.scoped_update(MLX_ENABLE_TF32=int(is_on))


@contextmanager
def running_on(target: str) -> Iterator[None]:
    """Stock ops that are built and submitted in here run beside the kernels, in full float32."""
    exact = mx.config.scoped_update(**_MLX_SETTINGS)
    device = mx.cpu if target == "host" else mx.gpu
    with exact, nullcontext() if mx.default_device() == device else mx.stream(device):
        yield
