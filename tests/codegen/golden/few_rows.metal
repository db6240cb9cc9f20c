  const int rows = kiln_sizes[0];

  const int worker = int(thread_position_in_threadgroup.x);
  const int item = int(threadgroup_position_in_grid.x) * 8 + worker / 32;
  const int column = item % 10, first_row = item / 10 * 4;

  // Rows past the end repeat the last one, and are not stored.
  float sums[4];
  KILN_EACH(i, 4) sums[i] = 0.0f;
  _Pragma("clang loop unroll_count(2)")
  for (int c = worker % 32 * 8; c < 328; c += 256) {
    float v2[8]; kiln_fetch_packed(v2, in0 + (column * 328 + c));
    float weight[8]; KILN_EACH(e, 8) weight[e] = v2[e];
    KILN_EACH(i, 4) {
      const kiln_index row = metal::min(first_row + i, rows - 1);
      float v5[8]; kiln_fetch_packed(v5, in1 + (row * 328 + c));
      float x[8]; KILN_EACH(e, 8) x[e] = v5[e];
      KILN_EACH(e, 8) sums[i] += weight[e] * x[e];
    }
  }
  for (int reach = 1; reach < 32; reach *= 2) {
    KILN_EACH(i, 4) sums[i] += metal::simd_shuffle_xor(sums[i], ushort(reach));
  }
  KILN_EACH(i, 4) if (worker % 32 == 0 && first_row + i < rows) {
    const kiln_index row = first_row + i;
    float y[1] = {sums[i]};
    float v8[1]; KILN_EACH(e, 1) v8[e] = float(in2[column + e]);
    float v9[1]; KILN_EACH(e, 1) v9[e] = y[0] + v8[0];
    float v10[1]; KILN_EACH(e, 1) v10[e] = float(float16_t(kiln_sigmoid(v9[0])));
    KILN_EACH(e, 1) out0[row * 10 + column + e] = float16_t(v10[0]);
  }
