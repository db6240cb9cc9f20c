%% set count = tile.columns // 2

// Describes an operand whose staged rows have so many bytes, within which their pieces are swizzled.
// It has `down` bytes from one block of 8 rows to the next, and `along` from one block's end to the next.
template <int ROW_BYTES>
inline ulong kiln_describe(uint start, int offset, int down, int along) {
  const ulong swizzle = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : ROW_BYTES == 32 ? 3 : 0;
  return swizzle << 62 | ulong(down / 16) << 32 | (start / 16 % 0x4000 + (along / 16 << 16) + offset / 16);
}

inline void kiln_begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void kiln_commit_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Starts adding 16 terms of 64 rows times all columns to a warpgroup's sums.
inline void kiln_multiply_16(float (&sums)[{{ count }}], ulong left, ulong right) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n{{ tile.columns }}k16.f32.{{ dtype }}.{{ dtype }} "
      "{ {% for i in range(count) %}%{{ i }}{{ ", " if not loop.last }}{% endfor %} }, %{{ count }}, %{{ count + 1 }}, 1, 1, 1, {{ "1, 1" if by_positions is defined else "0, 0" }};"
      : {% for i in range(count) %}"+f"(sums[{{ i }}]){{ ", " if not loop.last }}{% endfor %}
      : "l"(left), "l"(right));
}

// The same for all the terms of staged rows of 128 bytes.
{# Where the operands are transposed, a row is one term of the sums, and 64 rows make a block of 64 results. #}
%% set step, along = (2048, 8192) if by_positions is defined else (32, 16)
inline void kiln_multiply(float (&sums)[{{ count }}], uint left, uint right) {
  kiln_begin_multiplies();
  KILN_EACH(inner, 4) {
    kiln_multiply_16(sums, kiln_describe<128>(left, {{ step }} * inner, 1024, {{ along }}), kiln_describe<128>(right, {{ step }} * inner, 1024, {{ along }}));
  }
  kiln_commit_multiplies();
}

template <int PENDING>
inline void kiln_await_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from reading the sums before the wait that precedes this call.
inline void kiln_settle(float (&sums)[{{ count }}]) {
  KILN_EACH(e, {{ count }}) asm volatile("" : "+f"(sums[e]) :: "memory");
}
