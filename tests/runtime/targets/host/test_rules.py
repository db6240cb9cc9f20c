"""Text and geometry that a Mac would refuse, or get wrong, are refused before anything runs."""

from dataclasses import replace

import numpy as np
import pytest

from mlx_kiln.codegen.kernel import Kernel
from mlx_kiln.errors import KernelError
from mlx_kiln.ir import DType
from mlx_kiln.runtime.targets import host
from mlx_kiln.runtime.targets.host.lint import lint

BAD_BODIES = {
    "const threadgroup float* p = x;": "cannot initialize",
    "auto p = reinterpret_cast<const constant float*>(x);": "not allowed",
    "thread const float* p = x;": "cannot initialize",
    "auto p = (const constant float*)x;": "old-style cast",
    "x[0] = 1;": "read-only",
    "float v = 0; float* p = &v;": "needs an address space",
    "float v = 0; const float &r = v;": "needs an address space",
    "auto p = reinterpret_cast<metal::vec<float, 4>*>(0);": "needs an address space",
    "y[i] = exp(x[i]);": "metal::precise::",
    "y[i] = metal::tanh(x[i]);": "metal::precise::",
    "y[i] = pow(x[i], 2.0f);": "metal::precise::",
    "y[i] = erf(x[i]);": "undeclared",
    "y[i] = max(x[i], 1);": "ambiguous",
    "double d = 0;": "no double",
    "long long n = 0;": "no long long",
    "long n = 1LL;": "no long long",
    "auto f = [&](int n) { return n; };": "no lambdas",
    "goto end; end:;": "no `goto`",
    "std::size_t n;": "no C\\+\\+ library",
    "static int calls = 0;": "no static local",
    "// caf\u00e9": "ASCII",
    "int half = 1;": "Metal reserves the name `half`",
    "for (uint step = 0; step < 2; ++step) {}": "Metal reserves the name `step`",
    "const device float* kernel = x;": "Metal reserves the name `kernel`",
    "int my_grid_size = 1;": "MLX reserves the name",
    "// uses x_shape": "MLX adds an argument",
    "float v[i];": "variable length",
    "float v; y[i] = v;": "uninitialized",
    "int n{x[0]};": "narrow",
    "half4 h = float4(1.0f);": "cannot initialize",
    "int4 n = int4(float4(x[0]));": "cast between vector types",
    "bfloat b = x[i];": "to bfloat implicitly",
    "bfloat16_t b = 0.0f;": "to bfloat implicitly",
    "vec<bfloat16_t, 4> v; v[0] = x[i];": "to bfloat implicitly",
    "threadgroup float t[2] = {1, 2};": "no initialiser",
    "threadgroup_barrier(mem_flags::mem_none);": "orders no memory",
    "threadgroup float a[4096]; threadgroup half b[2][4097]; a[i] = b[0][0];": "32772 bytes",
    "float big[20000]; for (uint k = 0; k < i; ++k) big[k] = x[k]; y[i] = big[i / 2];": "frame",
}
BAD_HEADERS = {
    "float kiln_first(const float* p) { return p[0]; }": "needs an address space",
    "template <typename T> void kiln_clear(T& v) { v = 0; }": "needs an address space",
    "struct kiln_pair { int a; }; void kiln_f(kiln_pair& p) {}": "needs an address space",
    "void kiln_f(float (&lanes)[4]) {}": "needs an address space",
    "constexpr int kiln_table[2] = {1, 2};": "must be `constant`",
    "struct kiln_s { static constexpr int n = 1; };": "must be `constant`",
    "struct kiln_s { int n; int get() const { return n; } };": "marked `thread`",
    "struct kiln_a {}; struct kiln_b : kiln_a {};": "no derived classes",
    "void kiln_f() { threadgroup float t[4]; }": "in the kernel body",
    "int kiln_f() { static int n = 0; return ++n; }": "no static local",
    "int ceildiv(int a, int b) { return a / b; }": "MLX reserves the name `ceildiv`",
    "template <typename T> struct Limits {};": "MLX reserves the name `Limits`",
    "#define SOFTMAX_N_READS 4": "MLX reserves",
    "using bfloat16 = bfloat;": "Metal reserves the name `bfloat16`",
    "#include <metal_raytracing>": "includes no files",
    "int kiln_f(int n) { if (n) return 1; }": "does not return a value",
}


@pytest.mark.parametrize(("body", "complaint"), BAD_BODIES.items())
def test_bad_body(launch_of, body, complaint):
    with pytest.raises(KernelError, match=f"(?s)kernel kiln_test_.*{complaint}"):
        host.launchers([launch_of(body)])


@pytest.mark.parametrize(("header", "complaint"), BAD_HEADERS.items())
def test_bad_header(launch_of, header, complaint):
    with pytest.raises(KernelError, match=complaint):
        host.launchers([launch_of("y[i] = 0;", header=header)])


def test_lookalikes_pass_the_lint(launch_of):
    header = """
    // A double lambda, [&](int step) { goto }, in a comment.
    #define KILN_SCALE(v) \\
        (v * 2)
    static constant constexpr int kiln_tile = 4 * sizeof(float) * 2;
    namespace kiln { constant float weights[2] = {1, 2}; }
    enum class kiln_mode : int { fast, exact };
    template <typename T, int N = 4> struct kiln_row {
        T v[N];
        T first() const thread { return v[0]; }
    };
    template <typename T>
    static inline void kiln_f(thread kiln_row<T>& row, device const T* a, T const threadgroup* b) {
        const threadgroup metal::vec<T, 4>* wide = nullptr;
        const uint steps = uint(a[0]) * 2 & 3;
    }"""
    body = "threadgroup metal::vec<float, 4> a[2 * 4], b[8]; threadgroup float* p = nullptr;"
    lint(host.complete_source(launch_of(body, header=header)))


def test_a_small_operand_is_in_another_address_space(launch_of):
    with pytest.raises(KernelError, match="cannot initialize"):
        host.launchers([launch_of("const device float* p = x;", np.zeros(7, np.float32))])


def test_all_of_threadgroup_memory_may_be_used(run):
    body = "threadgroup int a[4096], b[4096]; a[i] = 1; b[4095 - i] = 2; y[i] = a[i] + b[4095 - i];"
    assert (run(body, out=DType.i32) == 3).all()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"threads": 0}, "grid of 0"),
        ({"threads": 2**31}, "grid of 2147483648"),
        ({"threadgroup": 0}, "threadgroup of 0"),
        ({"threadgroup": 257}, "threadgroup of 257"),
        ({"shared_bytes": 4}, "dynamic threadgroup memory"),
    ],
)
def test_bad_geometry(launch_of, change, complaint):
    with pytest.raises(KernelError, match=complaint):
        host.launchers([replace(launch_of("y[i] = 0;"), **change)])


def test_31_buffers_and_no_more(launch_of):
    def with_inputs(count):
        launch = launch_of("y[i] = 0;")
        kernel = Kernel("many", tuple(f"x{k}" for k in range(count)), ("y",), launch.kernel.body)
        return replace(launch, kernel=kernel, operands=launch.operands * count)

    host.launchers([with_inputs(29)])
    with pytest.raises(KernelError, match="32 buffers"):
        host.launchers([with_inputs(30)])
