  const int images = kiln_sizes[0];
  const int rows = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];

  const int worker = int(thread_position_in_threadgroup.x);
  const kiln_index segment = kiln_index(threadgroup_position_in_grid.x) * 16 + worker / 16;
  const kiln_index image = segment / 1;
  const int first_column = int(segment % 1) * 45;
  const kiln_index vectors = image < images ? kiln_index(rows) * 45 : 0;

  float statistic[KILN_FIELDS];
  kiln_clear(statistic);
  for (kiln_index item = worker % 16; item < vectors; item += 16) {
    const kiln_index row = image * rows + item / 45;
    const int column = first_column + int(item % 45) * 1;
    const int i0 = int(row % size0);
    const kiln_index i1 = row / size0;
    const kiln_index i3 = i1 / size1;
    const int i4 = int(i3);
    float v6[1]; KILN_EACH(e, 1) v6[e] = float(in0[row * 45 + column + e]);
    const kiln_index i7 = kiln_index(i4);
    const kiln_index i8 = i7 * size0 + i0;
    float v9[1]; KILN_EACH(e, 1) v9[e] = float(in1[i8 * 45 + column + e]);
    float v10[1]; KILN_EACH(e, 1) v10[e] = v6[0] + v9[0];
    float x[1]; KILN_EACH(e, 1) x[e] = v10[0];
    kiln_observe<1>(statistic, x, 0);
  }
  for (int reach = 1; reach < 16; reach *= 2) {
    float other[KILN_FIELDS];
    KILN_EACH(f, KILN_FIELDS) other[f] = metal::simd_shuffle_xor(statistic[f], ushort(reach));
    kiln_merge(statistic, other);
  }

  const float factor = metal::precise::divide(1.0f, statistic[1]);
  for (kiln_index item = worker % 16; item < vectors; item += 16) {
    const kiln_index row = image * rows + item / 45;
    const int column = first_column + int(item % 45) * 1;
    const int i11 = int(row % size0);
    const kiln_index i12 = row / size0;
    const kiln_index i14 = i12 / size1;
    const int i15 = int(i14);
    float v17[1]; KILN_EACH(e, 1) v17[e] = float(in0[row * 45 + column + e]);
    const kiln_index i18 = kiln_index(i15);
    const kiln_index i19 = i18 * size0 + i11;
    float v20[1]; KILN_EACH(e, 1) v20[e] = float(in1[i19 * 45 + column + e]);
    float v21[1]; KILN_EACH(e, 1) v21[e] = v17[0] + v20[0];
    float x[1]; KILN_EACH(e, 1) x[e] = v21[0];

    float y[1]; KILN_EACH(e, 1) y[e] = metal::fast::exp(x[e] - statistic[0]) * factor;
    float v28[1]; KILN_EACH(e, 1) v28[e] = float(float16_t(y[e]));
    KILN_EACH(e, 1) out0[row * 45 + column + e] = float16_t(v28[0]);
  }
