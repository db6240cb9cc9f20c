
// A statistic of some values: their count, their mean, and the sum of their squared deviations.
#define KILN_FIELDS 3

inline void kiln_clear(thread float (&statistic)[3]) { KILN_EACH(f, 3) statistic[f] = 0.0f; }

inline void kiln_merge(thread float (&into)[3], const thread float (&other)[3]) {
  const float count = into[0] + other[0];
  // An empty side must leave the other's mean exactly as it is.
  const float share = into[0] == 0.0f ? 1.0f : metal::fast::divide(other[0], count);
  const float gap = other[1] - into[1];
  into[1] += gap * share;
  into[2] += other[2] + gap * (gap * (share * into[0]));
  into[0] = count;
}

// Takes in COUNT lanes, from lane `first` on. COUNT is a power of two.
template <int COUNT, int N>
inline void kiln_observe(thread float (&into)[3], const thread float (&x)[N], int first) {
  float offset = 0.0f;
  KILN_EACH(e, COUNT) offset += x[first + e] - x[first];
  float seen[3] = {float(COUNT), x[first] + offset * (1.0f / COUNT), 0.0f};
  KILN_EACH(e, COUNT) seen[2] += (x[first + e] - seen[1]) * (x[first + e] - seen[1]);
  kiln_merge(into, seen);
}

// A few values, more cheaply: `sums` has the first, and the sums of the gaps and squared gaps to it.
// Those squares can add up to the count times as much as the squared deviations, so all are shrunk.
#define KILN_SHRINK 0.03125f
template <int COUNT, int N>
inline void kiln_add_around(thread float (&sums)[3], const thread float (&x)[N], int first, bool is_new) {
  sums[0] = is_new ? x[first] * KILN_SHRINK : sums[0];
  KILN_EACH(e, COUNT) {
    const float gap = x[first + e] * KILN_SHRINK - sums[0];
    sums[1] += gap;
    sums[2] += gap * gap;
  }
}

inline void kiln_merge_around(thread float (&into)[3], const thread float (&sums)[3], float count) {
  const float offset = metal::fast::divide(sums[1], metal::fmax(count, 1.0f));
  const float grow = 1.0f / KILN_SHRINK;
  const float seen[3] = {count, (sums[0] + offset) * grow, (sums[2] - offset * sums[1]) * (grow * grow)};
  kiln_merge(into, seen);
}

inline float kiln_variance(const thread float (&statistic)[3]) {
  return metal::precise::divide(statistic[2], statistic[0]);
}
