"""Rewrites a kernel's unoptimised LLVM IR so that every access to shared memory is checked.

Address spaces survive into the IR, so device, constant and threadgroup accesses can be told from
local ones, and each carries the alignment that its type demands. An access becomes a call that
checks its made-up address and returns the real one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from mlx_kiln.errors import KernelError
from mlx_kiln.runtime.targets.host.unit import REGION_SHIFT

_SCALAR_BYTES = {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8}
_ACCESS_BYTES = (1, 2, 4, 8, 16, 32)
_THREADGROUP_SPACE = "3"

_VARIABLE = re.compile(
    r"^(@[\w.]+) = [\w ]*addrspace\((\d)\) (?:global|constant) "
    r"(\[[^\]]*\]+|<?\{.*?\}>?|<.*?>|\S+) ",
    re.MULTILINE,
)
_ACCESS = re.compile(
    r"  (?P<start>(?:%\S+ = )?(?P<verb>load|store) (?:volatile )?(?P<type><.*?>|[^ ,]+).*?), "
    r"(?P<pointer>ptr addrspace\(\d\) (?:(?!, ptr %).)*), align (?P<alignment>\d+)"
)
_DERIVED_POINTER = re.compile(r"  (%\S+) = getelementptr .*?, (ptr addrspace\(3\) .*)")
_BASE = re.compile(r"ptr addrspace\(3\) (?:(%[\w.]+)|inttoptr \(i64 (\d+))")
_BOUNDS_CHECK = re.compile(
    r"br i1 [^,]+(, .*\n\n.*\n(?:  %.*\n)*"
    r"  call void @__ubsan_handle_out_of_bounds_abort\(ptr (@\d+))"
)

_UNSUPPORTED = {
    r"call void @llvm\.mem\w+\.(p0\.)?p[1-3]|atomicrmw|cmpxchg": "a block copy or atomic access",
    r"= bitcast <\d+ x \w+> \S+ to <": "a cast between vector types; convert each element",
}
_REWRITES = {
    r"^  %\S+ = srem (i32|i64) (\S+), ([^\s,]+)": (
        r"  call void @kiln_check_remainder_\1(\1 \2, \1 \3)\n\g<0>"
    ),
    # Inline everything, as a GPU does. clang can then check pointers to local arrays too.
    r"^(define (?:internal|linkonce_odr) .*) (#\d+)": r"\1 alwaysinline \2",
    # The reports quote no operands, so none needs to be kept alive for them.
    r"(@__ubsan_handle_\w+_overflow_abort\(ptr[^,]*),[^)]*": r"\1",
}

_REMAINDER_CHECK = """
define internal void @kiln_check_remainder_{width}({width} %a, {width} %b) alwaysinline {{
  %signs = or {width} %a, %b
  %negative = icmp slt {width} %signs, 0
  br i1 %negative, label %fail, label %pass
fail:
  call void @kiln_negative_remainder()
  unreachable
pass:
  ret void
}}"""
# The runtime's check again, for a threadgroup variable that is known when compiling. Staging a
# tile is mostly such stores, and a call for each would halve the speed of a convolution.
_INLINE_STORE = """
define internal ptr @kiln_store_{bytes}.{region}(i64 %address, i64 %alignment) alwaysinline {{
  %offset = sub i64 %address, {first}
  %last = sub i64 {size}, {bytes}
  %fits = icmp sge i64 %last, 0
  %below = icmp ule i64 %offset, %last
  %inside = and i1 %fits, %below
  %mask = sub i64 %alignment, 1
  %excess = and i64 %offset, %mask
  %aligned = icmp eq i64 %excess, 0
  %allowed = and i1 %inside, %aligned
  br i1 %allowed, label %pass, label %fail
fail:
  call void @kiln_bad_store(i64 %address, i64 {bytes})
  unreachable
pass:
  %flags = getelementptr inbounds i8, ptr @kiln_written.{region}, i64 %offset
  store <{bytes} x i8> splat (i8 -1), ptr %flags, align 1
  %data = getelementptr inbounds i8, ptr addrspace(3) {symbol}, i64 %offset
  %real = addrspacecast ptr addrspace(3) %data to ptr
  ret ptr %real
}}"""
_DECLARATIONS = (
    *(
        f"declare hidden ptr @kiln_{verb}_{size}(i64, i64) nounwind"
        for verb in ("load", "store")
        for size in _ACCESS_BYTES
    ),
    "declare hidden void @kiln_bad_store(i64, i64) cold noreturn nounwind",
    "declare hidden void @kiln_negative_remainder() cold noreturn nounwind",
    *(_REMAINDER_CHECK.format(width=width) for width in ("i32", "i64")),
)


class Variable(NamedTuple):
    """A threadgroup or constant variable that the kernel declares."""

    name: str
    itemsize: int


class Instrumented(NamedTuple):
    ir: str
    variables: list[Variable]
    """For each, the library's `kiln_variables` has its address, its flags' (or 0) and its size."""
    cooperative: bool
    """Whether threads ever depend on one another."""


def instrument(ir: str, first_variable_region: int) -> Instrumented:
    for pattern, construct in _UNSUPPORTED.items():
        if re.search(pattern, ir):
            raise KernelError(f"host cannot simulate {construct}")
    cooperative = bool(re.search(r"@kiln_(threadgroup_barrier|exchange|leads|tensor_op)", ir))
    variables, table, additions = [], [], list(_DECLARATIONS)
    for region, (symbol, space, held) in enumerate(_VARIABLE.findall(ir), first_variable_region):
        pointer, first = f"ptr addrspace({space})", region << REGION_SHIFT
        use = rf"{re.escape(pointer)}( [\w ()]+?)? {re.escape(symbol)}(?![\w.])"
        ir = re.sub(use, f"{pointer} inttoptr (i64 {first} to {pointer})", ir)
        size, flags = f"ptrtoint (ptr getelementptr ({held}, ptr null, i32 1) to i64)", "0"
        if space == _THREADGROUP_SPACE:
            flags = f"ptrtoint (ptr @kiln_written.{region} to i64)"
            additions.append(f"@kiln_written.{region} = internal global {held} zeroinitializer")
            additions += (
                _INLINE_STORE.format(bytes=n, region=region, first=first, size=size, symbol=symbol)
                for n in _ACCESS_BYTES
            )
        table.append(f"i64 ptrtoint ({pointer} {symbol} to i64), i64 {flags}, i64 {size}")
        itemsize = _SCALAR_BYTES.get(re.findall(r"[\w.]+", held)[-1], 1)
        variables.append(Variable(_demangled(symbol), itemsize))
    additions.append(f"@kiln_variables = constant [{3 * len(table)} x i64] [{', '.join(table)}]")
    ir = _without_repeated_bounds_checks(ir)
    for pattern, replacement in _REWRITES.items():
        ir = re.sub(pattern, replacement, ir, flags=re.MULTILINE)
    return Instrumented("\n".join([*_with_checks(ir), *additions]), variables, cooperative)


def _without_repeated_bounds_checks(ir: str) -> str:
    """Drops clang's check of a flat threadgroup array: ours is enough, and names the array."""
    lengths = "|".join(re.findall(r"addrspace\(3\) global \[(\d+) x \w+\]", ir))
    types = re.findall(rf"^(@\d+) = .*'threadgroup [^\[]*\[(?:{lengths})\]'", ir, re.MULTILINE)
    records = re.findall(r"^(@\d+) = .*, ptr (@\d+), ptr @\d+ \}$", ir, re.MULTILINE)
    repeated = {record for record, array_type in records if array_type in types}
    return _BOUNDS_CHECK.sub(lambda c: f"br i1 true{c[1]}" if c[2] in repeated else c[0], ir)


