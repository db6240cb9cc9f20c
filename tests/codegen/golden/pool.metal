  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];
  const int size3 = kiln_sizes[5];
  const int size4 = kiln_sizes[6];
  const int size5 = kiln_sizes[7];
  const int size6 = kiln_sizes[8];
  const int size7 = kiln_sizes[9];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index row = item / 3;
  const int column = int(item % 3) * 8;
  float totals[8][1];
  KILN_EACH(e, 8) kiln_clear(totals[e]);

  int origin[1][3];
  KILN_EACH(i, 1) {
    const int i0 = int(row % size0);
    const kiln_index i1 = row / size0;
    const int i2 = int(i1 % size1);
    const kiln_index i3 = i1 / size1;
    const int i4 = int(i3);
    origin[i][0] = i4;
    origin[i][1] = i2 * 2 - size2;
    origin[i][2] = i0 * 2 - size3;
    const int c = column;
    for (int tap0 = 0; tap0 < 3; ++tap0)
    KILN_UNROLL for (int tap1 = 0; tap1 < 3; ++tap1)
    {
      const int i6 = origin[i][1] + tap0 * 1;
      const int i7 = origin[i][2] + tap1 * 1;
      const int i8 = origin[i][0];
      const kiln_index i9 = kiln_index(i8);
      const int i12 = i6 - size4;
      const int i13 = i7 - size5;
      const int i14 = metal::clamp(i12, 0, (size6 - 1));
      const int i15 = metal::clamp(i13, 0, (size7 - 1));
      const kiln_index i16 = i9 * size6 + i14;
      const kiln_index i17 = i16 * size7 + i15;
      float v18[8];
      if (i12 >= 0 && i12 <= (size6 - 1) && i13 >= 0 && i13 <= (size7 - 1)) {
        float v19[8]; kiln_fetch_packed(v19, in0 + (i17 * 24 + c));
        float v20[8]; kiln_fetch_packed(v20, in1 + (c));
        float v21[8]; KILN_EACH(e, 8) v21[e] = v19[e] + v20[e];
        KILN_EACH(e, 8) v18[e] = v21[e];
      }
      else {
        KILN_EACH(e, 8) v18[e] = float(float16_t((-INFINITY)));
      }
      float x[8]; KILN_EACH(e, 8) x[e] = v18[e];
      KILN_EACH(e, 8) kiln_include(totals[e], x[e]);
    }
  }
  float y[8]; KILN_EACH(e, 8) y[e] = totals[e][0];
  float v28[8]; KILN_EACH(e, 8) v28[e] = float(float16_t(y[e] * kiln_sigmoid(y[e])));
  kiln_put(out0 + (row * 24 + column), v28);

