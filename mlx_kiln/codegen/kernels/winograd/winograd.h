// Winograd's transforms along one axis, in place, for the points 0, A, -A, B, -B and infinity.
#define KILN_A 0.666666667f
#define KILN_B 1.5f

inline void kiln_to_points(thread float (&d)[6]) {
  const float a2 = KILN_A * KILN_A, b2 = KILN_B * KILN_B;
  const float even_a = d[4] - b2 * d[2], odd_a = d[3] - b2 * d[1];
  const float even_b = d[4] - a2 * d[2], odd_b = d[3] - a2 * d[1];
  d[0] += even_a - a2 * d[2];
  d[5] += d[1] - (a2 + b2) * d[3];
  d[1] = even_a + KILN_A * odd_a;
  d[2] = even_a - KILN_A * odd_a;
  d[3] = even_b + KILN_B * odd_b;
  d[4] = even_b - KILN_B * odd_b;
}

// Leaves the results in the first COUNT places.
template <int COUNT>
inline void kiln_from_points(thread float (&m)[6]) {
  const float at_a[2] = {m[1] + m[2], m[1] - m[2]}, at_b[2] = {m[3] + m[4], m[3] - m[4]};
  float power_a = 1.0f, power_b = 1.0f;
  KILN_EACH(k, COUNT) {
    const float sum = power_a * at_a[k % 2] + power_b * at_b[k % 2];
    m[k] = k == 0 ? m[0] + sum : k == COUNT - 1 ? m[5] + sum : sum;
    power_a *= KILN_A;
    power_b *= KILN_B;
  }
}
%% if 4 in (depth.points, height.points, width.points)

// The same for the points 0, 1, -1 and infinity.
inline void kiln_to_points(thread float (&d)[4]) {
  const float odd = d[1], even = d[2];
  d[0] = even - d[0];
  d[1] = even + odd;
  d[2] = even - odd;
  d[3] -= odd;
}

template <int COUNT>
inline void kiln_from_points(thread float (&m)[4]) {
  const float sums[2] = {m[1] + m[2], m[1] - m[2]};
  KILN_EACH(k, COUNT) m[k] = k == 0 ? m[0] + sums[0] : k == COUNT - 1 ? m[3] + sums[k % 2] : sums[k % 2];
}
%% endif
