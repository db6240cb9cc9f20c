  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int segments = kiln_sizes[2];
  const int positions = kiln_sizes[3];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const int segment = int(item);
  const kiln_index values = kiln_index(positions) * 4;
  const kiln_index in_lane = values / 8 * 2;

  kiln_index count = 0;
  float mean = 0.0f;
  float squares = 0.0f;
  for (kiln_index index = in_lane * 4; index < values; ++index) {
    const int i0 = segment % 2 * 4 + int(index / positions);
    const kiln_index i1 = kiln_index(segment / 2) * positions + index % positions;
    float v6[1]; KILN_EACH(e, 1) v6[e] = float(in0[i1 * 8 + i0 + e]);
    float x[1]; KILN_EACH(e, 1) x[e] = v6[0];
    const float gap = x[0] - mean;
    mean += metal::precise::divide(gap, float(++count));
    squares = metal::fma(gap, x[0] - mean, squares);
  }
  for (int lane = 0; lane < 4; ++lane) {
    const kiln_index place = 2 * (kiln_index(lane) * segments + segment);
    const float share = metal::precise::divide(float(in_lane), float(count + in_lane));
    const float gap = in1[place] - mean;
    mean = metal::fma(share, gap, mean);
    squares += metal::fma(gap * gap * share, float(count), in1[place + 1]);
    count += in_lane;
  }
  const float variance = metal::precise::divide(squares, float(values));
  out0[2 * item] = mean;
  out0[2 * item + 1] = kiln_inverse_root(variance < 0.0f ? 0.0f : variance, 1e-05f, 2.5262125e-13f);
