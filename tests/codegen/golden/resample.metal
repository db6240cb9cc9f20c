  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int last_rows = kiln_sizes[2];
  const int size0 = kiln_sizes[3];
  const int size1 = kiln_sizes[4];
  const int size2 = kiln_sizes[5];
  const int size3 = kiln_sizes[6];
  const int size4 = kiln_sizes[7];
  const int size5 = kiln_sizes[8];
  const int size6 = kiln_sizes[9];
  const int size7 = kiln_sizes[10];

  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index last_item = kiln_index(last_group) * 256 + last_thread;
  const kiln_index first_row = item / 3 * 1;
  const int column = int(item % 3) * 4;
  // Rows past the end repeat the last one, and are not stored.
  const int rows = last_item - item < 3 ? last_rows : 1;
  float sum0[1][4];
  KILN_EACH(r, 1) KILN_EACH(e, 4) sum0[r][e] = -0.0f;
  for (int tap0 = 0; tap0 < size0; ++tap0) {
    float sum1[1][4];
    KILN_EACH(r, 1) KILN_EACH(e, 4) sum1[r][e] = -0.0f;
    for (int tap1 = 0; tap1 < size1; ++tap1) {
      KILN_EACH(r, 1) {
        const kiln_index row = first_row + metal::min(r, rows - 1);
        const int i13 = int(row % size2);
        const kiln_index i14 = row / size2;
        const int i15 = int(i14 % size3);
        const kiln_index i16 = i14 / size3;
        const int i17 = int(i16);
        const float weight = in1[tap1 * size2 + i13];
        const int i19 = int(in2[tap0 * size3 + i15]);
        const int i20 = int(in3[tap1 * size2 + i13]);
        const kiln_index i21 = kiln_index(i17);
        const kiln_index i22 = i21 * size4 + i19;
        const kiln_index i23 = i22 * size5 + i20;
        float v24[4]; kiln_fetch_packed(v24, in4 + (i23 * 12 + column));
        float x[4]; KILN_EACH(e, 4) x[e] = v24[e];
        KILN_EACH(e, 4) sum1[r][e] += weight * x[e];
      }
    }
    KILN_EACH(r, 1) {
      const kiln_index row = first_row + metal::min(r, rows - 1);
      const kiln_index i8 = row / size6;
      const int i9 = int(i8 % size7);
      const float weight = in0[tap0 * size7 + i9];
      KILN_EACH(e, 4) sum0[r][e] += weight * sum1[r][e];
    }
  }

  KILN_EACH(r, 1) if (r < rows) {
    const kiln_index row = first_row + r;
    float y[4]; KILN_EACH(e, 4) y[e] = sum0[r][e];
    float v6[4]; KILN_EACH(e, 4) v6[e] = float(float16_t(y[e]));
    kiln_put(out0 + (row * 12 + column), v6);
  }
