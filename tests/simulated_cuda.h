// Stands in for hopper.h on the simulator. An address is a byte offset into the body's `tile`.
// Copies and multiplies finish at once, so the waits are not checked.
#define kiln_shared_address(pointer) 0u
#define kiln_copy(...) copy_piece<true>(reinterpret_cast<threadgroup HALF*>(tile), __VA_ARGS__)
#define kiln_copy_packed(...) copy_piece<false>(reinterpret_cast<threadgroup HALF*>(tile), __VA_ARGS__)
#define kiln_stage(...) stage_piece(reinterpret_cast<threadgroup HALF*>(tile), __VA_ARGS__)
#define kiln_multiply(...) multiply_staged(reinterpret_cast<threadgroup HALF*>(tile), worker, __VA_ARGS__)
#define kiln_hold(...) hold_blocks<false>(reinterpret_cast<threadgroup HALF*>(tile), worker, __VA_ARGS__)
#define kiln_hold_transposed(...) hold_blocks<true>(reinterpret_cast<threadgroup HALF*>(tile), worker, __VA_ARGS__)
#define kiln_warp_multiply(...) multiply_in_warp(worker, __VA_ARGS__)
#define kiln_multiply_16(...) multiply_described(reinterpret_cast<threadgroup HALF*>(tile), worker, __VA_ARGS__)
#define kiln_begin_multiplies()
#define kiln_commit_multiplies()
#define kiln_commit_copies()
#define kiln_settle(sums)
template <int PENDING> inline void kiln_await_copies() {}
template <int PENDING> inline void kiln_await_multiplies() {}

inline float2 make_float2(float x, float y) { return float2{x, y}; }

using Piece = metal::vec<HALF, 8>;

inline void stage_piece(threadgroup HALF* memory, uint to, const thread float (&x)[8]) {
  Piece piece;
  KILN_EACH(e, 8) piece[e] = HALF(x[e]);
  *reinterpret_cast<threadgroup Piece*>(memory + to / 2) = piece;
}

// `cp.async` needs a source on a 16-byte boundary, as a vector load does.
template <bool ALIGNED>
inline void copy_piece(threadgroup HALF* memory, uint to, const device HALF* source, bool found) {
  float x[8]; KILN_EACH(e, 8) x[e] = 0.0f;
  if (found && ALIGNED) {
    const Piece piece = *reinterpret_cast<const device Piece*>(source);
    KILN_EACH(e, 8) x[e] = float(piece[e]);
  } else if (found) {
    KILN_EACH(e, 8) x[e] = float(source[e]);
  }
  stage_piece(memory, to, x);
}

// The 128-byte swizzle: bits 7 to 9 of an address flip its bits 4 to 6.
inline void read_row(thread float (&row)[64], const threadgroup HALF* memory, uint start) {
  for (uint part = 0; part < 8; ++part) {
    const uint plain = start + 16 * part, at = plain ^ (plain >> 3 & 0x70);
    const threadgroup Piece* from = reinterpret_cast<const threadgroup Piece*>(memory + at / 2);
    const Piece piece = *from;
    KILN_EACH(e, 8) row[8 * part + e] = float(piece[e]);
  }
}

// The 64 terms of one row or column of the product. Transposed, they lie down a block of 64 rows.
inline void read_terms(thread float (&terms)[64], const threadgroup HALF* memory, uint start, uint index) {
  if (!IS_TRANSPOSED) return read_row(terms, memory, start + index * 128);
  for (uint k = 0; k < 64; ++k) {
    const uint plain = start + (index / 64 * 64 + k) * 128 + index % 64 * 2;
    terms[k] = float(memory[(plain ^ (plain >> 3 & 0x70)) / 2]);
  }
}

// As `wgmma` lays its sums out: a thread has two neighbours in every eight columns, of two rows.
template <int N>
inline void multiply_staged(const threadgroup HALF* memory, int worker, thread float (&sums)[N], uint left, uint right) {
  float rows[2][64], column[64];
  KILN_EACH(r, 2) read_terms(rows[r], memory, left, worker % 128 / 32 * 16 + worker % 32 / 4 + 8 * r);
  for (int n = 0; n < N / 2; ++n) {
    read_terms(column, memory, right, n / 2 * 8 + worker % 4 * 2 + n % 2);
    for (int r = 0; r < 2; ++r)
      for (int k = 0; k < 64; ++k) sums[n / 2 * 4 + 2 * r + n % 2] += rows[r][k] * column[k];
  }
}

inline uint kiln_pair(float low, float high) { return as_type<ushort>(HALF(low)) | uint(as_type<ushort>(HALF(high))) << 16; }

// As `ldmatrix`: eight threads name each block's rows, and four threads get a row, a pair each.
template <bool IS_TURNED>
inline void hold_blocks(const threadgroup HALF* memory, int worker, thread uint (&blocks)[4], uint piece) {
  const int row = worker % 32 / 4, column = worker % 4 * 2;
  for (int b = 0; b < 4; ++b) {
    float x[2];
    for (int e = 0; e < 2; ++e) {
      const uint start = metal::simd_shuffle(piece, ushort(8 * b + (IS_TURNED ? column + e : row)));
      x[e] = float(memory[start / 2 + (IS_TURNED ? row : column + e)]);
    }
    blocks[b] = kiln_pair(x[0], x[1]);
  }
}

// The 16 terms of a row or a column, which four threads hold.
inline void gather_terms(thread float (&terms)[16], int row, uint early, uint late) {
  for (int k = 0; k < 16; k += 2) {
    const uint pair = metal::simd_shuffle(k < 8 ? early : late, ushort(4 * row + k % 8 / 2));
    KILN_EACH(e, 2) terms[k + e] = float(as_type<HALF>(ushort(pair >> 16 * e)));
  }
}

inline void multiply_in_warp(int worker, thread float (&sums)[4], const thread uint (&rows)[4], uint early, uint late) {
  float left[2][16], right[2][16];
  for (int n = 0; n < 2; ++n) {
    gather_terms(left[n], worker % 32 / 4, rows[n], rows[n + 2]);
    gather_terms(right[n], worker % 4 * 2 + n, early, late);
  }
  KILN_EACH(n, 4) for (int k = 0; k < 16; ++k) sums[n] += left[n / 2][k] * right[n % 2][k];
}

struct Described { uint start, row_bytes, down, along; };

template <int ROW_BYTES>
inline Described kiln_describe(uint start, int offset, int down, int along) {
  return {start + offset, uint(ROW_BYTES), uint(down), uint(along)};
}

inline void read_described(thread float (&terms)[16], const threadgroup HALF* memory, Described at, uint row) {
  for (uint k = 0; k < 16; ++k) {
    const uint plain = at.start + row / 8 * at.down + row % 8 * at.row_bytes + k / 8 * at.along + k % 8 * 2;
    terms[k] = float(memory[(plain ^ (plain >> 3 & (at.row_bytes - 16))) / 2]);
  }
}

template <int N>
inline void multiply_described(const threadgroup HALF* memory, int worker, thread float (&sums)[N], Described left, Described right) {
  float rows[2][16], column[16];
  KILN_EACH(r, 2) read_described(rows[r], memory, left, worker % 128 / 32 * 16 + worker % 32 / 4 + 8 * r);
  for (int n = 0; n < N / 2; ++n) {
    read_described(column, memory, right, n / 2 * 8 + worker % 4 * 2 + n % 2);
    for (int r = 0; r < 2; ++r)
      for (int k = 0; k < 16; ++k) sums[n / 2 * 4 + 2 * r + n % 2] += rows[r][k] * column[k];
  }
}
