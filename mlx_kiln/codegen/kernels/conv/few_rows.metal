{# A team of threads shares the products of one output channel, for a few rows. #}
const int worker = int(thread_position_in_threadgroup.x);
const int item = int(threadgroup_position_in_grid.x) * {{ threads // team }} + worker / {{ team }};
const int column = item % {{ outputs }}, first_row = item / {{ outputs }} * {{ own_rows }};

// Rows past the end repeat the last one, and are not stored.
float sums[{{ own_rows }}];
KILN_EACH(i, {{ own_rows }}) sums[i] = 0.0f;
_Pragma("clang loop unroll_count(2)")
for (int c = worker % {{ team }} * {{ lanes }}; c < {{ depth }}; c += {{ team * lanes }}) {
  {{ weights }}
  KILN_EACH(i, {{ own_rows }}) {
    const kiln_index row = metal::min(first_row + i, rows - 1);
    {{ gather }}
    KILN_EACH(e, {{ lanes }}) sums[i] += weight[e] * x[e];
  }
}
for (int reach = 1; reach < {{ team }}; reach *= 2) {
  KILN_EACH(i, {{ own_rows }}) sums[i] += metal::simd_shuffle_xor(sums[i], ushort(reach));
}
KILN_EACH(i, {{ own_rows }}) if (worker % {{ team }} == 0 && first_row + i < rows) {
  const kiln_index row = first_row + i;
  float y[1] = {sums[i]};
  {{ epilogue }}
}
