  const int images = kiln_sizes[0];
  const int blocks = kiln_sizes[1];
  const int rows = kiln_sizes[2];
  const int size0 = kiln_sizes[3];

  const int worker = int(thread_position_in_threadgroup.x);
  const int image = int(threadgroup_position_in_grid.x) / 4;
  const int first_column = int(threadgroup_position_in_grid.x) % 4 * 6;
  const kiln_index plane = kiln_index(images) * 24, start = kiln_index(image) * 24;

  float statistic[3];
  kiln_clear(statistic);
  for (int done = 0; done < 6; done += 8) {
    const int own = done + worker / 32, column = first_column + own;
    float total[3];
    {
      float statistic[3];
      kiln_clear(statistic);
      _Pragma("clang loop unroll_count(8)")
      for (int part = worker % 32; part < (own < 6 ? blocks : 0); part += 32) {
        KILN_EACH(f, 2) statistic[f] += in2[((start + column) * blocks + part) * 3 + f];
      }
      for (int reach = 1; reach < 32; reach *= 2) {
        float other[KILN_FIELDS];
        KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor(statistic[f], ushort(reach));
        kiln_merge(statistic, other);
      }
      KILN_EACH(f, 3) total[f] = statistic[f];
    }
    if (own < 6 && worker % 32 == 0) {
      const kiln_index i0 = kiln_index(1);
      const kiln_index i1 = i0 * size0 + image;
      float v2[1]; KILN_EACH(e, 1) v2[e] = float(in0[i1 * 24 + column + e]);
      float inverse[1]; KILN_EACH(e, 1) inverse[e] = v2[0];
      float v3[1]; KILN_EACH(e, 1) v3[e] = float(in1[column + e]);
      float scale[1]; KILN_EACH(e, 1) scale[e] = v3[0];
      total[1] *= inverse[0];
      KILN_EACH(f, 2) out0[f * plane + start + column] = total[f];
      KILN_EACH(f, 2) statistic[f] += total[f] * scale[0];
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

  for (int column = first_column + worker; column < first_column + 6; column += 256) {
    const kiln_index i0 = kiln_index(1);
    const kiln_index i1 = i0 * size0 + image;
    float v2[1]; KILN_EACH(e, 1) v2[e] = float(in0[i1 * 24 + column + e]);
    float inverse[1]; KILN_EACH(e, 1) inverse[e] = v2[0];
    const float share = metal::precise::divide(-inverse[0], float(rows) * 6.0f);
    out0[2 * plane + start + column] = statistic[0] * share;
    out0[3 * plane + start + column] = statistic[1] * share * inverse[0];
  }
