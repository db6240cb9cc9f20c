  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int segments = kiln_sizes[2];
  const int positions = kiln_sizes[3];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index first_row = item / 1 * 4;
  const int column = int(item % 1) * 8;

  float v0[8]; kiln_fetch_packed(v0, in0 + (column));
  float gain[8]; KILN_EACH(e, 8) gain[e] = v0[e];
  float v1[8]; kiln_fetch_packed(v1, in0 + (column));
  float shift[8]; KILN_EACH(e, 8) shift[e] = v1[e];
  KILN_EACH(e, 8) {
    const kiln_index segment = first_row / positions * 2 + (column + e) / 4;
    gain[e] = in3[2 * segment + 1] * gain[e];
    shift[e] = metal::fma(-gain[e], in3[2 * segment], shift[e]);
  }
  KILN_EACH(r, 4) {
    const kiln_index row = first_row + r;
    float v6[8]; kiln_fetch(v6, in1 + (row * 8 + column));
    float x[8]; KILN_EACH(e, 8) x[e] = v6[e];
    float y[8]; KILN_EACH(e, 8) y[e] = gain[e] * x[e] + shift[e];
    float v11[8]; KILN_EACH(e, 8) v11[e] = float(float16_t(y[e]));
    float v12[8]; KILN_EACH(e, 8) v12[e] = float(float16_t(float(in2[as_type<ushort>(float16_t(v11[e]))])));
    kiln_put(out0 + (row * 8 + column), v12);
  }