def _with_checks(ir: str) -> Iterator[str]:
    regions: dict[str, int | None] = {}

    def known_region(pointer: str) -> int | None:
        base = _BASE.search(pointer)
        if base and base[2]:
            return int(base[2]) >> REGION_SHIFT
        return regions.get(base[1]) if base else None

    for number, line in enumerate(ir.splitlines()):
        if line.startswith("define"):
            regions.clear()
        elif derived := _DERIVED_POINTER.match(line):
            regions[derived[1]] = known_region(derived[2])
        access = _ACCESS.match(line) if ", ptr addrspace" in line else None
        yield _checked(access, number, known_region(access["pointer"])) if access else line


def _checked(access: re.Match[str], number: int, region: int | None) -> str:
    *lanes, scalar = access["type"].strip("<>").split(" x ")
    size = _SCALAR_BYTES.get(scalar, 0) * (int(lanes[0]) if lanes else 1)
    if size not in _ACCESS_BYTES:
        raise KernelError(f"host cannot simulate a {access['verb']} of {access['type']}")
    check = f"@kiln_{access['verb']}_{size}"
    if region and access["verb"] == "store":
        check += f".{region}"
    address, real = f"%kiln.address.{number}", f"%kiln.real.{number}"
    return (
        f"  {address} = ptrtoint {access['pointer']} to i64\n"
        f"  {real} = call ptr {check}(i64 {address}, i64 {access['alignment']})\n"
        f"  {access['start']}, ptr {real}, align 1"
    )


def _demangled(symbol: str) -> str:
    """The last name in a mangled symbol, where each follows its length."""
    for length, name in re.findall(r"(?=(\d+)([A-Za-z_]\w*)$)", symbol):
        if int(length) == len(name):
            return str(name)
    return symbol
