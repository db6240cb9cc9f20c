
// A statistic of some values: the largest, and the sum of exp(value - largest).
#define KILN_FIELDS 2

// A finite start, so that a run of -INFINITY adds nothing instead of making a NaN.
inline void kiln_clear(thread float (&statistic)[2]) {
  statistic[0] = -3.402823466e38f;
  statistic[1] = 0.0f;
}

inline void kiln_merge(thread float (&into)[2], const thread float (&other)[2]) {
  const float top = metal::fmax(into[0], other[0]);
  into[1] = into[1] * metal::fast::exp(into[0] - top) + other[1] * metal::fast::exp(other[0] - top);
  into[0] = top;
}

template <int COUNT, int N>
inline void kiln_observe(thread float (&into)[2], const thread float (&x)[N], int first) {
  float top = into[0];
  KILN_EACH(e, COUNT) top = metal::fmax(top, x[first + e]);
  into[1] *= metal::fast::exp(into[0] - top);
  KILN_EACH(e, COUNT) into[1] += metal::fast::exp(x[first + e] - top);
  into[0] = top;
}
