  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int splits = kiln_sizes[2];
  const int size0 = kiln_sizes[3];
  const int size1 = kiln_sizes[4];
  const int size2 = kiln_sizes[5];
  const int size3 = kiln_sizes[6];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const int column = int(item % size0) * 8;
  const kiln_index row = item / size0;
  float y[8]; KILN_EACH(e, 8) y[e] = 0.0f;
  _Pragma("clang loop unroll_count(4)")
  for (int split = 0; split < splits; ++split) {
    const int i0 = int(row);
    const kiln_index i1 = kiln_index(split);
    const kiln_index i2 = i1 * size1 + i0;
    float v3[8]; kiln_fetch(v3, in0 + (i2 * size2 + column));
    float x[8]; KILN_EACH(e, 8) x[e] = v3[e];
    KILN_EACH(e, 8) y[e] += x[e];
  }

  KILN_EACH(once, 1) {
    float v8[8]; KILN_EACH(e, 8) v8[e] = float(float16_t(metal::fabs(y[e])));
    kiln_put(out0 + (row * size3 + column), v8);
  }
