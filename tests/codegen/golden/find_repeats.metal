  const int last_group = kiln_sizes[0];
  const int last_thread = kiln_sizes[1];
  const int worker = int(thread_position_in_threadgroup.x);
  const int job = int(threadgroup_position_in_grid.x);
  if (job == last_group && worker > last_thread) return;
  const kiln_index item = kiln_index(job) * 256 + worker;
  const kiln_index row = in2[item], before = in2[item > 0 ? item - 1 : 0];
  const long key = in1[row];
  const bool live = key != KILN_NO_KEY;
  const bool repeats = live && item > 0 && in1[before] == key;
  int fault = 0;
  if (repeats) {
    bool same = true;
    KILN_EACH(axis, 4) same = same && in0[row * 4 + axis] == in0[before * 4 + axis];
    fault = same ? 0 : 2;
  }
  if (key < 0) fault = int(-key);
  out0[item] = key;
  out1[row] = live && !repeats ? 1 : 0;
  out2[item] = fault > 0 ? (fault << 27) + metal::min(int(row), 134217727) : 0;
