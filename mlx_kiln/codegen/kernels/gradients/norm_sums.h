
// A statistic of one channel: the sum of a cotangent, and that of its products with the centred
// operand. It has the size of a norm's moments, so that the same code merges and stores it.
#define KILN_FIELDS 3

inline void kiln_clear(thread float (&statistic)[3]) { KILN_EACH(f, 3) statistic[f] = 0.0f; }

inline void kiln_merge(thread float (&into)[3], const thread float (&other)[3]) { KILN_EACH(f, 2) into[f] += other[f]; }

// For a convolution's epilogue, whose `x` has a vector of cotangents and then their products.
template <int COUNT, int N>
inline void kiln_add_around(thread float (&sums)[3], const thread float (&x)[N], int first, bool is_new) {
  KILN_EACH(f, 2) sums[f] += x[f * (N / 2) + first];
}

inline void kiln_merge_around(thread float (&into)[3], const thread float (&sums)[3], float count) { kiln_merge(into, sums); }
