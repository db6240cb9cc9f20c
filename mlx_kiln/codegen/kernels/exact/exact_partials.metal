%% include "exact_run.metal"

// Two chunks make a run. A vector's high lanes are merged after its low ones.
KilnMoments total = kiln_moments(0, 0.0f, 0.0f);
for (int part = 0; part < 4; ++part) {
  const kiln_index chunk = 2 * run + part / 2;
  const int count = int(kiln_vectors_in(chunk, 1, vectors));
  float mean = 0.0f;
  float squares = 0.0f;
  _Pragma("clang loop unroll_count(4)")
  for (int j = 0; j < count; ++j) {
    const kiln_index index = ((chunk * {{ chunk }} + j) * 2 + part % 2) * {{ cpu_lanes }} + lane;
    {{ element }}
    const float gap = x[0] - mean;
    mean = metal::fma(gap, metal::precise::divide(1.0f, float(j + 1)), mean);
    squares = metal::fma(gap, x[0] - mean, squares);
  }
  total = kiln_merged(total, kiln_moments(count, mean, squares));
}
{{ moments }}[2 * item] = total.mean;
{{ moments }}[2 * item + 1] = total.squares;
