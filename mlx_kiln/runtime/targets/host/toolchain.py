"""Drives the clang and the linker that the `ziglang` package brings."""

from __future__ import annotations

import importlib.util
import platform
import re
import subprocess
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path

from mlx_kiln.cache import cached
from mlx_kiln.errors import KernelError, UnsupportedError
from mlx_kiln.runtime.targets.host.unit import TEXT_NAME

SHELF = "host"
FRAME_BYTES = 48 * 1024
"""The most that one thread's local variables may take."""

_PACKAGE = Path(__file__).parent
_NATIVE = _PACKAGE / "native"

_COMMON = """-fPIC -ffp-contract=off -fno-math-errno -fno-stack-protector -fomit-frame-pointer
    -fno-unwind-tables -fno-asynchronous-unwind-tables"""
_LANGUAGE = f"-x c++ -nostdinc -fno-exceptions -fno-rtti -fno-strict-aliasing {_COMMON}"
_METAL = f"""{_LANGUAGE} -std=c++17 -fsigned-char -flax-vector-conversions=none
    -Xclang -cl-single-precision-constant -fno-strict-float-cast-overflow
    -Xclang -ffloat16-excess-precision=none -Xclang -fbfloat16-excess-precision=none
    -Werror=vla -Werror=old-style-cast -Werror=return-type -Werror=uninitialized
    -Werror=infinite-recursion -Werror=macro-redefined -ferror-limit=5
    -Wframe-larger-than={FRAME_BYTES}"""
_CHECKS = """-fsanitize=signed-integer-overflow,integer-divide-by-zero,shift-exponent,array-bounds
    -fno-sanitize-recover=all -fstrict-flex-arrays=3"""
# Local variables start as NaN. Matrices are larger, and only lane 0 should spend time on them.
_POISON = "-ftrivial-auto-var-init=pattern -ftrivial-auto-var-init-max-size=255"
# Not -O2, which gains 3%, and whose loop vectoriser drops terms of simd_max in clang 22.
_CODE = f"""-x ir -O1 {_COMMON} -Werror=frame-larger-than
    -fsanitize=local-bounds -fno-sanitize-trap=all -fno-sanitize-recover=all"""
# Unlike -O0, this still promotes variables to registers, which the check of local arrays needs.
_QUICK = """-mllvm -fast-isel -mllvm -optimize-regalloc=0 -mllvm -regalloc=fast -Wno-pass-failed
    -mllvm -disable-lsr -mllvm -opt-disable=indvars,licm,loop-unroll,loop-unroll-full"""
# Unswitching gives the lanes that only mark matrix operations a loop of their own.
_OPTIMISED = "-mllvm -enable-nontrivial-unswitch -mllvm -unswitch-threshold=150"
# Checked code is dense with branches, and Skylake decodes slowly those that cross such a boundary.
_X86_BRANCHES = "-mbranches-within-32B-boundaries"

_IMPLICIT_BFLOAT = re.compile(
    r"ImplicitCastExpr .*'(__bf16|bfloat)' <(FloatingCast|IntegralToFloating)>$", re.MULTILINE
)
_INCLUDE = re.compile(r"^#include .*\n", re.MULTILINE)
_runtime_lock = threading.Lock()


@cache
def fingerprint() -> str:
    """Everything besides a kernel's text that decides what is built from it."""
    from importlib.metadata import version

    _zig()
    files = sorted([*_PACKAGE.glob("*.py"), *filter(Path.is_file, _NATIVE.rglob("*"))])
    texts = (file.read_text(encoding="utf-8") for file in files)
    return "\n".join([version("ziglang"), _machine(), *texts])


def to_ir(unit: str) -> str:
    """Checks the text as Metal, address spaces included, and returns unoptimised LLVM IR."""
    unoptimised = "-O1 -Xclang -disable-llvm-passes -S -emit-llvm"
    ir = _clang(f"{_METAL} {_CHECKS} {_POISON} {unoptimised}", unit).decode()
    if re.search(r"\bbfloat\b", ir):
        _reject_implicit_bfloat(unit)
    return ir


def to_library(ir: str, optimised: bool) -> bytes:
    code = _clang(f"{_CODE} {_OPTIMISED if optimised else _QUICK} -c", ir)
    with _runtime_lock:
        runtime = _runtime()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("kernel.so", "kernel.o", "runtime.o")]
        paths[1].write_bytes(code)
        paths[2].write_bytes(runtime)
        _run(["ld.lld", "-shared", "-Bsymbolic", "--threads=1", "-o", *map(str, paths)])
        return paths[0].read_bytes()


def _reject_implicit_bfloat(unit: str) -> None:
    """clang allows the conversion and Metal does not. Only the syntax tree shows every one."""
    includes = "".join(_INCLUDE.findall(unit))
    text = _INCLUDE.sub("\n", unit)
    dump = "-fsyntax-only -Xclang -ast-dump -Xclang -ast-dump-filter=kiln_text"
    tree = _clang(f"{_METAL} {dump}", f"{includes}namespace kiln_text {{\n{text}}}").decode()
    if found := _IMPLICIT_BFLOAT.search(tree):
        line = re.findall(rf"(?:line|{TEXT_NAME}):(\d+)", tree[: found.end()])[-1]
        raise KernelError(f"line {line}: nothing converts to bfloat implicitly; write the cast")


@cache
def _runtime() -> bytes:
    return cached(SHELF, fingerprint(), _compile_runtime)


def _compile_runtime() -> bytes:
    return _clang(f"{_LANGUAGE} -std=c++20 -O2 -fvisibility=hidden -c", '#include "runtime.cpp"')


def _clang(flags: str, text: str) -> bytes:
    return _run(["clang", *f"{_machine()} {flags}".split(), f"-I{_NATIVE}", "-", "-o", "-"], text)


def _run(arguments: list[str], text: str = "") -> bytes:
    done = subprocess.run([_zig(), *arguments], input=text.encode(), capture_output=True)
    if done.returncode:
        raise KernelError(f"it does not compile:\n{done.stderr.decode(errors='replace')}")
    return done.stdout


@cache
def _machine() -> str:
    """Not -march=native, whose bfloat instructions flush denormals on some processors."""
    if sys.platform == "linux" and platform.machine() == "aarch64":
        return "--target=aarch64-linux-gnu"
    if sys.platform == "linux" and platform.machine() == "x86_64":
        features = Path("/proc/cpuinfo").read_text().split()
        for feature, level in (("avx512vl", 4), ("avx2", 3)):
            if feature in features:
                return f"--target=x86_64-linux-gnu -march=x86-64-v{level} {_X86_BRANCHES}"
    raise UnsupportedError('target="host" needs Linux, on AArch64 or on x86-64 with AVX2')


@cache
def _zig() -> Path:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise UnsupportedError(
            'target="host" needs the compiler in the [cpu] extra: pip install "mlx-kiln[cpu]"'
        )
    return Path(package.origin).with_name("zig")
