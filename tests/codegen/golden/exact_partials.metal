  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int segments = kiln_sizes[2];
  const int positions = kiln_sizes[3];

  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const int segment = int(item % segments);
  const int lane = int(item / segments % 4);
  const kiln_index run = item / segments / 4;
  const kiln_index vectors = kiln_index(positions) * 4 / 8;
  // Two chunks make a run. A vector's high lanes are merged after its low ones.
  KilnMoments total = kiln_moments(0, 0.0f, 0.0f);
  for (int part = 0; part < 4; ++part) {
    const kiln_index chunk = 2 * run + part / 2;
    const int count = int(kiln_vectors_in(chunk, 1, vectors));
    float mean = 0.0f;
    float squares = 0.0f;
    _Pragma("clang loop unroll_count(4)")
    for (int j = 0; j < count; ++j) {
      const kiln_index index = ((chunk * 16 + j) * 2 + part % 2) * 4 + lane;
      const int i0 = segment % 2 * 4 + int(index / positions);
      const kiln_index i1 = kiln_index(segment / 2) * positions + index % positions;
      float v6[1]; KILN_EACH(e, 1) v6[e] = float(in0[i1 * 8 + i0 + e]);
      float x[1]; KILN_EACH(e, 1) x[e] = v6[0];
      const float gap = x[0] - mean;
      mean = metal::fma(gap, metal::precise::divide(1.0f, float(j + 1)), mean);
      squares = metal::fma(gap, x[0] - mean, squares);
    }
    total = kiln_merged(total, kiln_moments(count, mean, squares));
  }
  out0[2 * item] = total.mean;
  out0[2 * item + 1] = total.squares;
