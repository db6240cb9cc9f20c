"""Rewrites a kernel's unoptimised LLVM IR so that the runtime sees every access to shared memory.

Address spaces survive into the IR, so device, constant and threadgroup accesses can be told from
local ones, and each carries the alignment that its type demands.
"""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from mlx_kiln.errors import KernelError
from mlx_kiln.runtime.targets.host.unit import REGION_SHIFT

_SCALAR_BYTES = {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8}
_ACCESS_BYTES = (1, 2, 4, 8, 16, 32)
_THREADGROUP_SPACE = "3"

_VARIABLE = re.compile(
    r"^(@[\w.]+) = [\w ]*addrspace\((\d)\) (?:global|constant) (\[[^\]]*\]+|<?\{.*?\}>?|<.*?>|\S+) .*$",
    re.MULTILINE,
)
_ACCESS = re.compile(
    r"^  (?P<start>(?:%\S+ = )?(?P<verb>load|store) (?:volatile )?(?P<type><.*?>|[^ ,]+).*?), "
    r"(?P<pointer>ptr addrspace\(\d\) (?:(?!, ptr %).)*), align (?P<alignment>\d+).*$",
    re.MULTILINE,
)
_REMAINDER = re.compile(r"^  %\S+ = srem (i32|i64) (\S+), ([^\s,]+)", re.MULTILINE)
_UNSUPPORTED = {
    r"call void @llvm\.mem\w+\.(p0\.)?p[1-3]|atomicrmw|cmpxchg": "a block copy or atomic access",
    r"= bitcast <\d+ x \w+> \S+ to <": "a cast between vector types; convert each element",
}
_REMAINDER_CHECK = """
define internal void @kiln_remainder_{0}({0} %a, {0} %b) alwaysinline {{
  %signs = or {0} %a, %b
  %negative = icmp slt {0} %signs, 0
  br i1 %negative, label %fail, label %pass
fail:
  call void @kiln_negative_remainder()
  unreachable
pass:
  ret void
}}"""
_DECLARATIONS = "\n".join(
    [
        *(
            f"declare hidden ptr @kiln_{verb}_{size}(i64, i64) nounwind"
            for verb in ("load", "store")
            for size in _ACCESS_BYTES
        ),
        "declare hidden void @kiln_negative_remainder() cold noreturn nounwind",
        *(_REMAINDER_CHECK.format(width) for width in ("i32", "i64")),
    ]
)


class Variable(NamedTuple):
    """A threadgroup or constant variable that the kernel declares."""

    name: str
    itemsize: int
    in_threadgroup: bool


class Instrumented(NamedTuple):
    ir: str
    variables: list[Variable]
    """In the order of `kiln_variables`, the library's table of their addresses and sizes."""
    cooperative: bool
    """Whether threads ever wait for one another."""


def instrument(ir: str, first_variable_region: int) -> Instrumented:
    for pattern, construct in _UNSUPPORTED.items():
        if re.search(pattern, ir):
            raise KernelError(f"host cannot simulate {construct}")
    cooperative = bool(re.search(r"@kiln_(threadgroup_barrier|exchange|matrix_)", ir))
    variables, table = [], []
    for region, (symbol, space, held) in enumerate(_VARIABLE.findall(ir), first_variable_region):
        pointer = f"ptr addrspace({space})"
        address = f"{pointer} inttoptr (i64 {region << REGION_SHIFT} to {pointer})"
        ir = re.sub(rf"{re.escape(pointer)}( [\w ()]+?)? {re.escape(symbol)}(?![\w.])", address, ir)
        size = f"ptrtoint (ptr getelementptr ({held}, ptr null, i32 1) to i64)"
        table.append(f"i64 ptrtoint ({pointer} {symbol} to i64), i64 {size}")
        itemsize = _SCALAR_BYTES.get(re.findall(r"[\w.]+", held)[-1], 1)
        variables.append(Variable(_demangled(symbol), itemsize, space == _THREADGROUP_SPACE))
    counter = itertools.count()
    ir = _ACCESS.sub(lambda access: _checked(access, next(counter)), ir)
    ir = _REMAINDER.sub(r"  call void @kiln_remainder_\1(\1 \2, \1 \3)\n\g<0>", ir)
    # As on a GPU. It also lets clang check a local array that is reached through a pointer.
    ir = re.sub(
        r"^(define (?:internal|linkonce_odr) .*) (#\d+)", r"\1 alwaysinline \2", ir, flags=re.M
    )
    exported = f"@kiln_variables = constant [{2 * len(table)} x i64] [{', '.join(table)}]"
    return Instrumented(f"{ir}\n{exported}\n{_DECLARATIONS}\n", variables, cooperative)


def _checked(access: re.Match[str], number: int) -> str:
    *lanes, scalar = access["type"].strip("<>").split(" x ")
    size = _SCALAR_BYTES.get(scalar, 0) * int(*lanes or [1])
    if size not in _ACCESS_BYTES:
        raise KernelError(f"host cannot simulate a {access['verb']} of {access['type']}")
    address, real = f"%kiln.address.{number}", f"%kiln.real.{number}"
    return (
        f"  {address} = ptrtoint {access['pointer']} to i64\n"
        f"  {real} = call ptr @kiln_{access['verb']}_{size}"
        f"(i64 {address}, i64 {access['alignment']})\n"
        f"  {access['start']}, ptr {real}, align 1"
    )


def _demangled(symbol: str) -> str:
    """The last name in a mangled symbol, where each follows its length."""
    for length, name in re.findall(r"(?=(\d+)([A-Za-z_]\w*)$)", symbol):
        if int(length) == len(name):
            return str(name)
    return symbol
