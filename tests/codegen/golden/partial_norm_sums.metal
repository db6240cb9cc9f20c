  const int rows = kiln_sizes[0];
  const int blocks = kiln_sizes[1];
  const int steps = kiln_sizes[2];
  const int size0 = kiln_sizes[3];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int image = job / 1 / blocks;
  const int block = blocks - 1 - job / 1 % blocks;
  const int first_column = job % 1 * 24;
  const int column = first_column + worker % 3 * 8;
  const int thread_row = worker / 3;

  const bool active = column < 24 && thread_row < 85;
  const int first_row = block * steps * 85;
  const int block_rows = metal::min(steps * 85, rows - first_row);

  float moments[8][3];
  KILN_EACH(u, 8) kiln_clear(moments[u]);

  if (active) {
    const kiln_index i0 = kiln_index(0);
    const kiln_index i1 = i0 * size0 + image;
    float v2[8]; kiln_fetch_packed(v2, in0 + (i1 * 24 + column));
    float centre[8]; KILN_EACH(e, 8) centre[e] = v2[e];
    _Pragma("clang loop unroll_count(4)")
    for (int r = thread_row; r < block_rows; r += 85) {
      const kiln_index row = kiln_index(image) * rows + first_row + r;
      float v9[8]; kiln_fetch_packed(v9, in1 + (row * 24 + column));
      float v10[8]; kiln_fetch_packed(v10, in2 + (row * 24 + column));
      float v11[8]; KILN_EACH(e, 8) v11[e] = float(float16_t(v9[e] * v10[e]));
      float dy[8]; KILN_EACH(e, 8) dy[e] = v11[e];
      kiln_put(out0 + (row * 24 + column), v11);
      float v18[8]; kiln_fetch_packed(v18, in2 + (row * 24 + column));
      float x[8]; KILN_EACH(e, 8) x[e] = v18[e];
      KILN_EACH(e, 8) { moments[e][0] += dy[e]; moments[e][1] += dy[e] * (x[e] - centre[e]); }
    }
  }

  threadgroup float scratch[6144];
  for (int left = 85; left > 1; left = (left + 1) / 2) {
    const int kept = (left + 1) / 2;
    if (thread_row >= kept && thread_row < left) {
      KILN_EACH(f, 24) scratch[f * 256 + worker] = moments[f / 3][f % 3];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (thread_row + kept < left) {
      const int partner = worker + kept * 3;
      KILN_EACH(u, 8) {
        float other[3];
        KILN_EACH(f, 3) other[f] = scratch[(3 * u + f) * 256 + partner];
        kiln_merge(moments[u], other);
      }
    }
  }

  if (active && thread_row == 0) {
    KILN_EACH(u, 8) {
      const kiln_index series = kiln_index(image) * 24 + column / 1 + u;
      KILN_EACH(f, 3) out1[(series * blocks + block) * 3 + f] = moments[u][f];
    }
  }
