  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int size0 = kiln_sizes[2];
  const int size1 = kiln_sizes[3];
  const int size2 = kiln_sizes[4];
  const int size3 = kiln_sizes[5];
  const int size4 = kiln_sizes[6];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index row = item / size0;
  const int column = int(item % size0) * 1;
  const int i0 = int(row % size1);
  const kiln_index i1 = row / size1;
  const int i2 = int(i1 % size2);
  const kiln_index i3 = i1 / size2;
  const int i4 = int(i3);
  const kiln_index i6 = kiln_index(i2);
  const kiln_index i7 = i6 * size1 + i0;
  float v8[1];
  if (i4 < size3) {
    float v9[1]; KILN_EACH(e, 1) v9[e] = float(in0[i7 * size4 + column + e]);
    KILN_EACH(e, 1) v8[e] = v9[0];
  }
  else {
    float v10[1]; KILN_EACH(e, 1) v10[e] = float(in1[i7 * size4 + column + e]);
    KILN_EACH(e, 1) v8[e] = v10[0];
  }
  KILN_EACH(e, 1) out0[row * size4 + column + e] = float(v8[0]);
