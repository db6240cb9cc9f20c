  const int images = kiln_sizes[0];
  const int rows = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];

  const int worker = int(thread_position_in_threadgroup.x);
  const kiln_index segment = kiln_index(threadgroup_position_in_grid.x) * 1 + worker / 256;
  const kiln_index image = segment / 32;
  const kiln_index vectors = image < images ? kiln_index(rows) * 3 : 0;

  float statistic[KILN_FIELDS];
  kiln_clear(statistic);
  _Pragma("clang loop unroll_count(8)")
  for (kiln_index item = worker % 256; item < vectors; item += 256) {
    const kiln_index row = image * rows + item / 3;
    const int column = int(segment % 32) * 3 + int(item % 3) * 1;
    float v6[1]; KILN_EACH(e, 1) v6[e] = float(in0[row * size0 + column + e]);
    float x[1]; KILN_EACH(e, 1) x[e] = v6[0];
    kiln_observe<1>(statistic, x, 0);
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

  const float factor = metal::precise::rsqrt(kiln_variance(statistic) + 1e-05f);
  _Pragma("clang loop unroll_count(8)")
  for (kiln_index item = worker % 256; item < vectors; item += 256) {
    const kiln_index row = image * rows + item / 3;
    const int column = int(segment % 32) * 3 + int(item % 3) * 1;
    float v13[1]; KILN_EACH(e, 1) v13[e] = float(in0[row * size1 + column + e]);
    float x[1]; KILN_EACH(e, 1) x[e] = v13[0];
    float v14[1]; KILN_EACH(e, 1) v14[e] = float(in1[column + e]);
    float gain[1]; KILN_EACH(e, 1) gain[e] = v14[0];
    float v15[1]; KILN_EACH(e, 1) v15[e] = float(in1[column + e]);
    float shift[1]; KILN_EACH(e, 1) shift[e] = v15[0];
    float y[1]; KILN_EACH(e, 1) y[e] = (x[e] - statistic[1]) * factor * gain[e] + shift[e];
    float v22[1]; KILN_EACH(e, 1) v22[e] = float(float16_t(y[0] * kiln_sigmoid(y[0])));
    KILN_EACH(e, 1) out0[row * size2 + column + e] = float16_t(v22[0]);
  }
