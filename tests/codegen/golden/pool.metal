  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];
  const int size3 = kiln_sizes[5];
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
    const int i16 = int(row % size0);
    const kiln_index i17 = row / size0;
    const int i18 = int(i17 % size1);
    const kiln_index i19 = i17 / size1;
    const int i20 = int(i19);
    origin[i][0] = i20;
    origin[i][1] = i18 * 2 - 0;
    origin[i][2] = i16 * 2 - 0;
    const int c = column;
    for (int tap0 = 0; tap0 < 3; ++tap0)
    KILN_UNROLL for (int tap1 = 0; tap1 < 3; ++tap1)
    {
      const int i0 = origin[i][1] + tap0 * 1;
      const int i1 = origin[i][2] + tap1 * 1;
      const int i2 = origin[i][0];
      const kiln_index i3 = kiln_index(i2);
      const int i6 = i0 - 1;
      const int i7 = i1 - 1;
      const int i8 = metal::clamp(i6, 0, (size2 - 1));
      const int i9 = metal::clamp(i7, 0, (size3 - 1));
      const kiln_index i10 = i3 * size2 + i8;
      const kiln_index i11 = i10 * size3 + i9;
      float v12[8];
      if (i6 >= 0 && i6 <= (size2 - 1) && i7 >= 0 && i7 <= (size3 - 1)) {
        float v13[8]; kiln_fetch_packed(v13, in0 + (i11 * 24 + c));
        float v14[8]; kiln_fetch_packed(v14, in1 + (c));
        float v15[8]; KILN_EACH(e, 8) v15[e] = v13[e] + v14[e];
        KILN_EACH(e, 8) v12[e] = v15[e];
      }
      else {
        KILN_EACH(e, 8) v12[e] = float(float16_t((-INFINITY)));
      }
      float x[8]; KILN_EACH(e, 8) x[e] = v12[e];
      KILN_EACH(e, 8) kiln_include(totals[e], x[e]);
    }
  }
  float y[8]; KILN_EACH(e, 8) y[e] = totals[e][0];
  float v28[8]; KILN_EACH(e, 8) v28[e] = float(float16_t(y[e] * kiln_sigmoid(y[e])));
  kiln_put(out0 + (row * 24 + column), v28);

