  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index row = item / 5;
  const int column = int(item % 5) * 8;
  const kiln_index first = item * 8;
  const uint word = in0[first / 8] >> uint(first % 8 * 4);
  float y[8];
  KILN_EACH(e, 8) {
    const kiln_index block = row * 3 + (column + e) / 16;
    const float code = float((word >> uint(e * 4)) & 15u);
    y[e] = (code - float(in2[block])) * float(in1[block]);
  }
  float v2[8]; KILN_EACH(e, 8) v2[e] = float(float16_t(y[e]));
  kiln_put(out0 + (row * 40 + column), v2);

