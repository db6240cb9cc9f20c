
// Loads a warp's 16 rows of 16 terms. Each thread names a piece: first those with the first 8 terms.
inline void kiln_hold(uint (&rows)[4], uint piece) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 { %0, %1, %2, %3 }, [%4];"
               : "=r"(rows[0]), "=r"(rows[1]), "=r"(rows[2]), "=r"(rows[3]) : "r"(piece) : "memory");
}

// Like `kiln_hold`, but it transposes each block of 8 x 8.
inline void kiln_hold_transposed(uint (&blocks)[4], uint piece) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 { %0, %1, %2, %3 }, [%4];"
               : "=r"(blocks[0]), "=r"(blocks[1]), "=r"(blocks[2]), "=r"(blocks[3]) : "r"(piece) : "memory");
}

inline uint kiln_pair(float low, float high) { return {{ types[dtype] }}::pair(low, high); }

// Adds a warp's 16 rows of 16 terms times 8 columns, of which `early` has the first 8 terms.
inline void kiln_warp_multiply(float (&sums)[4], const uint (&rows)[4], uint early, uint late) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.{{ dtype }}.{{ dtype }}.f32 { %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(early), "r"(late));
}
