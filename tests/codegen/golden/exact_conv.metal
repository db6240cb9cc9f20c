  const int last_block = kiln_sizes[0];
  const int last_rows = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];
  const int size3 = kiln_sizes[5];

  threadgroup float16_t left[2304];
  threadgroup float16_t right[576];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int first_column = job % 1 * 16;
  const int group = job / 1 % 1;
  const int block = job / 1;
  const kiln_index first_row = kiln_index(block) * 64;
  const int rows = block == last_block ? last_rows : 64;
  const int own_row = worker / 4 * 4;
  const int own_column = worker % 4 * 4;

  float sums[4][4][4];
  KILN_EACH(part, 4) KILN_EACH(m, 4) KILN_EACH(n, 4) sums[part][m][n] = 0.0f;
  for (int done = 0; done < 36; done += 36) {
    // Rows and columns past the end repeat the last one, and are not stored.
    const kiln_index row = first_row + metal::min(worker % 64, rows - 1);
    const int o = group * 8 + metal::min(first_column + worker % 16, 7);
    for (int slot = worker / 64; slot < 9 && done + slot < 36; slot += 1) {
      const int c = (done + slot) / 9;
      const int tap = (done + slot) % 9;
      float staged[4]; KILN_EACH(e, 4) staged[e] = 0.0f;
      const int i5 = int(row % size0);
      const kiln_index i6 = row / size0;
      const int i7 = int(i6);
      const int i9 = i7 * 1 - 1 + tap / 3 % 3 * 1;
      const int i10 = i5 * 1 - 1 + tap / 1 % 3 * 1;
      if (true && uint(i9) < uint(size1) && uint(i10) < uint(size0)) {
        const int i11 = group * 4 + c;
        const kiln_index i12 = kiln_index(i9);
        const kiln_index i13 = i12 * size0 + i10;
        float v14[4]; kiln_fetch_packed(v14, in0 + (i13 * 4 + i11));
        KILN_EACH(e, 4) staged[e] = v14[e];
      }
      KILN_EACH(e, 4) left[(slot + e * 9) * 64 + worker % 64] = float16_t(staged[e]);
    }
    for (int slot = worker / 16; slot < 9 && done + slot < 36; slot += 4) {
      const int c = (done + slot) / 9;
      const int tap = (done + slot) % 9;
      float staged[4]; KILN_EACH(e, 4) staged[e] = 0.0f;
      const int i15 = tap / 3 % 3;
      const int i16 = tap / 1 % 3;
      const kiln_index i17 = kiln_index(o);
      const kiln_index i18 = i17 * size2 + i15;
      const kiln_index i19 = i18 * size3 + i16;
      float v20[4]; kiln_fetch_packed(v20, in1 + (i19 * 4 + c));
      KILN_EACH(e, 4) staged[e] = v20[e];
      KILN_EACH(e, 4) right[(slot + e * 9) * 16 + worker % 16] = float16_t(staged[e]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    const int count = metal::min(36, 36 - done);
    int slot = 0;
    for (; slot + 4 <= count; slot += 4) KILN_EACH(part, 4) {
      float a[4]; KILN_EACH(m, 4) a[m] = float(left[(slot + part) * 64 + own_row + m]);
      float b[4]; KILN_EACH(n, 4) b[n] = float(right[(slot + part) * 16 + own_column + n]);
      KILN_EACH(m, 4) KILN_EACH(n, 4) sums[part][m][n] = metal::fma(a[m], b[n], sums[part][m][n]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  KILN_EACH(m, 4) KILN_EACH(part, 1) {
    const int n = part * 4;
    if (own_row + m >= rows || first_column + own_column + n >= 8) continue;
    const kiln_index row = first_row + own_row + m;
    const int column = group * 8 + first_column + own_column + n;
    float y[4];
    KILN_EACH(e, 4) y[e] = ((sums[0][m][n + e] + sums[1][m][n + e]) + sums[2][m][n + e]) + sums[3][m][n + e];
    float v4[4]; KILN_EACH(e, 4) v4[e] = float(float16_t(y[e]));
    kiln_put(out0 + (row * 8 + column), v4);
  }
