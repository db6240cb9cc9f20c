  const int images = kiln_sizes[0];
  const int rows = kiln_sizes[1];
  const int blocks = kiln_sizes[2];
  const int steps = kiln_sizes[3];
  const int size0 = kiln_sizes[4];
  const int size1 = kiln_sizes[5];
  const int size2 = kiln_sizes[6];
  const int worker = int(thread_position_in_threadgroup.x);
  const kiln_index item = kiln_index(threadgroup_position_in_grid.x) * 8 + worker % 8;
  const kiln_index series = item / size0, image = series / blocks;
  const int block = int(series - image * blocks);
  const int column = int(item % size0) * 8;
  const int thread_row = worker / 8;

  const int first_row = block * steps * 32;
  const int block_rows = image < images ? metal::min(steps * 32, rows - first_row) : 0;

  float totals[8][1];
  KILN_EACH(e, 8) kiln_clear(totals[e]);

  _Pragma("clang loop unroll_count(4)")
  for (int r = thread_row; r < block_rows; r += 32) {
    const kiln_index row = image * rows + first_row + r;
    float v6[8]; kiln_fetch_packed(v6, in0 + (row * size1 + column));
    float v7[8]; KILN_EACH(e, 8) v7[e] = float(float16_t(v6[e] * kiln_sigmoid(v6[e])));
    float x[8]; KILN_EACH(e, 8) x[e] = v7[e];
    kiln_put(out0 + (row * size1 + column), v7);
    KILN_EACH(e, 8) kiln_include(totals[e], x[e]);
  }

  threadgroup float scratch[2048];
  for (int left = 32; left > 1; left = (left + 1) / 2) {
    const int kept = (left + 1) / 2;
    if (thread_row >= kept && thread_row < left) {
      KILN_EACH(f, 8) scratch[f * 256 + worker] = totals[f / 1][f % 1];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (thread_row + kept < left) {
      const int partner = worker + kept * 8;
      KILN_EACH(u, 8) {
        float other[1];
        KILN_EACH(f, 1) other[f] = scratch[(1 * u + f) * 256 + partner];
        kiln_merge(totals[u], other);
      }
    }
  }
  if (image < images && thread_row == 0) {
    float y[8]; KILN_EACH(e, 8) y[e] = totals[e][0];
    const kiln_index row = series;
    kiln_put(out1 + (row * size2 + column), y);
  }
