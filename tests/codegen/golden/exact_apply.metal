  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int segments = kiln_sizes[2];
  const int positions = kiln_sizes[3];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index first_row = item / 96 * 1;
  const int column = int(item % 96) * 1;

  float v0[1]; KILN_EACH(e, 1) v0[e] = float(in0[column + e]);
  float gain[1]; KILN_EACH(e, 1) gain[e] = v0[0];
  float shift[1]; KILN_EACH(e, 1) shift[e] = v0[0];
  KILN_EACH(e, 1) {
    const kiln_index segment = first_row / positions * 32 + (column + e) / 3;
    gain[e] = in3[2 * segment + 1] * gain[e];
    shift[e] = metal::fma(-gain[e], in3[2 * segment], shift[e]);
  }
  KILN_EACH(r, 1) {
    const kiln_index row = first_row + r;
    float v7[1]; KILN_EACH(e, 1) v7[e] = float(in1[row * 96 + column + e]);
    float x[1]; KILN_EACH(e, 1) x[e] = v7[0];
    float y[1]; KILN_EACH(e, 1) y[e] = gain[e] * x[e] + shift[e];
    float v14[1]; KILN_EACH(e, 1) v14[e] = float(float16_t(y[e]));
    float v15[1]; KILN_EACH(e, 1) v15[e] = float(float16_t(float(in2[as_type<ushort>(float16_t(v14[0]))])));
    KILN_EACH(e, 1) out0[row * 96 + column + e] = float16_t(v15[0]);
  }
