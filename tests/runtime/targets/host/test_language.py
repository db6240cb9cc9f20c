"""Correct kernels give the values that NumPy does."""

from dataclasses import replace
from fractions import Fraction

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlx_kiln.ir import DType
from mlx_kiln.runtime.targets import host

RANDOM = np.random.default_rng(0).standard_normal(256).astype(np.float32)


def test_positions_in_a_partial_edge_threadgroup(run):
    body = """
    const uint seen[8] = {
        threadgroup_position_in_grid.x, thread_position_in_threadgroup.x, threads_per_threadgroup.x,
        dispatch_threads_per_threadgroup.x, threadgroups_per_grid.x, threads_per_grid.x,
        simdgroup_index_in_threadgroup, thread_index_in_simdgroup};
    for (uint k = 0; k < 8; ++k) y[i * 8 + k] = seen[k];
    """
    expected = [
        (i // 64, i % 64, 64 if i < 128 else 22, 64, 3, 150, i % 64 // 32, i % 32)
        for i in range(150)
    ]
    assert_array_equal(run(body, out=DType.u32, size=1200, threads=150).reshape(150, 8), expected)


def test_barriers_order_threadgroup_memory(run):
    body = """
    threadgroup float tile[128];
    const uint t = thread_index_in_threadgroup;
    tile[t] = x[i];
    for (uint apart = 64; apart > 0; apart /= 2) {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (t < apart) tile[t] += tile[t + apart];
    }
    if (t == 0) y[threadgroup_position_in_grid.x] = tile[0];
    """
    sums = run(body, RANDOM, size=2, threads=256, group=128)
    assert_allclose(sums, RANDOM.astype(np.float64).reshape(2, 128).sum(1), atol=1e-5)


def test_simd_operations(run):
    body = """
    y[i] = simd_sum(x[i]);
    y[64 + i] = metal::simd_max(x[i]);
    y[128 + i] = simd_shuffle_xor(x[i], 5);
    y[192 + i] = simd_shuffle_down(x[i], 3);
    y[256 + i] = simd_shuffle(x[i], 7);
    y[320 + i] = float(simd_sum(int(i)) + simd_max(-int(i)));
    """
    x, lane = RANDOM[:64].reshape(2, 32), np.arange(32)
    expected = np.broadcast_arrays(
        x.astype(np.float64).sum(1, keepdims=True),
        x.max(1, keepdims=True),
        x[:, lane ^ 5],
        x[:, np.where(lane < 29, lane + 3, lane)],
        x[:, 7:8],
        [[sum(range(32))], [sum(range(32, 64)) - 32]],
    )
    assert_allclose(run(body, x, size=384).reshape(6, 2, 32), expected, atol=1e-5)


def test_matrices_with_stride_origin_and_transpose(run):
    body = """
    threadgroup float tile[8][16];
    simdgroup_matrix<float, 8, 8> a, b, c = make_filled_simdgroup_matrix<float, 8, 8>(0.5f);
    simdgroup_load(a, x, 16, ulong2(3, 2));
    simdgroup_load(b, x + 8, 16, ulong2(0, 0), true);
    simdgroup_multiply_accumulate(c, a, b, c);
    simdgroup_store(c, &tile[0][8], 16, ulong2(0, 0), true);
    simdgroup_barrier(mem_flags::mem_threadgroup);
    for (uint k = i; k < 64; k += 32) y[k] = tile[k / 8][8 + k % 8];
    """
    x = RANDOM.reshape(16, 16)
    expected = (x[2:10, 3:11].astype(np.float64) @ x[:8, 8:].T + 0.5).T
    assert_allclose(run(body, x, threads=32, group=32).reshape(8, 8), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [DType.f32, DType.f16, DType.bf16], ids=str)
def test_packed_vectors_need_only_element_alignment(run, dtype):
    header = """
    template <typename T> struct kiln_quad { T v[4]; };
    template <typename T> void kiln_flip(const device T* from, device T* to) {
        metal::vec<T, 4> v = *reinterpret_cast<const device metal::packed_vec<T, 4>*>(from);
        kiln_quad<T> held;
        _Pragma("clang loop unroll(full)") for (int k = 0; k < 4; ++k) held.v[k] = v[3 - k];
        for (int k = 0; k < 4; ++k) v[k] = held.v[k];
        *reinterpret_cast<device metal::packed_vec<T, 4>*>(to) = v;
    }"""
    x = mx.arange(66).astype(dtype.mlx)[1:]
    y = run("kiln_flip(x + 1 + 4 * i, y + 4 * i);", x, header=header, out=dtype, threads=16)
    assert_array_equal(y.astype(int), np.arange(2, 66).reshape(16, 4)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("name", "dtype", "reference"),
    [("half", DType.f16, np.float16), ("bfloat", DType.bf16, ml_dtypes.bfloat16)],
)
def test_narrowing_and_arithmetic_round_to_nearest_even(run, name, dtype, reference):
    ties = 1 + np.concatenate([np.arange(8) * 2.0**-8, np.arange(8) * 2.0**-11])
    x = np.concatenate([ties, [np.nan, np.inf, 3.4e38, 1e-7, 1e-40], RANDOM])[:64].astype("f")
    body = f"const {name} v = {name}(x[i]); y[i] = v; y[64 + i] = v * v + v;"
    with np.errstate(over="ignore", invalid="ignore"):
        v = x.astype(reference)
        expected = np.concatenate([v, v * v + v])
    assert_array_equal(run(body, x, out=dtype, size=128).astype("f"), expected.astype("f"))


def test_only_fma_is_fused(run):
    body = "const float v = x[i]; y[i] = fma(v, v, -(v * v)); y[64 + i] = v * v - v * v;"
    x = RANDOM[:64]
    rounding = [float(Fraction(float(v)) ** 2 - Fraction(float(v * v))) for v in x]
    assert_array_equal(run(body, x, size=128), rounding + [0] * 64)


def test_a_body_may_open_with_a_pragma(launch_of):
    launch = launch_of("y[i] = -x[i];")
    kernel = replace(launch.kernel, body="#pragma clang fp contract(off)\n" + launch.kernel.body)
    (negate,) = host.launchers([replace(launch, kernel=kernel)])
    assert_array_equal(negate(mx.array(RANDOM[:64]))[0], -RANDOM[:64])


def test_functions(run):
    references = {
        "precise::divide(1.0f, v)": lambda v: 1 / v,
        "precise::pow(v, 3.0f)": lambda v: v**3,
        "precise::sqrt(fabs(v))": lambda v: np.sqrt(abs(v)),
        "precise::rsqrt(abs(v))": lambda v: abs(v) ** -0.5,
        "precise::exp(v)": np.exp,
        "precise::log(fabs(v))": lambda v: np.log(abs(v)),
        "precise::sin(v)": np.sin,
        "precise::cos(v)": np.cos,
        "precise::tanh(v * 64)": lambda v: np.tanh(v * 64),
        "fast::exp(v)": np.exp,
        "fast::divide(3.0f, v)": lambda v: 3 / v,
        "floor(v)": np.floor,
        "ceil(v)": np.ceil,
        "rint(floor(v * 4) / 2)": lambda v: np.rint(np.floor(v * 4) / 2),
        "clamp(v, -0.5f, 1.0f)": lambda v: np.clip(v, -0.5, 1),
        "copysign(2.0f, v)": lambda v: np.copysign(2, v),
        "fmax(v, NAN)": lambda v: v,
        "min(int(v * 4), 1)": lambda v: np.minimum(np.trunc(v * 4), 1),
        "isinf(v > 0 ? -INFINITY : NAN)": lambda v: v > 0,
    }
    lines = (f"y[{64 * k} + i] = metal::{call};" for k, call in enumerate(references))
    x = RANDOM[:64]
    y = run("const float v = x[i];" + "\n".join(lines), x, size=64 * len(references))
    for found, (call, reference) in zip(y.reshape(-1, 64), references.items(), strict=True):
        assert_allclose(found, reference(x.astype(np.float64)), rtol=5e-7, err_msg=call)


def test_constant_tables_sizes_and_scalar_operands(run):
    header = "constant float kiln_table[3] = {2, 3, 5};\nconstant constexpr int kiln_three = 3;"
    body = "y[i] = x * kiln_table[i % kiln_three] + kiln_sizes[1];"
    y = run(body, np.array(2, np.float32), header=header, sizes=(0, 100))
    assert_array_equal(y, np.resize([104, 106, 110], 64))
