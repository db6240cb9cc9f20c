import importlib.util
import itertools
import platform
import subprocess
import time

import mlx.core as mx
import numpy as np
import pytest

from mlx_kiln.errors import KernelError, KilnError
from mlx_kiln.runtime.targets import host
from mlx_kiln.runtime.targets.host import binary, launcher, toolchain

COPY = "y[i] = x[i];"


@pytest.fixture
def copy(launch_of):
    return host.launchers([launch_of(COPY)])[0]


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setattr(launcher, "_binaries", {})
    toolchain._zig.cache_clear()
    toolchain.fingerprint.cache_clear()


@pytest.mark.parametrize(
    "view",
    [
        lambda xp: xp.arange(64.0).reshape(8, 8).T,
        lambda xp: xp.arange(128.0)[::2],
        lambda xp: xp.arange(64.0)[::-1],
        lambda xp: xp.arange(70.0)[3:67],
        lambda xp: xp.broadcast_to(xp.arange(8.0), (8, 8)),
        lambda xp: xp.broadcast_to(xp.array(2.0), (64,)),
    ],
)
def test_operands_are_read_in_row_order(copy, view):
    assert copy(view(mx))[0].tolist() == view(np).ravel().tolist()


def test_each_call_has_its_own_results(launch_of):
    (first,) = host.launchers([launch_of(COPY, size=1, threads=1)])
    results = [first(mx.full(64, value))[0] for value in (1.0, 2.0)]
    assert [result.item() for result in results] == [1, 2]


def test_mlx_counts_the_results_and_nothing_else(launch_of):
    size = 1 << 18
    (fill,) = host.launchers([launch_of("y[i] = 1;", size=size, threads=size)])
    x = mx.zeros(64)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    fill(x)
    assert 4 * size <= mx.get_peak_memory() - before < 4.1 * size


def test_an_operand_of_another_type_is_refused(copy):
    with pytest.raises(KernelError, match="float16"):
        copy(mx.zeros(64, mx.float16))


@pytest.mark.parametrize(("transform", "shape"), [(mx.compile, (64,)), (mx.vmap, (2, 64))])
def test_transforms_that_cannot_evaluate(copy, transform, shape):
    with pytest.raises(KilnError, match=r"cannot run under mx\.compile or mx\.vmap"):
        transform(copy)(mx.zeros(shape))


def test_launchers_can_be_made_under_mx_compile(launch_of):
    with pytest.raises(KilnError, match=r"cannot run under mx\.compile"):
        mx.compile(lambda x: host.launchers([launch_of(COPY)])[0](x))(mx.zeros(64))


def test_the_optimised_build_takes_over_in_the_middle_of_a_grid(launch_of, monkeypatch):
    monkeypatch.setattr(binary, "_OPTIMISE_AFTER_SECONDS", 2)
    monkeypatch.setattr(time, "thread_time", itertools.count().__next__)
    launch = launch_of("y[i] = x[i] * 2;", group=4)
    assert host.launchers([launch])[0](mx.arange(64.0))[0].tolist() == list(range(0, 128, 2))
    assert launcher._binaries[host.complete_source(launch)]._library.optimised


def test_a_built_kernel_comes_from_the_disk_cache(run, monkeypatch):
    run(COPY)
    monkeypatch.setattr(launcher, "_binaries", {})
    monkeypatch.delattr(subprocess, "run")
    assert run(COPY).tolist() == list(range(64))


def test_a_missing_compiler_names_the_extra(no_compiler, launch_of):
    with pytest.raises(KilnError, match=r"\[cpu\]"):
        host.launchers([launch_of(COPY)])


def test_complete_source_is_mlx_own_and_needs_no_compiler_or_memory(no_compiler, launch_of):
    huge = np.broadcast_to(np.float16(0), (1 << 15, 1 << 15))
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    source = host.complete_source(launch_of(COPY, huge, header="// first"))
    assert mx.get_peak_memory() - before < 4096
    assert source.startswith("// first\n[[kernel]] void custom_kernel_kiln_test_")
    assert "const device float16_t* x [[buffer(0)]]" in source
    assert COPY in source


def test_the_runtime_compiles_for_the_other_architecture(monkeypatch):
    other, elf_machine = ("aarch64", 183) if platform.machine() == "x86_64" else ("x86_64", 62)
    monkeypatch.setattr(toolchain, "_machine", lambda: f"--target={other}-linux-gnu")
    assert toolchain._compile_runtime()[18] == elf_machine
