  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index row = item / 3;
  const int column = int(item % 3) * 8;
  float y[8]; KILN_EACH(e, 8) y[e] = 0.0f;
  float total = 0.0f;
  for (int tap = 0; tap < 27; ++tap) {
    const int source = in0[row * 27 + tap];
    if (source < 0) continue;
    float v5[8]; kiln_fetch_packed(v5, in1 + (source * 24 + column));
    float x[8]; KILN_EACH(e, 8) x[e] = v5[e];
    float weight[1]; KILN_EACH(e, 1) weight[e] = 1.0f;
    KILN_EACH(e, 8) y[e] = y[e] + weight[0] * x[e];
    total += weight[0];
  }
  if (total > 0.0f) KILN_EACH(e, 8) y[e] = metal::precise::divide(y[e], total);
  float v2[8]; KILN_EACH(e, 8) v2[e] = float(float16_t(y[e]));
  kiln_put(out0 + (row * 24 + column), v2);

