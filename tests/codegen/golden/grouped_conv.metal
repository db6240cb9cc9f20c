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
  const int size8 = kiln_sizes[11];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index last_item = kiln_index(last_group) * 256 + last_thread;
  const kiln_index first_row = item / 4 * 4;
  const int column = int(item % 4) * 4;
  // Rows past the end repeat the last one, and are not stored.
  const int rows = last_item - item < 4 ? last_rows : 4;
  int origin[4][4];
  float sums[4][4];
  KILN_EACH(i, 4) {
    const kiln_index row = first_row + metal::min(i, rows - 1);
    const int i0 = int(row % size0);
    const kiln_index i1 = row / size0;
    const int i2 = int(i1 % size1);
    const kiln_index i3 = i1 / size1;
    const int i4 = int(i3 % size2);
    const kiln_index i5 = i3 / size2;
    const int i6 = int(i5);
    origin[i][0] = i6;
    origin[i][1] = i4 * 1 - size3;
    origin[i][2] = i2 * 1 - size4;
    origin[i][3] = i0 * 1 - size5;
    KILN_EACH(e, 4) sums[i][e] = 0.0f;
  }
  const int first_input = column / 4 * 6;
  int product = 0;
  for (int tap0 = 0; tap0 < 1; ++tap0)
  for (int tap1 = 0; tap1 < 3; ++tap1)
  for (int tap2 = 0; tap2 < 3; ++tap2)
  for (int c = first_input; c < first_input + 6; ++c, ++product) {
    float v10[4]; kiln_fetch_packed(v10, in0 + (product * 16 + column));
    float weight[4]; KILN_EACH(e, 4) weight[e] = v10[e];
    KILN_EACH(i, 4) {
      float staged[1]; KILN_EACH(e, 1) staged[e] = 0.0f;
      const int i11 = origin[i][1] + tap0 * 1;
      const int i12 = origin[i][2] + tap1 * 1;
      const int i13 = origin[i][3] + tap2 * 1;
      if (true) {
        const int i14 = origin[i][0];
        const kiln_index i15 = kiln_index(i14);
        const kiln_index i16 = i15 * size6 + i11;
        const kiln_index i17 = i16 * size7 + i12;
        const kiln_index i18 = i17 * size8 + i13;
        float v19[1]; KILN_EACH(e, 1) v19[e] = float(in1[i18 * 24 + c + e]);
        KILN_EACH(e, 1) staged[e] = v19[0];
      }
      KILN_EACH(e, 4) sums[i][e] += weight[e] * staged[0];
    }
  }
  KILN_EACH(i, 4) if (i < rows) {
    const kiln_index row = first_row + i;
    float y[4]; KILN_EACH(e, 4) y[e] = sums[i][e];
    float v28[4]; KILN_EACH(e, 4) v28[e] = float(float16_t(y[e]));
    kiln_put(out0 + (row * 16 + column), v28);
  }
