// A statistic of some values: the largest that is finite, whatever its sign.
#define KILN_FIELDS 1

inline void kiln_clear(thread float (&statistic)[1]) { statistic[0] = 0.0f; }

inline void kiln_merge(thread float (&into)[1], const thread float (&other)[1]) {
  const float span = metal::fabs(other[0]);
  into[0] = span > into[0] && span <= 3.402823466e38f ? span : into[0];
}
