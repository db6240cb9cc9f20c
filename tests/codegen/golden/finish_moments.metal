  const int count = kiln_sizes[0];
  const int segments = kiln_sizes[1];
  const int worker = int(thread_position_in_threadgroup.x);
  const kiln_index segment = kiln_index(threadgroup_position_in_grid.x);

  float statistic[3];
  kiln_clear(statistic);
  _Pragma("clang loop unroll_count(8)")
  for (int part = worker; part < count; part += 256) {
    float other[3];
    KILN_EACH(f, 3) other[f] = in0[(segment * count + part) * 3 + f];
    kiln_merge(statistic, other);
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
  if (worker == 0) {
    out0[2 * segment] = statistic[1];
    out0[2 * segment + 1] = factor;
  }
