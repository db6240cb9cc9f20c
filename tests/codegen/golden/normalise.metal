  const int images = kiln_sizes[0];
  const int rows = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];

  const int worker = int(thread_position_in_threadgroup.x);
  // A team past the end repeats the last segment, so that no load waits behind a branch.
  const kiln_index wanted = kiln_index(threadgroup_position_in_grid.x) * 2 + worker / 128;
  const kiln_index segment = metal::min(wanted, kiln_index(images) * 3 - 1), image = segment / 3;
  const kiln_index vectors = kiln_index(rows) * 1;

  float statistic[KILN_FIELDS];
  kiln_clear(statistic);
  _Pragma("clang loop unroll_count(8)")
  for (kiln_index item = worker % 128; item < vectors; item += 128) {
    const kiln_index row = image * rows + item / 1;
    const int column = int(segment % 3) * 4 + int(item % 1) * 4;
    float v8[4]; kiln_fetch(v8, in0 + (row * size0 + column));
    float x[4]; KILN_EACH(e, 4) x[e] = v8[e];
    kiln_observe<4>(statistic, x, 0);
  }
  for (int reach = 1; reach < 32; reach *= 2) {
    float other[KILN_FIELDS];
    KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor(statistic[f], ushort(reach));
    kiln_merge(statistic, other);
  }
  threadgroup float by_simdgroup[8 * KILN_FIELDS];
  if (worker % 32 == 0) {
    KILN_EACH(f, KILN_FIELDS) by_simdgroup[worker / 32 * KILN_FIELDS + f] = statistic[f];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  const int own_part = worker / 128 * 4 + worker % 4;
  KILN_EACH(f, KILN_FIELDS) statistic[f] = by_simdgroup[own_part * KILN_FIELDS + f];
  for (int reach = 1; reach < 4; reach *= 2) {
    float other[KILN_FIELDS];
    KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor(statistic[f], ushort(reach));
    kiln_merge(statistic, other);
  }

  const float factor = metal::precise::rsqrt(kiln_variance(statistic) + 1e-05f);
  _Pragma("clang loop unroll_count(8)")
  for (kiln_index item = worker % 128; item < vectors; item += 128) {
    const kiln_index row = image * rows + item / 1;
    const int column = int(segment % 3) * 4 + int(item % 1) * 4;
    float v17[4]; kiln_fetch(v17, in0 + (row * size1 + column));
    float x[4]; KILN_EACH(e, 4) x[e] = v17[e];
    float v18[4]; kiln_fetch_packed(v18, in1 + (column));
    float gain[4]; KILN_EACH(e, 4) gain[e] = v18[e];
    float v19[4]; kiln_fetch_packed(v19, in1 + (column));
    float shift[4]; KILN_EACH(e, 4) shift[e] = v19[e];
    float y[4]; KILN_EACH(e, 4) y[e] = (x[e] - statistic[1]) * factor * gain[e] + shift[e];
    float v28[4]; KILN_EACH(e, 4) v28[e] = float(float16_t(y[e]));
    kiln_put(out0 + (row * size2 + column), v28);
  }
