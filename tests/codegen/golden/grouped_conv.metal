  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int last_rows = kiln_sizes[2];
  const int size0 = kiln_sizes[3];
  const int size1 = kiln_sizes[4];
  const int size2 = kiln_sizes[5];
  const int size3 = kiln_sizes[6];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index last_item = kiln_index(last_group) * 256 + last_thread;
  const kiln_index first_row = item / 3 * 4;
  const int column = int(item % 3) * 8;
  // Rows past the end repeat the last one, and are not stored.
  const int rows = last_item - item < 3 ? last_rows : 4;
  int origin[4][4];
  float sums[4][8];
  KILN_EACH(i, 4) {
    const kiln_index row = first_row + metal::min(i, rows - 1);
    const int i3 = int(row % size0);
    const kiln_index i4 = row / size0;
    const int i5 = int(i4 % size1);
    const kiln_index i6 = i4 / size1;
    const int i7 = int(i6 % size2);
    const kiln_index i8 = i6 / size2;
    const int i9 = int(i8);
    origin[i][0] = i9;
    origin[i][1] = i7 * 1 - 1;
    origin[i][2] = i5 * 2 - 1;
    origin[i][3] = i3 * 1 - 1;
    KILN_EACH(e, 8) sums[i][e] = 0.0f;
  }
  const int first_input = column / 1 * 1;
  int product = 0;
  for (int tap0 = 0; tap0 < 3; ++tap0)
  for (int tap1 = 0; tap1 < 3; ++tap1)
  for (int tap2 = 0; tap2 < 3; ++tap2)
  for (int c = first_input; c < first_input + 1; ++c, ++product) {
    float v2[8]; kiln_fetch_packed(v2, in0 + (product * 24 + column));
    float weight[8]; KILN_EACH(e, 8) weight[e] = v2[e];
    KILN_EACH(i, 4) {
      float staged[8]; KILN_EACH(e, 8) staged[e] = 0.0f;
      const int i11 = origin[i][1] + tap0 * 1;
      const int i12 = origin[i][2] + tap1 * 1;
      const int i13 = origin[i][3] + tap2 * 1;
      if (true && uint(i11) < uint(size2) && uint(i12) < uint(size3) && uint(i13) < uint(size0)) {
        const int i14 = origin[i][0];
        const kiln_index i15 = kiln_index(i14);
        const kiln_index i16 = i15 * size2 + i11;
        const kiln_index i17 = i16 * size3 + i12;
        const kiln_index i18 = i17 * size0 + i13;
        float v19[8]; kiln_fetch_packed(v19, in1 + (i18 * 24 + c));
        KILN_EACH(e, 8) staged[e] = v19[e];
      }
      KILN_EACH(e, 8) sums[i][e] += weight[e] * staged[e];
    }
  }
  KILN_EACH(i, 4) if (i < rows) {
    const kiln_index row = first_row + i;
    float y[8]; KILN_EACH(e, 8) y[e] = sums[i][e];
    float v28[8]; KILN_EACH(e, 8) v28[e] = float(float16_t(y[e]));
    kiln_put(out0 + (row * 24 + column), v28);
  }
