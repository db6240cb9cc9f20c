  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int count = kiln_sizes[2];
  const int images = kiln_sizes[3];
  const int size0 = kiln_sizes[4];
  const int size1 = kiln_sizes[5];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const int image = int(item / size0);
  const int channel = int(item % size0);

  float statistic[3];
  kiln_clear(statistic);
  for (int part = 0; part < count; ++part) {
    const int from = ((part * images + image) * 4 + channel / size1) * 3;
    float other[3];
    KILN_EACH(f, 3) other[f] = in0[from + f];
    kiln_merge(statistic, other);
  }
  out0[item] = statistic[1];
  out0[images * size0 + item] = in1[channel] * metal::precise::rsqrt(kiln_variance(statistic) + 1e-05f);
