"""Each planted fault is reported, with its place, and leaves the process able to go on."""

import re

import mlx.core as mx
import numpy as np
import pytest

from mlx_kiln.errors import KernelError

BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
TILE = "threadgroup float tile[64];"
MATRIX = "simdgroup_float8x8 m = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);"

FAULTS = {
    "y[i] = x[i + 1];": "out-of-bounds read of x[64] (of 64), in thread 63 of threadgroup 0",
    "y[i] = x[int(i) - 1];": "out-of-bounds read of x[-1]",
    "y[i] = x[i - 1];": "out-of-bounds read of x[4294967295]",
    "y[i] = kiln_sizes[8];": "out-of-bounds read of kiln_sizes[8]",
    "y[i] = (*reinterpret_cast<const device packed_float4*>(x + i))[0];": "read of x[61]",
    "y[2 * i] = 0;": "out-of-bounds write to y[64] (of 64), in thread 32",
    "y[i] = x[1l << 56];": "pointer that belongs to no buffer",
    "const device float* p = nullptr; y[i] = p[i];": "out-of-bounds read of null[0]",
    "const_cast<device float*>(x)[i] = 0;": "write to read-only x[0]",
    f"{TILE} threadgroup float next[64]; next[i] = 0; tile[i + 1] = 0;": "write to tile[64]",
    f"{TILE} threadgroup float* p = tile; y[i] = p[i + 64];": "out-of-bounds read of tile[64]",
    f"{TILE} tile[int(i) - 1] = 0;": "out-of-bounds write to tile[-1]",
    "threadgroup float t[2]; *reinterpret_cast<threadgroup float4*>(t) = 0;": "write to t[0]",
    "threadgroup float t[8][8]; t[0][i] = 0;": "out-of-bounds index 8 into an array, in thread 8",
    f"{MATRIX} simdgroup_load(m, x, 9);": "out-of-bounds read of x[63]",
    f"{MATRIX} {TILE} simdgroup_store(m, tile + 8);": "out-of-bounds write to tile[64]",
    "float v[4] = {}; y[i] = v[i];": "out-of-bounds index 4 into an array, in thread 4",
    "float v[4] = {}; thread float* p = v; p[i] = 1; y[i] = v[0];": "to a local variable",
    "float4 v = x[0]; y[i] = v[i];": "out-of-bounds index 4 into an array, in thread 4",
    "y[i] = (*reinterpret_cast<const device float4*>(x + 1))[0];": "misaligned access to x[1]",
    "*reinterpret_cast<device float4*>(y + 2) = 0;": "misaligned access to y[2]",
    f"{TILE} *reinterpret_cast<threadgroup float2*>(tile + i) = 0;": "misaligned access to tile[1]",
    "y[i] = int(i) * 1000000000;": "signed integer overflow, in thread 3 of threadgroup 0, at line",
    "y[i] = abs(INT_MIN + int(i));": "signed integer overflow, in thread 0",
    "y[i] = 1 / i;": "division by zero",
    "y[i] = 1u << i;": "shift by",
    "y[i] = (int(i) - 1) % 3;": "`%` with a negative operand",
    "if (i != 17) y[i] = 0;": "unwritten output y[17]",
    "y[i] += 1;": "read of uninitialised y[0]",
    f"{TILE} if (i != 9) tile[i] = 0; {BARRIER} y[i] = tile[i];": "read of uninitialised tile[9]",
    f"{MATRIX} {TILE} simdgroup_load(m, tile);": "read of uninitialised tile[0]",
    f"y[i] = 0; if (i == 5) return; {BARRIER}": "divergent barrier",
    f"y[i] = 0; if (i >= 32) {BARRIER}": "divergent barrier",
    f"y[i] = 0; if (i < 32) {BARRIER} else {BARRIER}": "divergent barrier",
    "y[i] = i % 2 ? simd_sum(x[i]) : 0;": "divergent simd operation",
    "y[i] = simd_shuffle(x[i], 32);": "lane outside the simdgroup",
    f"{MATRIX} if (i != 40) simdgroup_multiply_accumulate(m, m, m, m);": "matrix operation",
    f"{MATRIX} if (i != 32) simdgroup_load(m, x);": "divergent simdgroup matrix operation",
    f"{MATRIX} simdgroup_load(m, x + i % 2, 4);": "divergent simdgroup matrix operation",
    "y[i] = 0; y[0] = i;": "data race: y[0] (of 64) changes with thread order",
    f"{TILE} tile[i] = 0; {BARRIER} tile[i] = 1; y[i] = tile[63 - i];": "data race",
}


@pytest.mark.parametrize(("body", "report"), FAULTS.items())
def test_fault(run, body, report):
    with pytest.raises(KernelError, match=f"kernel kiln_test_.*{re.escape(report)}"):
        run(body)


def test_threadgroup_memory_does_not_outlive_its_threadgroup(run):
    with pytest.raises(KernelError, match=r"uninitialised tile\[0\].*threadgroup 1"):
        run(f"{TILE} if (i < 32) tile[i] = 0; y[i] = tile[i % 32];", group=32)


def test_a_slice_is_aligned_only_as_its_start_is(run):
    body = "y[i] = (*reinterpret_cast<const device half4*>(x))[0];"
    whole = mx.arange(100_000).astype(mx.float16)
    assert run(body, whole[4:68])[0] == 4
    with pytest.raises(KernelError, match=r"misaligned access to x\[0\]"):
        run(body, whole[2:66])


def test_a_race_between_threadgroups(run):
    with pytest.raises(KernelError, match="data race"):
        run("y[0] = i;", size=1, threads=2, group=1)


@pytest.mark.parametrize("operation", [BARRIER, "simd_sum(1);", MATRIX])
@pytest.mark.parametrize(("threads", "group"), [(96, 64), (32, 64), (48, 48)])
def test_cooperation_in_a_partial_group(run, operation, threads, group):
    with pytest.raises(KernelError, match="partial threadgroup"):
        run(f"{operation} y[i] = 0;", size=threads, threads=threads, group=group)


def test_an_uninitialised_local_is_nan(run):
    y = run("float v[2]; v[0] = 1; y[i] = v[i % 2];")
    assert np.isnan(y).tolist() == [False, True] * 32


def test_a_nan_counts_as_written(run):
    assert np.isnan(run("y[i] = as_type<float>(0xffffffffu);")).all()


def test_a_kernel_runs_again_after_a_fault(run):
    body = f"{BARRIER} y[i] = x[i + kiln_sizes[0]];"
    with pytest.raises(KernelError, match="out-of-bounds"):
        run(body, sizes=(40,))
    assert run(body, sizes=(0,)).tolist() == list(range(64))


def test_a_divergent_matrix_operation_in_a_header_function(run):
    header = (
        "void kiln_f(thread simdgroup_float8x8& m) { simdgroup_multiply_accumulate(m, m, m, m); }"
    )
    with pytest.raises(KernelError, match="divergent simdgroup matrix operation"):
        run(f"{MATRIX} if (i != 3) kiln_f(m);", header=header)
