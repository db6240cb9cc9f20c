  const int rows = kiln_sizes[0];
  const int blocks = kiln_sizes[1];
  const int steps = kiln_sizes[2];
  const int size0 = kiln_sizes[3];
  const int size1 = kiln_sizes[4];
  const int size2 = kiln_sizes[5];
  const int size3 = kiln_sizes[6];
  const int size4 = kiln_sizes[7];
  const int size5 = kiln_sizes[8];
  const int size6 = kiln_sizes[9];

  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const int image = job / size0 / blocks;
  const int block = blocks - 1 - job / size0 % blocks;
  const int first_column = job % size0 * size1;
  const int column = first_column + worker % size2 * 8;
  const int thread_row = worker / size2;

  const bool active = column < size3 && thread_row < size4;
  const int first_row = block * steps * size4;
  const int block_rows = active ? metal::min(steps * size4, rows - first_row) : 0;

  float moments[1][3];
  KILN_EACH(u, 1) kiln_clear(moments[u]);

  _Pragma("clang loop unroll_count(4)")
  for (int r = thread_row; r < block_rows; r += size4) {
    const kiln_index row = kiln_index(image) * rows + first_row + r;
    float v8[8]; kiln_fetch_packed(v8, in0 + (row * size5 + column));
    float x[8]; KILN_EACH(e, 8) x[e] = v8[e];
    KILN_EACH(u, 1) kiln_observe<8>(moments[u], x, u * 8);
  }

  threadgroup float scratch[768];
  for (int left = size4; left > 1; left = (left + 1) / 2) {
    const int kept = (left + 1) / 2;
    if (thread_row >= kept && thread_row < left) {
      KILN_EACH(f, 3) scratch[f * 256 + worker] = moments[f / 3][f % 3];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (thread_row + kept < left) {
      const int partner = worker + kept * size2;
      KILN_EACH(u, 1) {
        float other[3];
        KILN_EACH(f, 3) other[f] = scratch[(3 * u + f) * 256 + partner];
        kiln_merge(moments[u], other);
      }
    }
  }

  if (active && thread_row == 0) {
    KILN_EACH(u, 1) {
      const kiln_index series = kiln_index(image) * size6 + column / 8 + u;
      KILN_EACH(f, 3) out0[(series * blocks + block) * 3 + f] = moments[u][f];
    }
  }
