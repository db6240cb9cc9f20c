"""The kernel that hashes arrays where they lie, many in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from mlx_kiln.codegen.kernel import SIZES, Kernel, Launch
from mlx_kiln.ir import DType, TensorType
from mlx_kiln.ir.types import ceil_div

ARRAYS = 28
"""In each launch. Metal binds 31 buffers."""
_THREADS, _LANES = 256, 32
_EACH_THREAD, _MOST_GROUPS = 16, 1024

_HEADER = """
// A bijection of the bits, so that a change to one element always changes the sum.
inline uint kiln_mixed(uint bits, uint place) {
  bits = (bits ^ (place * 0x9e3779b1u)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 15)) * 0xc2b2ae35u;
  return bits ^ (bits >> 13);
}
"""
_START = f"""
  const uint first = thread_position_in_grid.x, threads = uint({SIZES}[{ARRAYS}]);
  uint sum;"""
_EACH_ARRAY = """
  sum = 0;
  for (uint i = first; i < uint({sizes}[{k}]); i += threads) sum += kiln_mixed({bits}, i);
  for (ushort gap = 1; gap < {lanes}; gap *= 2) sum += metal::simd_shuffle_xor(sum, gap);
  if (first % {lanes} == 0) out0[({k} * threads + first) / {lanes}] = sum;"""


def digest_launch(types: Sequence[TensorType]) -> Launch:
    """For up to `ARRAYS` arrays of one element type, after which the last is given again.

    Each row of the result adds up to an array's digest.
    """
    idle, largest = ARRAYS - len(types), max(x.size for x in types)
    threads = _THREADS * min(_MOST_GROUPS, ceil_div(largest, _THREADS * _EACH_THREAD))
    sizes = (*(x.size for x in types), *[0] * idle, threads)
    operands, sums = (*types, *[types[-1]] * idle), (ARRAYS, threads // _LANES)
    kernel = _kernel(types[0].dtype)
    return Launch(kernel, operands, (TensorType(DType.u32, sums),), sizes, threads, _THREADS)


@cache
def _kernel(dtype: DType) -> Kernel:
    bits = "as_type<uint>(float(in{}[i]))" if dtype.is_float else "uint(in{}[i])"
    parts = (
        _EACH_ARRAY.format(sizes=SIZES, k=k, bits=bits.format(k), lanes=_LANES)
        for k in range(ARRAYS)
    )
    inputs = tuple(f"in{k}" for k in range(ARRAYS))
    return Kernel("digest", inputs, ("out0",), f"{_START}{''.join(parts)}\n", _HEADER, (dtype,))
