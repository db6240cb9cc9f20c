  const int rows = kiln_sizes[0];
  const int blocks = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  const kiln_index vectors = kiln_index(rows) * 3;
  const kiln_index first = kiln_index(job % blocks) * 4096 + worker;

  float statistic[1];
  kiln_clear(statistic);
  _Pragma("clang loop unroll_count(4)")
  for (int turn = 0; turn < 16; ++turn) {
    const kiln_index item = metal::min(first + turn * 256, vectors - 1);
    const kiln_index row = kiln_index(job / blocks) * rows + item / 3;
    const int column = int(item % 3) * 8;
    const kiln_index i1 = row / size0;
    const kiln_index i3 = i1 / size1;
    const int i4 = int(i3);
    float v6[8]; kiln_fetch_packed(v6, in0 + (row * 24 + column));
    const int i8 = 0 + 0;
    const kiln_index i9 = kiln_index(i8);
    const kiln_index i10 = i9 * size2 + i4;
    float v11[8]; kiln_fetch(v11, in1 + (i10 * 24 + column));
    const int i12 = 1 + 0;
    const kiln_index i13 = kiln_index(i12);
    const kiln_index i14 = i13 * size2 + i4;
    float v15[8]; kiln_fetch(v15, in1 + (i14 * 24 + column));
    float v16[8]; kiln_fetch_packed(v16, in2 + (column));
    float v17[8]; KILN_EACH(e, 8) v17[e] = v16[e];
    float v18[8]; KILN_EACH(e, 8) v18[e] = (v6[e] - v11[e]) * v15[e] + v17[e];
    float v19[8]; KILN_EACH(e, 8) v19[e] = v18[e] * kiln_sigmoid(v18[e]);
    float x[8]; KILN_EACH(e, 8) x[e] = v19[e];
    KILN_EACH(e, 8) {
      const float seen[1] = {x[e]};
      kiln_merge(statistic, seen);
    }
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
  const int own_part = worker / 256 * 8 + worker % 8;
  KILN_EACH(f, KILN_FIELDS) statistic[f] = by_simdgroup[own_part * KILN_FIELDS + f];
  for (int reach = 1; reach < 8; reach *= 2) {
    float other[KILN_FIELDS];
    KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor(statistic[f], ushort(reach));
    kiln_merge(statistic, other);
  }

  if (worker == 0) out0[job] = statistic[0];
